"""Which labels look wrong, and which unlabelled images are most worth a label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from m3pl.api.fitting.scoring import as_marks

MOST_LISTED = 10
SURE = 0.8  # of another class, where the given label has at most 1 - SURE
CONSIDERED = 5  # times as many doubtful images as are listed


def suspects(chances: Tensor, labels: Tensor, images: Sequence[str], classes: Sequence[str]) -> list[dict[str, Any]]:
    """``chances`` (N, C) are from models that did not see the image, wherever there are such."""
    marks = as_marks(labels, len(classes))
    doubts = ((chances - marks).abs() if labels.ndim == 2 else chances * (1 - marks)).max(1)
    found = []
    for row in doubts.values.argsort(descending=True)[:MOST_LISTED].tolist():
        if doubts.values[row] >= SURE:
            other = int(doubts.indices[row])
            found.append({
                "image": images[row],
                "label": " and ".join(classes[label] for label in marks[row].nonzero()[:, 0]) or "nothing",
                "likelier": f"no {classes[other]}" if marks[row, other] else classes[other],
                "probability": float(doubts.values[row]),
            })  # fmt: skip
    return found


def worth_labelling(chances: Tensor, features: Tensor, labelled: Tensor, *, several: bool) -> list[int]:
    """Of the images nearest to a decision's edge, those least like the labelled ones and one another."""
    best = F.pad(chances, (0, 1)).topk(2).values
    margins = (chances - 0.5).abs().amin(1) if several else best[:, 0] - best[:, 1]
    doubtful = margins.argsort()[: min(CONSIDERED * MOST_LISTED, max(MOST_LISTED, len(margins) // 2))]
    unit, chosen = F.normalize(features[doubtful], dim=-1), []
    likeness = (unit @ F.normalize(labelled, dim=-1).T).amax(1)
    for _ in range(min(MOST_LISTED, len(doubtful))):
        chosen.append(place := int(likeness.argmin()))
        likeness = torch.maximum(likeness, unit @ unit[place]).index_fill(0, torch.tensor(place), torch.inf)
    return [int(doubtful[place]) for place in chosen]
