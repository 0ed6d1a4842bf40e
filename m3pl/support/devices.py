"""Which device and number format to use, and how much work fits on the device at once."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from pathlib import Path

import torch

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError, first_line
from clip_patch.kernels import packed_bytes, trains_with_plain_attention
from clip_patch.spec import Spec
from clip_patch.tower import Tower
from clip_patch.vision import VisionTransformer
from m3pl.support.processes import launched_size

CPU_BYTES = 1.55e9  # for weights and images' activations. With text and PyTorch itself, a step stays under 3 GB
FEWEST_CPU_IMAGES, FEWEST_TEXT_TOKENS = 4, 512  # at once, for their products to run at full speed
CPU_VALUES_AT_ONCE = 1_300_000  # of hidden states in inference; beyond that they fall out of the cache
GPU_ACTIVATION_SHARE = 0.6
NARROWEST_FOR_CPU_BFLOAT16 = 512  # below this, converting the inputs costs more than the products save
FIRST_WITH_MPS_LOSS_SCALING = "2.8"
RESNET_TOKENS = 200  # a ResNet keeps no activations; this only sizes the text tower's chunks


def choose_device(name: str | torch.device | None, *, use_gpu: bool = True) -> torch.device:
    if not name:
        name = "cpu"
        if use_gpu and torch.cuda.is_available():
            name = f"cuda:{os.environ['LOCAL_RANK']}" if launched_size() > 1 else "cuda"
        elif use_gpu and torch.backends.mps.is_available() and launched_size() == 1:
            name = "mps"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device '{name}' ({first_line(error)}). Try 'cpu'.") from None


def sent_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting, where that is safe: a copy to Apple's GPU may read the tensor after it was freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def choose_dtype(precision: str, device: torch.device, spec: Spec) -> torch.dtype:
    """The format of the backbone's matrix products. Prompts, losses and optimiser state are always float32."""
    if precision == "fp32" or (device.type == "mps" and torch.__version__ < FIRST_WITH_MPS_LOSS_SCALING):
        return torch.float32
    if device.type == "cpu":
        gains = cpu_has_bfloat16() and spec.text.width >= NARROWEST_FOR_CPU_BFLOAT16
        return torch.bfloat16 if gains else torch.float32
    if precision == "bf16" and (device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)):
        return torch.bfloat16
    return torch.float16


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def fitting_micro_batch(clip: Backbone) -> int:
    """How many images' activations fit. On a CPU the budget is fixed, so that runs repeat exactly."""
    if clip.device.type != "cuda":
        return max(FEWEST_CPU_IMAGES, int((CPU_BYTES - weight_bytes(clip)) // image_bytes(clip)))
    gc.collect()
    torch.cuda.empty_cache()  # what earlier runs in this process left is free
    return max(1, int(GPU_ACTIVATION_SHARE * torch.cuda.mem_get_info(clip.device)[0] // image_bytes(clip)))


def text_chunk_tokens(clip: Backbone, micro_batch: int, images: int) -> int:
    """The text tower may fill what a step's ``images``, held for the backward pass, leave of a micro-batch's memory."""
    spare = (micro_batch - images) * image_bytes(clip) // token_bytes(clip.text)
    as_images = micro_batch * _tokens_per_image(clip)
    least = min(FEWEST_TEXT_TOKENS, as_images) if clip.device.type == "cpu" else as_images  # a GPU's budget has room
    return max(clip.text.context_length, least, spare)


def images_at_once(clip: Backbone) -> int:
    """For inference; 0 if there is no gain in cutting a batch."""
    if clip.device.type != "cpu" or not isinstance(clip.vision, VisionTransformer):
        return 0
    return max(1, CPU_VALUES_AT_ONCE // (clip.vision.token_count * clip.vision.tower.width))


def weight_bytes(clip: Backbone) -> int:
    return sum(tensor.nbytes for tensor in clip.state_dict().values()) + packed_bytes(clip)


def token_bytes(tower: Tower) -> int:
    """Kept for the backward pass, in each block: two residuals, and about 10 widths in the products' format."""
    return tower.tower.layers * tower.tower.width * (2 * tower.stream_dtype.itemsize + 10 * tower.dtype.itemsize)


def image_bytes(clip: Backbone) -> int:
    tower, tokens = clip.vision if isinstance(clip.vision, Tower) else clip.text, _tokens_per_image(clip)
    kept = tokens * token_bytes(tower)
    if trains_with_plain_attention(clip.device, tower.dtype):  # which keeps each head's weights too
        kept += tower.tower.layers * tower.tower.heads * tokens**2 * tower.dtype.itemsize
    return kept


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):  # only Linux can
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory_mb(device: torch.device) -> float | None:
    """Of the GPU if it is one, else of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return None
    status = Path("/proc/self/status")  # on Linux, getrusage starts from the parent's peak
    if status.exists() and (peak := status.read_text().partition("VmHWM:")[2].split()):
        return int(peak[0]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _tokens_per_image(clip: Backbone) -> int:
    return clip.vision.token_count if isinstance(clip.vision, VisionTransformer) else RESNET_TOKENS
