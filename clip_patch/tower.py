"""What the two transformer towers share: their blocks, final norm and copies of blocks."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .blocks import FrozenBlock, Norm, TrainableBlock
from .edits import Edits
from .errors import InputError
from .kernels import FrozenLinear, standardise
from .spec import TowerSpec
from .weights.store import WeightStore


class Tower(nn.Module):
    def __init__(self, store: WeightStore, prefix: str, norm: str, spec: TowerSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self.tower, self.dtype = spec, dtype
        self._prefix, self._unfolded = f"{prefix}.resblocks", store.read_again
        self.blocks = [FrozenBlock(store, f"{self._prefix}.{index}", spec, dtype) for index in range(spec.layers)]
        self.registered = nn.ModuleList(self.blocks)
        self.final_norm = Norm(store, norm, spec)
        # OpenAI's CLIP keeps its residuals in float16 too. bfloat16 has too few digits to add them up in.
        self.stream_dtype = torch.float16 if dtype == torch.float16 else torch.float32

    def copy_block(self, index: int) -> nn.Module:
        """A trainable copy of a block, for `Edit.block`."""
        self._check_block(index)
        stem = f"{self._prefix}.{index}."
        state = {key.removeprefix(stem): tensor for key, tensor in self._unfolded().items() if key.startswith(stem)}
        return TrainableBlock(state, self.tower, self.dtype).to(self.final_norm.gain.device)

    def first_edited(self, edits: Edits, layer: int) -> int:
        """From ``layer`` on, the first block that has an edit; the last block if none has."""
        for index in edits:
            self._check_block(index)
        return min((index for index in edits if index >= layer), default=max(layer, self.tower.layers - 1))

    def _check_span(self, layer: int, to: int) -> None:
        if not layer <= to <= self.tower.layers:
            raise InputError(
                f"States at block {layer} can advance to between {layer} and {self.tower.layers}, not {to}."
            )

    def _check_block(self, index: int) -> None:
        if not 0 <= index < self.tower.layers:
            raise InputError(f"This tower has blocks 0 to {self.tower.layers - 1}, and no block {index}.")


class Projection(nn.Module):
    """The final norm and the projection to the shared space, in float32."""

    def __init__(self, norm: Norm, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        self.linear, self.eps = FrozenLinear(*norm.folded_into(weight, bias), torch.float32), norm.eps

    def forward(self, states: Tensor) -> Tensor:
        return self.linear.forward(standardise(states.float(), self.eps))
