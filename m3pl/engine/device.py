"""Which device and number format to use, and how much work fits on the device at once."""

from __future__ import annotations

import ctypes
import gc
import os
import platform

import torch

from clip_patch.spec import Spec, TowerSpec
from clip_patch.errors import InputError, first_line
from clip_patch.backbone import Backbone
from clip_patch.vision import VisionTransformer
from m3pl.world import launched_size

CPU_ACTIVATION_BYTES = 2 << 30
GPU_ACTIVATION_SHARE = 0.6
NARROWEST_FOR_CPU_BFLOAT16 = 512  # below this, converting the inputs costs more than the products save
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


def choose_dtype(precision: str, device: torch.device, shape: Spec) -> torch.dtype:
    """The format of CLIP's matrix products. Prompts, losses and optimiser state are always float32."""
    if precision == "fp32":
        return torch.float32
    if device.type == "cpu":
        gains = cpu_has_bfloat16() and shape.text.width >= NARROWEST_FOR_CPU_BFLOAT16
        return torch.bfloat16 if gains else torch.float32
    if precision == "bf16" and (device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)):
        return torch.bfloat16
    return torch.float16


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def keep_freed_memory() -> None:
    """Stop glibc from returning a pass's activations to the system, only to fault them in again for the next.

    It holds for the whole process, so the commands call it and `m3pl.load` does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # the most that it accepts


def fitting_micro_batch(clip: Backbone) -> int:
    """How many images' activations fit. On a CPU the budget is fixed, so that runs repeat exactly."""
    budget: float = CPU_ACTIVATION_BYTES
    if clip.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()  # what earlier runs in this process left is free
        budget = GPU_ACTIVATION_SHARE * torch.cuda.mem_get_info(clip.device)[0]
    vision = clip.spec.vision
    tower = vision if isinstance(vision, TowerSpec) else clip.spec.text
    # Kept for each token and block: two residuals, and about 12 widths in the products' format.
    per_token = tower.layers * tower.width * (2 * clip.text.stream_dtype.itemsize + 12 * clip.dtype.itemsize)
    return max(1, int(budget // (per_token * _tokens_per_image(clip))))


def limit_text_chunks(clip: Backbone, micro_batch: int) -> None:
    """Let the text tower hold about as much at once as the vision tower does."""
    clip.text.chunk_tokens = max(clip.text.context_length, micro_batch * _tokens_per_image(clip))


def _tokens_per_image(clip: Backbone) -> int:
    return clip.vision.token_count if isinstance(clip.vision, VisionTransformer) else RESNET_TOKENS
