"""The few-shot linear probe: logistic regression on frozen features, with CoOp's search for its C."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods import Candidate, Classes, Features, Method, Recipes, register, setting
from m3pl.methods.folds import held_out
from m3pl.methods.logistic import logistic_head
from m3pl.support.logs import say

COARSE_EXPONENTS = (6, 4, 2, 0, -2, -4, -6)
PREFERRED_EXPONENTS = (0, 1, 2, -1, 4, -2)  # the soundest first


def search(score: Callable[[float], float], halvings: int) -> float:
    """The best exponent of C: a coarse grid, then halving the interval around it towards the better end."""
    score = cache(score)
    best: float = max(COARSE_EXPONENTS, key=score)
    low, high = best - 1, best + 1
    for _ in range(halvings):
        best = high if score(low) < score(high) else low
        low, high = sorted((best, (low + high) / 2))
    return best


def cross_validated(
    choices: Sequence[float], right: Callable[[float, Features, Features], float], shots: Features
) -> float:
    """The first choice that gets at most one held-out image fewer ``right`` than the best. A class always keeps one."""
    folds = held_out(shots.labels)
    scores = [sum(right(choice, shots.take(~held), shots.take(held)) for held in folds) for choice in choices]
    return next(choice for choice, score in zip(choices, scores, strict=True) if score >= max(scores) - 1)


@register
class LinearProbe(Method):
    class Settings(Method.Settings):
        C: float = setting(0.0, least=0)  # the inverse of the L2 weight; 0 searches for it
        SEARCH_STEPS: int = setting(8, least=0)

    purpose = "the standard baseline, without the names"
    candidate = Candidate(2, {"C": 1.0})
    default_recipe = "vit_b16"
    recipes = Recipes(folder="LinearProbe")  # for all that learn from cached features
    iterative = False

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.weight = nn.Parameter(torch.zeros(class_count, clip.embed_size))
        self.bias = nn.Parameter(torch.zeros(class_count))

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        return "a linear probe has one row of weights for each training class"

    def adapt(self, frozen: Tensor) -> Tensor:
        return frozen[:, None]  # unnormalised, as in CoOp's probe

    def text_features(self, classes: Classes) -> Tensor:
        raise InputError("A linear probe has no text features.")

    def prepare(self, classes: Classes) -> Tensor | None:
        return None

    def logits(self, features: Tensor, prepared: Tensor | None) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def sample_weights(self, classes: Classes, images: Features) -> Tensor:
        """(N,), with mean 1: how much each image counts, in fitting and in the search."""
        return torch.ones_like(images.labels, dtype=torch.float32)

    @torch.no_grad()
    def fit(self, classes: Classes, train: Callable[[], Features], val: Callable[[], Features] | None) -> None:
        shots = train()
        strength = self.settings.C or 10 ** self._best_exponent(classes, shots, val)
        say(f"Linear probe with C = {strength:.4g}")
        self._regress(classes, shots, strength)

    def _best_exponent(self, classes: Classes, shots: Features, val: Callable[[], Features] | None) -> float:
        def right(exponent: float, train: Features, held: Features) -> float:
            self._regress(classes, train, 10**exponent)
            is_right = F.linear(held.features, self.weight, self.bias).argmax(1) == held.labels
            return float((is_right * self.sample_weights(classes, held)).sum())

        if val is None:
            return cross_validated(PREFERRED_EXPONENTS, right, shots)
        return search(partial(right, train=shots, held=val()), self.settings.SEARCH_STEPS)

    def _regress(self, classes: Classes, train: Features, strength: float) -> None:
        head = logistic_head(train.features, train.labels, self.sample_weights(classes, train), len(classes), strength)
        self.weight.copy_(head[:, :-1])
        self.bias.copy_(head[:, -1])
