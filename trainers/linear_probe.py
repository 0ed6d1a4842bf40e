"""The few-shot linear probe: logistic regression on frozen features, with CoOp's search for its C."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods import Classes, Features, Method, Recipes, register, setting
from m3pl.support.logs import say

COARSE_EXPONENTS = (6, 4, 2, 0, -2, -4, -6)


def search(score: Callable[[float], float], halvings: int) -> float:
    """The best exponent of C: a coarse grid, then halving the interval around it towards the better end."""
    score = cache(score)
    best: float = max(COARSE_EXPONENTS, key=score)
    low, high = best - 1, best + 1
    for _ in range(halvings):
        best = high if score(low) < score(high) else low
        low, high = sorted((best, (low + high) / 2))
    return best


@register
class LinearProbe(Method):
    class Settings(Method.Settings):
        C: float = setting(0.0, least=0)  # the inverse of the L2 weight; 0 searches for it
        SEARCH_STEPS: int = setting(8, least=0)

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
        strength = self.settings.C or self._choose(classes, *((shots, val()) if val else _hold_out(shots)))
        say(f"Linear probe with C = {strength:.4g}")
        self._regress(classes, shots, strength)

    def _choose(self, classes: Classes, train: Features, val: Features) -> float:
        def accuracy(exponent: float) -> float:
            self._regress(classes, train, 10**exponent)
            right = F.linear(val.features, self.weight, self.bias).argmax(1) == val.labels
            return float((right * self.sample_weights(classes, val)).mean())

        return 10 ** search(accuracy, self.settings.SEARCH_STEPS) if len(val.labels) else 1.0

    def _regress(self, classes: Classes, train: Features, strength: float) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # expected at the grid's extremes
            model = LogisticRegression(C=strength, max_iter=1000).fit(
                train.features.cpu(), train.labels.cpu(), self.sample_weights(classes, train).cpu()
            )
        # With two classes scikit-learn keeps one row: the second class's logit less the first's.
        self.weight[-len(model.coef_) :] = torch.from_numpy(model.coef_)
        self.bias[-len(model.coef_) :] = torch.from_numpy(model.intercept_)


def _hold_out(shots: Features) -> tuple[Features, Features]:
    """Without validation images, search on every fourth shot of each class, starting from its second."""
    held = torch.zeros_like(shots.labels, dtype=torch.bool)
    for label in shots.labels.unique():
        held[(shots.labels == label).nonzero()[1::4]] = True
    return Features(*(part[~held] for part in shots)), Features(*(part[held] for part in shots))
