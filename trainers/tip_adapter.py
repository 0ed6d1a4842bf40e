"""Tip-Adapter and Tip-Adapter-F (Zhang et al., 2022): zero-shot's logits, plus an image's likeness to the shots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods import Candidate, Classes, Features, Recipe, Recipes, Shots, optim, register, setting
from m3pl.methods.folds import MOST_IMAGES_FOR_ALL_FOLDS, balancing_weights
from m3pl.methods.recipes import Protocol
from m3pl.support.logs import say

from ._on_features import OnFeatures, on_imagenet, unit

LEAST_SEARCHED = 0.1
# The first alpha, and how far the search goes for beta and for alpha.
_BY_DATASET = {
    "imagenet": (1.17, 7, 3), "oxford_pets": (1.17, 7, 3), "caltech101": (3, 12, 5), "dtd": (2, 13, 13),
    "eurosat": (2, 12, 10), "fgvc_aircraft": (5, 30, 30), "food101": (1.17, 10, 10), "oxford_flowers": (10, 50, 50),
    "stanford_cars": (3, 20, 10), "sun397": (1.17, 12, 10), "ucf101": (3, 7, 3),
}  # fmt: skip
_IN_FIT = {"AUGMENT_EPOCH": 0, "BALANCE": True, "SEARCH_SCALE": (30.0, 50.0), "SEARCH_STEP": (12, 12)}


def _published(node: str, protocol: Protocol, dataset: str, shots: int) -> Recipe:
    options = on_imagenet(node, dataset)
    if dataset in _BY_DATASET:
        alpha, *scales = map(float, _BY_DATASET[dataset])
        options |= {f"TRAINER.{node}.INIT_ALPHA": alpha, f"TRAINER.{node}.SEARCH_SCALE": scales}
    if dataset == "eurosat" and node == "TIPADAPTERF":
        options[f"TRAINER.{node}.TRAIN_EPOCH"] = 100
    return Recipe("vit_b16", options)


@register
class TipAdapter(OnFeatures):
    class Settings(OnFeatures.Settings):
        INIT_ALPHA: float = setting(2.0, least=0)
        INIT_BETA: float = setting(1.0, least=0)
        BALANCE: bool = False  # whether every class weighs the same, however many keys it has
        SEARCH_HP: bool = True
        SEARCH_SCALE: tuple[float, ...] = (12.0, 10.0)  # of beta, and of alpha
        SEARCH_STEP: tuple[int, ...] = (200, 20)

    purpose = "a baseline that only remembers the shots"
    candidate = Candidate(4, _IN_FIT, keeps_images=True)
    recipes = Recipes(partial(_published, "TIPADAPTER"), "TipAdapter")
    labels: Tensor
    weights: Tensor
    pair: Tensor  # alpha and beta

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        if len(settings.SEARCH_SCALE) != 2 or len(settings.SEARCH_STEP) != 2 or min(settings.SEARCH_STEP) < 1:
            raise InputError("SEARCH_SCALE and SEARCH_STEP each need two numbers above 0, such as [200,20].")
        self.keys = nn.Parameter(torch.zeros(0, clip.embed_size))  # (N, E)
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("weights", torch.zeros(0))
        self.register_buffer("pair", torch.tensor([settings.INIT_ALPHA, settings.INIT_BETA], dtype=torch.float32))

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        return "it remembers the images of its training classes"

    def logits(self, features: Tensor, prepared: Tensor) -> Tensor:
        alpha, beta = self.pair
        likeness = (beta * (features @ self.keys.T - 1)).exp()
        remembered: Tensor = alpha * likeness @ self._values(prepared.shape[1])
        return super().logits(features, prepared) + remembered

    @torch.no_grad()
    def fit(self, classes: Classes, train: Shots, val: Callable[[], Features] | None) -> None:
        crops, text = self.crops(train), self.prepare(classes)
        self.keys = nn.Parameter(F.normalize(crops.features.mean(0), dim=-1))
        self.labels = crops.labels
        self.weights = balancing_weights(crops.labels) if self.settings.BALANCE else torch.ones_like(self.keys[:, 0])
        if val is None:
            self.search(text, None)
        self.refine(text, train, val and unit(val()))
        if val is not None:
            self.search(text, unit(val()))
        say("alpha = {:.4g} and beta = {:.4g}".format(*self.pair.tolist()))

    def refine(self, text: Tensor, train: Shots, val: Features | None) -> None:
        """Here the keys stay as they are."""

    def search(self, text: Tensor, val: Features | None) -> None:
        """The first best pair. Without ``val``, each key is judged by the others."""
        values, counts = self._values(text.shape[1]), self.labels.bincount()[self.labels]
        rows = (counts > 1).nonzero()[:, 0]
        rows = rows[:: 1 + len(rows) // MOST_IMAGES_FOR_ALL_FOLDS]
        features, labels = val or (self.keys[rows], self.labels[rows])
        if not (self.settings.SEARCH_HP and len(labels)):
            return
        distances, scale = features @ self.keys.T - 1, torch.ones_like(text[0, :, 0]).repeat(len(labels), 1)
        if val is None:
            distances.scatter_(1, rows[:, None], -torch.inf)
            scale.scatter_(1, labels[:, None], (counts / (counts - 1))[rows, None])  # its class has one key fewer
        zero_shot, spans = super().logits(features[:, None], text)[:, 0], self.settings.SEARCH_SCALE
        betas, alphas = (
            [LEAST_SEARCHED + index * (span - LEAST_SEARCHED) / count for index in range(count)]
            for span, count in zip(spans, self.settings.SEARCH_STEP, strict=True)
        )
        right: dict[tuple[float, float], Tensor] = {}
        for beta in betas:
            remembered = scale * ((beta * distances).exp() @ values)
            right |= {(alpha, beta): (zero_shot + alpha * remembered).argmax(1).eq(labels).sum() for alpha in alphas}
        self.pair.copy_(torch.tensor(max(right, key=lambda pair: int(right[pair]))))

    def _values(self, count: int) -> Tensor:
        return (self.labels[:, None] == torch.arange(count, device=self.labels.device)) * self.weights[:, None]


@register
class TipAdapterF(TipAdapter):
    class Settings(TipAdapter.Settings):
        LR: float = setting(1e-3, least=0)
        TRAIN_EPOCH: int = setting(20, least=1)
        BATCH_SIZE: int = setting(256, least=1)

    purpose = "Tip-Adapter with trained keys"
    candidate = Candidate(6, _IN_FIT, keeps_images=True)
    recipes = Recipes(partial(_published, "TIPADAPTERF"), "TipAdapter")
    search_space = {"LR": (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2)}

    def refine(self, text: Tensor, train: Shots, val: Features | None) -> None:
        """The first best epoch on ``val`` is kept, or else the last."""
        best, most = None, -1
        for _ in self.epochs(text, train):
            right = val and int(self.logits(val.features[:, None], text)[:, 0].argmax(1).eq(val.labels).sum())
            if isinstance(right, int) and right > most:
                best, most = self.keys.clone(), right
        self.keys.copy_(self.keys if best is None else best)

    def epochs(self, text: Tensor, train: Shots) -> Iterator[list[Tensor]]:
        """Each epoch's losses. Its crops are fresh ones."""
        settings, first = self.settings, self.settings.AUGMENT_EPOCH
        optimizer = torch.optim.AdamW([self.keys], settings.LR, eps=1e-4)
        for epoch in range(settings.TRAIN_EPOCH):
            images, losses = unit(train(first and first + 1 + epoch)), []
            batches = self.shuffled(len(images.labels)).split(settings.BATCH_SIZE)
            for step, rows in enumerate(batches, epoch * len(batches)):
                optimizer.param_groups[0]["lr"] = optim.step_cosine(
                    settings.LR, step, settings.TRAIN_EPOCH * len(batches)
                )
                optimizer.zero_grad()
                with torch.enable_grad():
                    loss = F.cross_entropy(self.logits(images.features[rows, None], text)[:, 0], images.labels[rows])
                    torch.autograd.backward(loss)
                optimizer.step()
                losses.append(loss.detach())
            yield losses

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count)
