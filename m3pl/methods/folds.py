"""Choosing a setting from the shots alone, where there are no validation images."""

from __future__ import annotations

import torch
from torch import Tensor

FOLDS, MOST_IMAGES_FOR_ALL_FOLDS = 4, 2000


def held_out(labels: Tensor) -> list[Tensor]:
    """A mask (N,) for each fold. A class always keeps one image."""
    fold = torch.full_like(labels, -1)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        if len(rows) > 1:
            fold[rows] = torch.arange(len(rows), device=rows.device) % FOLDS
    masks = (fold == each for each in range(FOLDS if len(fold) <= MOST_IMAGES_FOR_ALL_FOLDS else 1))
    return [mask for mask in masks if mask.any()]


def balancing_weights(labels: Tensor) -> Tensor:
    """(N,), with mean 1, so that every class weighs the same."""
    counts = labels.bincount()
    return len(labels) / (counts[labels] * counts.count_nonzero())
