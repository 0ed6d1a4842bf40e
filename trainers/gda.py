"""GDA (Wang et al., 2024): zero-shot's logits, plus Gaussian discriminant analysis of the shots."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from m3pl.methods import Candidate, Classes, Features, KnownClasses, Recipe, Recipes, Shots, register, setting
from m3pl.methods.folds import held_out
from m3pl.methods.known import NEW
from m3pl.methods.recipes import Protocol, protocols
from m3pl.methods.ridge import head_logits
from m3pl.support.logs import say

from ._on_features import OnFeatures, on_imagenet, unit

ALPHAS = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)
TEXT_WEIGHT = 16  # as so many images, in a new class's mean
# One sample a class shows no variance. A usual one stands in, so that an alpha that is chosen so suits more samples.
LEAST_VARIANCE, USUAL_VARIANCE = 1e-6, 0.05


def _published(protocol: Protocol, dataset: str, shots: int) -> Recipe:
    plain = {"TRAINER.GDA.SHRINK": False} if protocol is protocols.BASE2NEW else {}
    return Recipe("vit_b16", on_imagenet("GDA", dataset) | plain)


def shrunk_precision(deviations: Tensor) -> Tensor:
    scatter, (count, size) = deviations.T @ deviations, deviations.shape
    variance = float(scatter.trace()) / max(count - 1, 1)
    variance = variance if variance > LEAST_VARIANCE else USUAL_VARIANCE
    precision: Tensor = size * torch.linalg.inv(scatter + variance * torch.eye(size))
    return precision


def discriminant(means: Tensor, precision: Tensor) -> Tensor:
    """(C, E + 1), the bias last."""
    weight = means @ precision
    bias = -(weight * means).sum(1, keepdim=True) / 2 - torch.tensor(len(means)).log()
    return torch.cat([weight, bias], dim=1).float()


@register
class GDA(OnFeatures):
    class Settings(OnFeatures.Settings):
        SHRINK: bool = True  # if not, the pseudo-inverse of the classes' mean covariance
        NEIGHBOURS: int = setting(64, least=0)  # samples that stand in for a new class; 0 saves none

    purpose = "strong from 4 shots on, with no training"
    candidate = Candidate(3, {"AUGMENT_EPOCH": 0, "NEIGHBOURS": 0})
    recipes = Recipes(_published, "TipAdapter")
    judges_classes_together = True
    samples: Tensor
    alpha: Tensor

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.head, self.known = nn.Parameter(torch.zeros(0)), KnownClasses(clip.tokenizer)
        self.register_buffer("samples", torch.zeros(0, clip.embed_size))
        self.register_buffer("alpha", torch.zeros(()))

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        return "" if settings["NEIGHBOURS"] else "with NEIGHBOURS 0, it keeps no samples to stand in for others"

    def prepare(self, classes: Classes) -> Tensor:
        """One head (C, E + 1) for both terms. Unless all the classes were trained on, all are taken as new."""
        text, labels = self.text_features(classes)[0], self.known.labels(classes.names)
        zero_shot = F.pad(self.clip.logit_scale * text, (0, 1))
        if not self.head.numel():
            return zero_shot
        return zero_shot + self.alpha * (self.new_head(text) if NEW in labels else self.head[labels])

    def logits(self, features: Tensor, prepared: Tensor) -> Tensor:
        return head_logits(features, prepared)

    @torch.no_grad()
    def fit(self, classes: Classes, train: Shots, val: Callable[[], Features] | None) -> None:
        crops, text = unit(self.crops(train)), self.text_features(classes)[0]

        def right(head: Tensor, images: Features) -> Tensor:
            zero_shot, own = self.clip.logit_scale * images.features @ text.T, head_logits(images.features, head)
            return torch.stack([(zero_shot + alpha * own).argmax(1).eq(images.labels).sum() for alpha in ALPHAS]).cpu()

        self.head = nn.Parameter(self._head(crops))
        scores = [right(self.head, unit(val()))] if val else []
        for held in () if val else held_out(crops.labels):
            head = self._head(Features(crops.features[:, ~held], crops.labels[~held]))
            scores.append(right(head, Features(crops.features[0, held], crops.labels[held])))
        self.alpha.fill_(ALPHAS[int(torch.stack(scores).sum(0).argmax())] if scores else ALPHAS[0])
        self.samples = crops.features.flatten(0, 1) if self.settings.NEIGHBOURS else self.samples
        self.known.remember(classes.names)
        say(f"alpha = {float(self.alpha):.4g}")

    def new_head(self, text: Tensor) -> Tensor:
        count, means, precision = min(self.settings.NEIGHBOURS, len(self.samples)), [], torch.zeros(())
        for own in text:
            nearest, own = self.samples[(self.samples @ own).topk(count).indices].cpu().double(), own.cpu()
            means.append((nearest.sum(0) + TEXT_WEIGHT * own) / (count + TEXT_WEIGHT))
            precision = precision + shrunk_precision(nearest - own) / len(text)
        return discriminant(torch.stack(means), precision).to(text.device)

    def _head(self, crops: Features) -> Tensor:
        samples, labels = crops.features.flatten(0, 1).cpu().double(), crops.labels.repeat(len(crops.features)).cpu()
        counts = labels.bincount()[:, None]
        means = samples.new_zeros(len(counts), samples.shape[1]).index_add(0, labels, samples) / counts
        deviations = samples - means[labels]
        if self.settings.SHRINK:
            precision = shrunk_precision(deviations)
        else:
            covariance = deviations.T @ (deviations / (counts[labels] - 1).clamp(min=1)) / len(counts)
            precision = torch.linalg.pinv(covariance, rtol=len(covariance) * torch.finfo().eps, hermitian=True)
        return discriminant(means, precision).to(crops.features.device)
