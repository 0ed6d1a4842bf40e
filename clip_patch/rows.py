"""Sentences as rows of one length, so that the device can choose among them without the host."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import kernels
from .blocks import Block, edited
from .edits import NO_EDIT, Edits
from .text import TextStates, TextTransformer


class Rows(NamedTuple):
    states: Tensor  # (C, L, D), with zeros after each sentence's end
    ends: Tensor  # (C,): where each feature is read
    layer: int  # the block that they enter next

    @classmethod
    def of(cls, tower: TextTransformer, hidden: TextStates, layer: int) -> Rows:
        """The unedited states at block ``layer``."""
        hidden = tower.advance(hidden, {}, to=layer)
        lengths = [len(part.prefix) + length for part in hidden.packs for length in part.lengths]
        each = zip(hidden.packs, hidden.states, strict=True)
        states = [part.by_sentence(tower.looked_up(part) if own is None else own, max(lengths)) for part, own in each]
        ends = torch.tensor(lengths, device=tower.table.device) - 1
        return cls(torch.cat(states, dim=1)[0].to(tower.stream_dtype), ends, layer)

    def take(self, chosen: Tensor | slice) -> Rows:
        return Rows(self.states[chosen], self.ends[chosen], self.layer)

    def at_ends(self, states: Tensor) -> Tensor:
        return states.take_along_dim(self.ends[:, None, None], dim=1)[:, 0]


def through(block: Block, states: Tensor, *, causal: bool) -> tuple[Tensor, Tensor]:
    """A whole block on (N, L, D). Also its keys and values (N, L, 2D)."""
    qkv, length = block.qkv(states), states.shape[1]
    mask = qkv.new_full((length, length), -torch.inf).triu(1) if causal else None
    queries, keys, values = qkv.chunk(3, dim=-1)
    attended = kernels.attend(queries, keys, values, block.spec.heads, mask)
    return block.finish(states, attended), qkv[..., block.spec.width :]


def encode_rows(tower: TextTransformer, rows: Rows, edits: Edits, chunk_tokens: int) -> Tensor:
    """Unnormalised features (C, E), under edits that bring no tokens."""

    def encode(some: Rows) -> Tensor:
        states = some.states
        for index in range(some.layer, tower.tower.layers):
            states, _ = through(edited(tower.blocks[index], edits.get(index, NO_EDIT)), states, causal=tower.causal)
        return tower.projected(some.at_ends(states), edits)

    count, size = len(rows.ends), max(1, chunk_tokens // rows.states.shape[1])
    if count <= size:
        return encode(rows)
    chunks = (rows.take(slice(start, start + size)) for start in range(0, count, size))
    return torch.cat([checkpoint(encode, some, use_reentrant=False, preserve_rng_state=False) for some in chunks])
