"""Where the benchmark runs, and at what size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import open_clip
import torch

from clip_patch.backbone import Backbone
from clip_patch.weights.open_clip_format import spec_from_tensors
from clip_patch.weights.store import State, Weights
from m3pl.support.devices import choose_dtype
from m3pl.verification.authors import tiny_weights

META = torch.device("meta")
REHEARSED_SIZE = 2
Rows = Iterator[list[str]]  # a header, then the lines


@dataclass(frozen=True)
class Bench:
    device: torch.device
    rehearsal: bool = False  # the GPU's whole plan on a tiny model, to show on any device that it can finish

    @property
    def on_gpu(self) -> bool:
        return self.rehearsal or self.device.type not in ("cpu", "meta")

    @property
    def default_dtype(self) -> torch.dtype:
        return torch.float16 if self.rehearsal else choose_dtype("fp16", self.device, self.weights().spec)

    def size(self, real: int) -> int:
        return min(real, REHEARSED_SIZE) if self.rehearsal else real

    def weights(self) -> Weights:
        return _tiny() if self.rehearsal else random_vit_b16()

    def clip(self, dtype: torch.dtype = torch.float32, *, compiled: bool = False) -> Backbone:
        return _kept(self, dtype, compiled)

    def for_counting(self) -> Bench:
        """FLOPs are counted on the GPU itself. A CPU would be slow, so there they are counted without values."""
        return self if self.on_gpu else Bench(META)

    @staticmethod
    def forget(*, also_weights: bool) -> None:
        _kept.cache_clear()
        if also_weights:
            random_vit_b16.cache_clear()


@cache
def random_vit_b16() -> Weights:
    state = _random_state()
    return Weights(
        state, spec_from_tensors("ViT-B/16", state), "random weights of ViT-B/16's shape", read_again=_random_state
    )


def _random_state() -> State:
    torch.manual_seed(0)
    state: State = open_clip.CLIP(**open_clip.get_model_config("ViT-B-16-quickgelu")).state_dict()
    return state | {"logit_scale": torch.tensor(100.0).log()}


_tiny = cache(tiny_weights)


@cache
def _kept(bench: Bench, dtype: torch.dtype, compiled: bool) -> Backbone:
    clip = Backbone(bench.weights(), dtype).to(bench.device)
    if compiled:
        clip.compile_blocks()
    return clip
