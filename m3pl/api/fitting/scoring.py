"""From held-out logits to calibrated probabilities and a score, for one label an image or for several."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

LOG_SCALE_BOUNDS = (-4.0, 4.0)
FEWEST_FOR_A_THRESHOLD = 5  # positive images; with fewer, a class's threshold is a half


class Calibration(NamedTuple):
    scale: Tensor  # (C,)
    bias: Tensor  # (C,)

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.bias


def spread(logits: Tensor, *, several: bool) -> float:
    """Models of different folds have logits of different sizes. Each is divided by this, over the same images."""
    centred = logits - logits.mean(0 if several else 1, keepdim=True)
    return float(centred.square().mean().sqrt()) or 1.0


def calibrate(logits: Tensor, labels: Tensor) -> Calibration:
    """``logits`` are (R, N, C), for R repeats. Targets are softened, or a few right answers would give certainty."""
    from scipy.optimize import minimize_scalar

    if labels.ndim == 2:
        return _platt(logits, labels)
    flat, repeated, count = logits.flatten(0, 1), labels.repeat(len(logits)), logits.shape[2]
    doubt, margins = 1 / (len(labels) + 2), flat - flat.take_along_dim(repeated[:, None], dim=1)
    others = margins.scatter(1, repeated[:, None], -torch.inf) if count > 1 else margins

    def loss(log_scale: float) -> float:
        scale = torch.e**log_scale
        return float(((scale * margins).logsumexp(1) - doubt * (scale * others).logsumexp(1)).mean())

    scale = torch.e ** minimize_scalar(loss, bounds=LOG_SCALE_BOUNDS, options={"xatol": 0.01}).x
    return Calibration(torch.full((count,), float(scale)), torch.zeros(count))


def _platt(logits: Tensor, marks: Tensor) -> Calibration:
    """Platt's scaling, for each class."""
    from sklearn.linear_model import LogisticRegression

    fitted = []
    for scores, truth in zip(logits.unbind(2), marks.bool().T, strict=True):
        targets = torch.where(truth, 1 - 1 / (truth.sum() + 2), 1 / ((~truth).sum() + 2)).repeat(len(logits))
        inputs = (scores.flatten() - scores.mean()).repeat(2)[:, None]
        weights = torch.cat([targets, 1 - targets]) / len(logits)
        model = LogisticRegression(C=100).fit(inputs, torch.arange(len(inputs)) < len(targets), weights)
        slope = max(float(model.coef_[0, 0]), 0.0)
        fitted.append((slope, float(model.intercept_[0]) - slope * float(scores.mean())))
    return Calibration(*torch.tensor(fitted).T)


def probabilities(logits: Tensor, *, several: bool) -> Tensor:
    return logits.sigmoid() if several else logits.softmax(-1)


def as_marks(labels: Tensor, count: int) -> Tensor:
    return labels.float() if labels.ndim == 2 else F.one_hot(labels, count).float()


def thresholds(chances: Tensor, marks: Tensor) -> Tensor:
    """(C,): for each class, halfway between the two probabilities (N, C) where F1 is highest."""
    ordered, order = chances.sort(0, descending=True)
    found = marks.float().gather(0, order).cumsum(0)
    best = (found / (torch.arange(1, len(marks) + 1)[:, None] + marks.sum(0))).argmax(0, keepdim=True)
    halfway = (ordered + F.pad(ordered[1:], (0, 0, 0, 1))).gather(0, best)[0] / 2
    return torch.where(marks.sum(0) >= FEWEST_FOR_A_THRESHOLD, halfway, 0.5)


class Scorer:
    """Each class's recall, or with marks its average precision, under any weights of the images."""

    def __init__(self, logits: Tensor, labels: Tensor) -> None:
        self._labels, self._count = labels, logits.shape[2]
        if labels.ndim == 1:
            self._right = (logits.argmax(2) == labels).float().mean(0)
        else:
            self._order = logits.argsort(1, descending=True)  # (R, N, C)
            self._hits = labels.float().expand_as(logits).gather(1, self._order)

    def by_class(self, weights: Tensor) -> Tensor:
        """(C,), with NaN for a class that has no image."""
        if self._labels.ndim == 1:
            right, total = (self._labels.bincount(each, self._count) for each in (weights * self._right, weights))
            return right / total
        ranked = weights[self._order]
        precision = (ranked * self._hits).cumsum(1) / ranked.cumsum(1).clamp(min=1e-9)
        return ((precision * ranked * self._hits).sum(1) / (ranked * self._hits).sum(1)).mean(0)

    def __call__(self, weights: Tensor) -> float:
        return float(self.by_class(weights).nanmean())
