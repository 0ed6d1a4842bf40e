"""ZERO (Farina et al., 2024): the surest views of an image vote for its class."""

from __future__ import annotations

import torch
from torch import Tensor

VOTING_SHARE = 0.3


def surest_first(logits: Tensor) -> Tensor:
    """(V, C) -> the views, by rising entropy."""
    log_probabilities = logits.double().log_softmax(1)
    return (log_probabilities.exp() * log_probabilities).sum(1).argsort(descending=True, stable=True)


def votes(logits: Tensor) -> Tensor:
    """(V, C) -> (C,). A tie gives one more vote to the first tied class that a discarded view prefers."""
    ranked, count = logits[surest_first(logits)], max(1, int(VOTING_SHARE * len(logits)))
    choices = ranked.argmax(1)
    tally = torch.bincount(choices[:count], minlength=logits.shape[1]).float()
    if (is_tied := tally == tally.max()).sum() > 1:
        settling = choices[count:][is_tied[choices[count:]]]
        tally[settling[0] if len(settling) else ranked[count].masked_fill(~is_tied, -torch.inf).argmax()] += 1
    return tally
