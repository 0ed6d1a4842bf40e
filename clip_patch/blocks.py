"""A transformer block in pieces, so that each tower computes only what it needs: frozen, copied or with deltas."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .edits import Delta, Edit, Site
from .kernels import FrozenLinear, activate, standardise
from .spec import TowerSpec
from .weights.store import WeightStore

QUICK_GELU_SLOPE = 1.702


class Norm(nn.Module):
    """A frozen LayerNorm. The fast path only standardises, with gain and shift folded into the next layer."""

    gain: Tensor
    shift: Tensor

    def __init__(self, store: WeightStore, name: str, spec: TowerSpec) -> None:
        super().__init__()
        self.register_buffer("gain", store.take(f"{name}.weight", spec.width))
        self.register_buffer("shift", store.take(f"{name}.bias", spec.width))
        self.eps = spec.eps

    def forward(self, states: Tensor) -> Tensor:
        return F.layer_norm(states.float(), self.gain.shape, self.gain, self.shift, self.eps)

    def folded_into(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight * self.gain, bias + weight @ self.shift


class FrozenMlp(nn.Module):
    """A norm and two layers, with the residual."""

    def __init__(self, store: WeightStore, prefix: str, spec: TowerSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm = Norm(store, f"{prefix}.ln_2", spec)
        up, up_bias = self.norm.folded_into(*store.take_linear(f"{prefix}.mlp.c_fc.", -1, spec.width))
        down, down_bias = store.take_linear(f"{prefix}.mlp.c_proj.", spec.width, len(up))
        self.activation = spec.activation
        if spec.activation == "quick_gelu":  # SiLU(1.702 x) / 1.702: one kernel, once the constants sit in the weights
            self.activation = "silu"
            up, up_bias, down = up * QUICK_GELU_SLOPE, up_bias * QUICK_GELU_SLOPE, down / QUICK_GELU_SLOPE
        self.up, self.down = FrozenLinear(up, up_bias, dtype), FrozenLinear(down, down_bias, dtype)

    def forward(self, states: Tensor) -> Tensor:
        hidden = self.up.forward(standardise(states, self.norm.eps))
        return self.down.added_to(states, activate(hidden, self.activation))


class Block(ABC):
    """All but the attention itself, which depends on how a tower lays out its tokens."""

    spec: TowerSpec
    ln_1: Callable[[Tensor], Tensor]
    ln_2: Callable[[Tensor], Tensor]

    @abstractmethod
    def qkv(self, states: Tensor) -> Tensor:
        """(..., D) -> (..., 3D)."""

    @abstractmethod
    def mix(self, states: Tensor, attended: Tensor) -> Tensor:
        """The attention's output projection, with its residual."""

    @abstractmethod
    def feed(self, states: Tensor) -> Tensor:
        """The MLP, with its residual."""

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        return self.feed(self.mix(states, attended))

    def qkv_apart(self, states: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(states).chunk(3, dim=-1)

    def q(self, states: Tensor) -> Tensor:
        return self.qkv(states)[..., : self.spec.width]

    def kv(self, states: Tensor) -> Tensor:
        return self.qkv(states)[..., self.spec.width :]

    def attend_from(self, states: Tensor, position: int) -> tuple[Tensor, Tensor]:
        """(N, L, D) -> (N, D): attention for one token alone. Also its weights (N, H, L)."""
        queries, keys, values = self.qkv(states).unflatten(-1, (3, self.spec.heads, -1)).unbind(2)
        scores = torch.einsum("nhd,nlhd->nhl", queries[:, position], keys) * keys.shape[-1] ** -0.5
        weights = scores.float().softmax(-1)
        return torch.einsum("nhl,nlhd->nhd", weights.to(values.dtype), values).flatten(1), weights


class FrozenBlock(nn.Module, Block):
    """Matrix products run in ``dtype``. The residual stream keeps the format that it comes in."""

    def __init__(self, store: WeightStore, prefix: str, spec: TowerSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.ln_1 = norm = Norm(store, f"{prefix}.ln_1", spec)
        projections = norm.folded_into(*store.take_linear(f"{prefix}.attn.in_proj_", 3 * width, width))
        self.project = FrozenLinear(*projections, dtype)
        self.out = FrozenLinear(*store.take_linear(f"{prefix}.attn.out_proj.", width, width), dtype)
        self.mlp = FrozenMlp(store, prefix, spec, dtype)
        self.ln_2 = self.mlp.norm.forward

    def standardised(self, states: Tensor) -> Tensor:
        return standardise(states, self.spec.eps)

    def qkv(self, states: Tensor) -> Tensor:
        return self.project.forward(self.standardised(states))

    def qkv_apart(self, states: Tensor) -> tuple[Tensor, ...]:
        return self.project.thirds(self.standardised(states))

    def q(self, states: Tensor) -> Tensor:
        return self.project.forward(standardise(states, self.spec.eps), slice(self.spec.width))

    def kv(self, states: Tensor) -> Tensor:
        return self.project.forward(standardise(states, self.spec.eps), slice(self.spec.width, None))

    def mix(self, states: Tensor, attended: Tensor) -> Tensor:
        return self.out.added_to(states, attended)

    def feed(self, states: Tensor) -> Tensor:
        return self.mlp.forward(states)

    def attend_from(self, states: Tensor, position: int) -> tuple[Tensor, Tensor]:
        tokens = standardise(states, self.spec.eps)
        return attend_once(self.q(states[:, position]), tokens, self.project, self.spec.heads)


def attend_once(query: Tensor, tokens: Tensor, project: FrozenLinear, heads: int) -> tuple[Tensor, Tensor]:
    """One projected query (N or 1, D) over standardised tokens (N, L, D) -> (N, D), and the weights (N, H, L).

    With one query, it is cheaper to pull it back through the key matrix, and to pool before
    the value matrix, than to form any key or value. The key bias cancels in the softmax.
    """
    width = tokens.shape[-1]
    _, key_weight, value_weight = project.weight.view(3, heads, -1, width)
    tokens, query = tokens.to(key_weight.dtype), query.unflatten(-1, (heads, -1)) * (width // heads) ** -0.5
    weights = (torch.einsum("nhd,hdw->nhw", query, key_weight) @ tokens.mT).float().softmax(-1)
    values = torch.einsum("nhw,hdw->nhd", weights.to(tokens.dtype) @ tokens, value_weight)
    return values.flatten(1) + project.bias[2 * width :], weights


class TrainableBlock(nn.Module, Block):
    """An unfolded copy under OpenAI's tensor names. Its weights are float32, and its products run in ``dtype``."""

    def __init__(self, state: Mapping[str, Tensor], spec: TowerSpec, dtype: torch.dtype, norms_only: bool) -> None:
        super().__init__()
        self.spec, self.dtype, hidden = spec, dtype, len(state["mlp.c_fc.weight"])
        with torch.device("meta"):  # nothing is drawn for tensors that are replaced at once
            self.ln_1, self.ln_2 = (nn.LayerNorm(spec.width, spec.eps) for _ in range(2))
            if not norms_only:
                self.attn = nn.MultiheadAttention(spec.width, spec.heads)
                layers = {"c_fc": nn.Linear(spec.width, hidden), "c_proj": nn.Linear(hidden, spec.width)}
                self.mlp = nn.ModuleDict(layers)
        learnt = self.state_dict().keys()
        self.load_state_dict({key: state[key].float().clone() for key in learnt}, assign=True)
        # Neither parameters nor buffers, so that no checkpoint holds them.
        self._fixed = {key: tensor.to(dtype, copy=True) for key, tensor in state.items() if key not in learnt}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._fixed = {key: fn(tensor) for key, tensor in self._fixed.items()}
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def qkv(self, states: Tensor) -> Tensor:
        return self._linear("attn.in_proj_", self.ln_1(states.float()))

    def mix(self, states: Tensor, attended: Tensor) -> Tensor:
        return states + self._linear("attn.out_proj.", attended)

    def feed(self, states: Tensor) -> Tensor:
        hidden = self._linear("mlp.c_fc.", self.ln_2(states.float()))
        if self.spec.activation == "quick_gelu":
            return states + self._linear("mlp.c_proj.", hidden * (QUICK_GELU_SLOPE * hidden).sigmoid())
        return states + self._linear("mlp.c_proj.", activate(hidden, self.spec.activation))

    def _linear(self, stem: str, inputs: Tensor) -> Tensor:
        find = self._fixed.__getitem__ if self._fixed else self.get_parameter
        weight, bias = (find(stem + part).to(self.dtype) for part in ("weight", "bias"))
        return F.linear(inputs.to(self.dtype), weight, bias)


class _WithDeltas(Block):
    def __init__(self, block: Block, deltas: Mapping[Site, Delta]) -> None:
        self.block, self.deltas, self.spec = block, deltas, block.spec

    def qkv(self, states: Tensor) -> Tensor:
        qkv, sites = self.block.qkv(states), (Site.Q, Site.K, Site.V)
        if not any(site in self.deltas for site in sites):
            return qkv
        normed, parts = self.block.ln_1(states.float()), qkv.chunk(3, dim=-1)
        return torch.cat([self._plus(part, site, normed) for part, site in zip(parts, sites, strict=True)], dim=-1)

    def mix(self, states: Tensor, attended: Tensor) -> Tensor:
        return self._plus(self.block.mix(states, attended), Site.OUT, attended)

    def feed(self, states: Tensor) -> Tensor:
        fed = self.block.feed(states)
        return self._plus(fed, Site.MLP, self.block.ln_2(states.float())) if Site.MLP in self.deltas else fed

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        return self._plus(super().finish(states, attended), Site.BLOCK, states)

    def _plus(self, result: Tensor, site: Site, inputs: Tensor) -> Tensor:
        return result + self.deltas[site](inputs.float()).to(result.dtype) if site in self.deltas else result


def edited(frozen: FrozenBlock, edit: Edit) -> Block:
    block = frozen if edit.block is None else edit.block
    if not isinstance(block, Block):
        raise TypeError("Edit.block must come from a tower's copy_block(). For anything else, use deltas.")
    return _WithDeltas(block, edit.deltas) if edit.deltas else block
