"""What the methods that learn from cached features and the class names have in common."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from m3pl.methods import Classes, Features, Method, Shots, setting

# For ImageNet (Radford et al., 2021).
SEVEN_TEMPLATES = (
    "itap of a {}.", "a bad photo of the {}.", "a origami {}.", "a photo of the large {}.", "a {} in a video game.",
    "art of the {}.", "a photo of the small {}.",
)  # fmt: skip


class OnFeatures(Method):
    class Settings(Method.Settings):
        AUGMENT_EPOCH: int = setting(10, least=0)  # views of each image; 0 takes it as it is
        TEMPLATES: tuple[str, ...] = ()  # to average, instead of the data set's fixed prompt

    default_recipe = "vit_b16"
    iterative = False

    def text_features(self, classes: Classes) -> Tensor:
        return self.text_cache.averaged_features(self.settings.TEMPLATES or [classes.template], classes.names)[None]

    def crops(self, train: Shots) -> Features:
        """With features (V, N, E)."""
        views = [train(view) for view in range(1, self.settings.AUGMENT_EPOCH + 1)] or [train()]
        return Features(torch.stack([view.features for view in views]), views[0].labels)


def unit(images: Features) -> Features:
    return Features(F.normalize(images.features, dim=-1), images.labels)


def on_imagenet(node: str, dataset: str) -> dict[str, object]:
    return {f"TRAINER.{node}.TEMPLATES": list(SEVEN_TEMPLATES)} if dataset == "imagenet" else {}
