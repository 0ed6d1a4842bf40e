"""Deep feature reweighting (Kirichenko et al., 2023): the last layer, fitted to group-balanced validation images.

Without group labels it takes the training images, and in each class zero-shot's mistakes stand for the minority.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from m3pl.config.settings import PUBLISHED, variant
from m3pl.methods import Classes, Features, register, setting
from m3pl.support.logs import say

from .linear_probe import LinearProbe

STRENGTHS = (1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)


def worst_group_accuracy(logits: Tensor, images: Features) -> float:
    """Without group labels, the worst class's."""
    groups, right = images.labels if images.groups is None else images.groups, logits.argmax(1) == images.labels
    return min(float(right[groups == group].float().mean()) for group in groups.unique())


def balanced(images: Features) -> Features:
    """As many of each class in each group as the smallest has, drawn at random."""
    assert images.groups is not None
    cells = images.groups * (images.labels.max() + 1) + images.labels
    members = [(cells == cell).nonzero()[:, 0] for cell in cells.unique()]
    return images.take(torch.cat([rows[torch.randperm(len(rows))[: min(map(len, members))]] for rows in members]))


@register
class DFR(LinearProbe):
    class Settings(LinearProbe.Settings):
        RETRAINS: int = setting(20, least=1)
        VARIANT: str = variant()

    purpose = "group robustness, with a balanced probe"

    def sample_weights(self, classes: Classes, images: Features) -> Tensor:
        text = self.frozen_text_features(classes.template, classes.names)
        inferred = 2 * images.labels + ((images.features @ text.T).argmax(1) != images.labels)
        weights = 1 / inferred.bincount()[inferred]
        return weights / weights.mean()

    @torch.no_grad()
    def fit(self, classes: Classes, train: Callable[[], Features], val: Callable[[], Features] | None) -> None:
        shots = train()
        held = val() if val and shots.groups is not None and self.settings.VARIANT == PUBLISHED else None
        if held is None or held.labels.bincount(minlength=len(classes)).min() < 2:
            say("DFR infers its groups from zero-shot's mistakes, and fits the training images")
            return super().fit(classes, train, val)
        mean, deviation = shots.features.mean(0), shots.features.std(0, correction=0).clamp(min=1e-8)
        # Every other image of each class, so that both halves have all the classes.
        shuffled = torch.randperm(len(held.labels)).to(held.labels.device)
        order = shuffled[held.labels[shuffled].argsort(stable=True)]

        def score(strength: float) -> float:
            self._sparse_fit([balanced(held.take(order[::2]))], strength, mean, deviation)
            other = held.take(order[1::2])
            return worst_group_accuracy(F.linear(other.features, self.weight, self.bias), other)

        strength = self.settings.C or max(STRENGTHS, key=score)
        say(f"DFR on the validation images' groups, with C = {strength:g}")
        return self._sparse_fit([balanced(held) for _ in range(self.settings.RETRAINS)], strength, mean, deviation)

    def _sparse_fit(self, samples: list[Features], strength: float, mean: Tensor, deviation: Tensor) -> None:
        """The mean of L1-regularised regressions on standardised features, each class against the rest."""
        from sklearn.linear_model import LogisticRegression

        # scikit-learn 1.8 renamed the choice of the norm.
        l1 = {"penalty": "l1"} if LogisticRegression().get_params().get("penalty") == "l2" else {"l1_ratio": 1}
        self.weight.zero_(), self.bias.zero_()
        for sample in samples:
            features = ((sample.features - mean) / deviation).cpu().numpy()
            for label in range(len(self.bias) == 2, len(self.bias)):  # of two classes, the first keeps a logit of 0
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # it need not converge at the weakest regulariser
                    model = LogisticRegression(C=strength, solver="liblinear", random_state=0, **l1)
                    model.fit(features, (sample.labels == label).cpu().numpy())
                weight = torch.from_numpy(model.coef_[0]).to(self.weight) / deviation
                self.weight[label] += weight / len(samples)
                self.bias[label] += (float(model.intercept_[0]) - weight @ mean) / len(samples)
