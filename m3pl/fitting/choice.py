"""Which method wins a comparison, and what it can be expected to score on new images."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from m3pl.fitting import folds, scoring
from m3pl.heads.folds import balancing_weights

# The simpler method wins if its Brier score is within TIE standard errors, plus NEGLIGIBLE, of the best.
# These were chosen on validation images.
TIE = 1.0
NEGLIGIBLE = 0.01
# A shorter tower may lose this much of the score, and of the Brier score, which tells more where few images tie.
SHORTCUT_SCORE_LOSS = 0.0125
SHORTCUT_BRIER_LOSS = 0.03
BOOTSTRAP_DRAWS = 200
ROUNDING = 1e-6
COVERAGE = 0.9


class ScoreInterval(NamedTuple):
    score: float
    low: float
    high: float


def with_interval(score: float, count: float) -> ScoreInterval:
    """Add Jeffreys's interval to a share that was measured on ``count`` independent images."""
    from scipy.stats import beta

    low, high = beta.interval(COVERAGE, score * count + 0.5, (1 - score) * count + 0.5)
    if (1 - score) * count <= 1:  # one mistake or none cannot rule out a perfect model (Brown et al., 2001)
        high = 1
    return ScoreInterval(score, min(float(low), score), max(float(high), score))


class Choice:
    """``logits`` holds each method's held-out logits (R, N, C), the simplest method's first.

    The first ``untrained`` methods win no ties, since the others were tried on fewer images than they will have.
    The last ``shortcuts`` stop the tower early, the earliest first. One is chosen if it loses little against the best
    of the others, unless its place is ``excluded``. ``refused`` (N,) says for each method which images it would call
    unknown.
    """

    def __init__(
        self,
        logits: Sequence[Tensor],
        labels: Tensor,
        groups: Tensor,
        refused: Sequence[Tensor],
        untrained: int = 0,
        shortcuts: int = 0,
        excluded: Container[int] = (),
    ) -> None:
        multi_label = labels.ndim == 2
        targets = scoring.multi_hot(labels, logits[0].shape[2])
        self.calibrations = [scoring.calibrate(held_out, labels) for held_out in logits]
        self.scorers = [
            scoring.Scorer(held_out, labels, is_refused, unbiased=True)
            for held_out, is_refused in zip(logits, refused, strict=True)
        ]
        self.probabilities = []  # each (N, C)
        brier_scores = []  # they tell methods apart on fewer images than accuracy does
        for held_out, calibration in zip(logits, self.calibrations, strict=True):
            predicted = scoring.probabilities(calibration(held_out), multi_label=multi_label)
            self.probabilities.append(predicted.mean(0))
            brier_scores.append((predicted - targets).square().sum(2).mean(0))
        self._losses = torch.stack(brier_scores)  # (methods, N)
        self._whole_towers = len(logits) - shortcuts
        self._shortcuts = [place for place in range(self._whole_towers, len(logits)) if place not in excluded]
        self._preferred = torch.arange(self._whole_towers).roll(-untrained)  # the order in which ties are won
        self._groups = groups.unique(return_inverse=True)[1]
        self.weights = 1 / self._groups.bincount()[self._groups]  # a group counts as one image
        self._balance = torch.ones(len(labels)) if multi_label else balancing_weights(labels)
        self._count = _independent_count(labels, self.weights)
        self._chance = float(targets.mean(0)[targets.any(0)].mean()) if multi_label else 1 / targets.shape[1]
        self.winner = self._choose(self.weights)

    def brier_score(self, method: int) -> float:
        return float(self._losses[method] @ self._balanced(self.weights))

    def held_out_score(self, method: int) -> ScoreInterval:
        return with_interval(self.scorers[method](self.weights), self._count)

    def selection_bias(self, generator: torch.Generator) -> float:
        """Choose again on resampled images, and score that choice on the rest (Tsamardinos et al., 2018)."""
        count = int(self._groups.max()) + 1
        losses = []
        for _ in range(BOOTSTRAP_DRAWS if len(self.scorers) > 1 else 0):
            times = torch.randint(count, (count,), generator=generator).bincount(minlength=count)[self._groups]
            left_out = self.weights * (times == 0)
            loss = self.scorers[self.winner](left_out) - self.scorers[self._choose(self.weights * times)](left_out)
            if not math.isnan(loss):
                losses.append(loss)
        return max(0.0, sum(losses) / max(len(losses), 1))

    def expected_score(self, selection_bias: float, trained_share: float) -> ScoreInterval:
        """Return the winner's score once it is fitted to all the images, of which a fold had ``trained_share``."""
        score = max(0.0, self.scorers[self.winner](self.weights) - selection_bias)
        low = with_interval(score, self._count).low  # a lucky score gains nothing from more images
        if score > self._chance:
            # On validation images, the odds of a right answer beyond chance grew in step with the training images.
            right = (score - self._chance) / trained_share
            score = self._chance + (1 - self._chance) * right / (right + 1 - score)
        return with_interval(score, self._count)._replace(low=low)

    def _choose(self, weights: Tensor) -> int:
        whole = self.best_whole_tower(weights)
        for shortcut in self._shortcuts:
            score_loss = self.scorers[whole](weights) - self.scorers[shortcut](weights)
            brier_loss = (self._losses[shortcut] - self._losses[whole]) @ self._balanced(weights)
            if score_loss <= SHORTCUT_SCORE_LOSS + ROUNDING and brier_loss <= SHORTCUT_BRIER_LOSS:
                return shortcut
        return whole

    def _balanced(self, weights: Tensor) -> Tensor:
        return weights * self._balance / (weights * self._balance).sum()

    def best_whole_tower(self, weights: Tensor) -> int:
        weights = self._balanced(weights)
        losses = self._losses[: self._whole_towers]
        gaps = losses - losses[(losses @ weights).argmin()]
        means = gaps @ weights
        errors = ((gaps - means[:, None]).square() @ weights / self._count).sqrt()
        ties_with_best = means <= TIE * errors + NEGLIGIBLE
        return int(self._preferred[ties_with_best[self._preferred].int().argmax()])


def _independent_count(labels: Tensor, weights: Tensor) -> float:
    """A mean over classes of uneven sizes is only as certain as one over fewer images in even classes."""
    sizes = (weights @ labels.float() if labels.ndim == 2 else folds.strata(labels).bincount(weights)).double()
    sizes = sizes[sizes > 0]
    return min(float(weights.sum()), float(len(sizes) ** 2 / (1 / sizes).sum())) if len(sizes) else 1.0
