"""A probe that starts from the class names. It is ours, needs no search, and takes several labels an image."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from m3pl.methods import Candidate, Classes, Features, Method, Shots, register, ridge, setting

from .linear_probe import LinearProbe


@register
class RidgeProbe(Method):
    class Settings(Method.Settings):
        PENALTY: float = setting(ridge.PENALTY, least=1e-6)

    purpose = "a sound first choice for your own images"
    candidate = Candidate(1, several_labels=True)
    search_space = {"PENALTY": (0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)}
    default_recipe, recipes, iterative = "vit_b16", LinearProbe.recipes, False

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.head = nn.Parameter(torch.zeros(class_count, clip.embed_size + 1))

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        return "a probe has one row of weights for each training class"

    def prepare(self, classes: Classes) -> None:
        return None

    def logits(self, features: Tensor, prepared: None) -> Tensor:
        return ridge.head_logits(features, self.head)

    @torch.no_grad()
    def fit(self, classes: Classes, train: Shots, val: Callable[[], Features] | None) -> None:
        (features, labels), text = train(), self.text_features(classes)[0]
        self.head.copy_(ridge.ridge_head(F.normalize(features, dim=-1), labels, text, self.settings.PENALTY))
