"""LP++ (Huang et al., 2024): a linear probe with a learnt share of zero-shot, and rates from the data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from m3pl.methods import Candidate, Classes, Features, Recipe, Recipes, Shots, register, setting
from m3pl.methods.folds import balancing_weights

from ._on_features import OnFeatures, on_imagenet, unit

FIRST_ALPHA, ALPHA_PERIOD = 250, 10


@register
class LPPlusPlus(OnFeatures):
    class Settings(OnFeatures.Settings):
        AUGMENT_EPOCH: int = setting(1, least=0, most=1)
        TRAIN_EPOCH: int = setting(300, least=1)

    purpose = "a probe that uses the class names"
    candidate = Candidate(5, {"AUGMENT_EPOCH": 0})
    recipes = Recipes(lambda _, dataset, __: Recipe("vit_b16", on_imagenet("LPPLUSPLUS", dataset)), "TipAdapter")

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        bound = clip.embed_size**-0.5
        self.weight = nn.Parameter(torch.zeros(class_count, clip.embed_size))
        self.bias = nn.Parameter(torch.empty(class_count).uniform_(-bound, bound))
        self.alpha = nn.Parameter(torch.ones(class_count))

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        return "a probe has one row of weights for each training class"

    def logits(self, features: Tensor, prepared: Tensor) -> Tensor:
        return F.linear(features, self.weight + self.alpha[:, None] * prepared[0], self.bias)

    @torch.no_grad()
    def fit(self, classes: Classes, train: Shots, val: Callable[[], Features] | None) -> None:
        """The last best step on ``val`` is kept, or else the last."""
        crops, text, held = unit(self.crops(train)), self.prepare(classes), val and unit(val())
        best, most = self.state_dict(), 0
        for _ in self.descend(Features(crops.features[0], crops.labels), text):
            if held and (right := int(self.logits(held.features, text).argmax(1).eq(held.labels).sum())) >= most:
                best, most = copy.deepcopy(self.state_dict()), right
        self.load_state_dict(best)

    def descend(self, shots: Features, text: Tensor) -> Iterator[Tensor]:
        """Each step's loss."""
        (features, labels), weights = shots, balancing_weights(shots.labels)
        self.weight.zero_().index_add_(0, labels, weights[:, None] * features)
        self.alpha.fill_(FIRST_ALPHA * (features * text[0, labels]).sum(1).mean())
        rate, alpha_rate = rates(features, text[0])
        optimizer = torch.optim.SGD([self.weight, self.bias], rate, momentum=0.9)
        self.zero_grad()
        for step in range(1, self.settings.TRAIN_EPOCH + 1):
            optimizer.zero_grad()  # not alpha's gradient, which the authors let add up
            with torch.enable_grad():
                loss = (weights * F.cross_entropy(self.logits(features, text), labels, reduction="none")).mean()
                torch.autograd.backward(loss)
            optimizer.step()
            if step % ALPHA_PERIOD == 0 and self.alpha.grad is not None:
                self.alpha.sub_(alpha_rate * self.alpha.grad)
            yield loss.detach()


def rates(features: Tensor, text: Tensor) -> tuple[float, float]:
    """Of the probe, and of alpha."""
    largest = float(torch.linalg.eigvalsh((features.T @ features).cpu())[-1])
    return 4 * len(features) / largest, len(features) / (4 * float((features @ text.T).square().sum(0).max()))
