"""Which kernel runs each product, activation and attention. Nothing else in the project chooses one."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# tanh-GELU is x · sigmoid(x · (LINEAR + CUBIC · x²)).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
CACHED_VALUES = 1 << 16  # for each thread: a piece of this size and its temporaries stay in the core's cache


class FrozenLinear(nn.Module):
    """Where oneDNN is faster, the weight is packed for it on first use, and once more for the backward pass."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", weight.to(dtype).contiguous())
        self.register_buffer("bias", bias.to(dtype))
        self._packed: dict[bool, Tensor] = {}

    def forward(self, inputs: Tensor, rows: slice | None = None) -> Tensor:
        inputs = inputs.to(self.weight.dtype)
        if rows is not None:
            return F.linear(inputs, self.weight[rows], self.bias[rows])
        if packs(self.weight):
            product: Tensor = _PackedProduct.apply(self, inputs, None)
            return product
        return F.linear(inputs, self.weight, self.bias)

    def activated(self, inputs: Tensor, activation: str) -> Tensor:
        if packs(self.weight) and not inputs.requires_grad and FUSE:
            operation, kind = _POST_OPERATIONS[activation]
            inputs = inputs.to(self.weight.dtype)
            return torch.ops.mkldnn._linear_pointwise(inputs, self.packed(), self.bias, operation, [], kind)
        return activate(self.forward(inputs), activation)

    def added_to(self, states: Tensor, inputs: Tensor) -> Tensor:
        """``states + self(inputs)``. On a CPU the product adds itself, which saves a pass over memory."""
        if self.weight.dtype != states.dtype or not states.is_cpu:
            return states + self.forward(inputs)
        if packs(self.weight):
            return _PackedProduct.apply(self, inputs, states) if FUSE_ADD else states + self.forward(inputs)
        total = states.flatten(0, -2) + self.bias
        return total.addmm_(inputs.flatten(0, -2), self.weight.T).view(states.shape)

    def packed(self, *, transposed: bool = False) -> Tensor:
        if (transposed and not PACK_T) or not PACK_F:
            return self.weight.T if transposed else self.weight
        if transposed not in self._packed:
            weight = self.weight.T.contiguous() if transposed else self.weight
            self._packed[transposed] = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
        return self._packed[transposed]


PACKS, FUSE, FUSE_ADD, PACK_T, PACK_F, USUAL_ROWS = False, True, True, True, True, 1568
_POST_OPERATIONS = {"silu": ("swish", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}


def packs(weight: Tensor) -> bool:
    return PACKS and weight.is_cpu


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: FrozenLinear, inputs: Tensor, added: Tensor | None) -> Any:
        ctx.layer = layer
        if added is None:
            return torch.ops.mkldnn._linear_pointwise(inputs, layer.packed(), layer.bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(inputs, added, layer.packed(), layer.bias, "add")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor | None]:
        weight = ctx.layer.packed(transposed=True)
        of_inputs = torch.ops.mkldnn._linear_pointwise(gradient, weight, None, "none", [], "")
        return None, of_inputs, gradient if ctx.needs_input_grad[2] else None


def activate(hidden: Tensor, activation: str) -> Tensor:
    """silu, gelu or gelu_tanh. It may overwrite ``hidden``."""
    if activation == "silu":
        return F.silu(hidden, inplace=not hidden.requires_grad)
    if activation == "gelu":
        return F.gelu(hidden)
    if hidden.is_cpu and hidden.dtype == torch.float32 and not torch.compiler.is_compiling():
        activated: Tensor = _TanhGelu.apply(hidden)
        return activated
    return F.gelu(hidden, approximate="tanh")


class _TanhGelu(torch.autograd.Function):
    """PyTorch's own is slow on a CPU, for its tanh. This takes one sigmoid, and keeps the slope for the gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        activated, linear = torch.empty_like(hidden), hidden.new_tensor(LINEAR)
        slopes = torch.empty_like(hidden) if ctx.needs_input_grad[0] else activated
        size, one = CACHED_VALUES * torch.get_num_threads(), hidden.new_ones(())
        for x, y, slope in zip(*(whole.view(-1).split(size) for whole in (hidden, activated, slopes)), strict=True):
            gate = torch.addcmul(linear, x, x, value=CUBIC).mul_(x).sigmoid_()
            torch.mul(x, gate, out=y)
            if ctx.needs_input_grad[0]:
                torch.addcmul(linear, x, x, value=3 * CUBIC, out=slope).mul_(y).lerp_(one, gate)
        ctx.save_for_backward(slopes)
        return activated

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        slopes: Tensor = ctx.saved_tensors[0]
        return gradient * slopes


def standardise(states: Tensor, eps: float) -> Tensor:
    """LayerNorm without gain and shift."""
    return F.layer_norm(states, states.shape[-1:], eps=eps)


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """(N, L, D) queries over (N, L', D) keys and values; ``mask`` is added to the scores."""
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


def joins_keys(states: Tensor) -> bool:
    """Whether tokens that are only attended to should give just their keys and values, joined to the others'.

    On a GPU that copy costs more than taking the few tokens through the whole block.
    """
    return not states.is_cuda
