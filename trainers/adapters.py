"""A small network on the frozen image features, which are then classified against the fixed prompts."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods import Classes, Features, Method, Role, register, setting
from m3pl.support.logs import progress

from .linear_probe import LinearProbe


@register
class Adapter(Method):
    """The ERM adapter (Gao et al., 2023): a residual two-layer network, trained by cross-entropy."""

    class Settings(Method.Settings):
        HIDDEN: int = setting(128, least=1, role=Role.SIZE)
        STEPS: int = setting(1000, least=1)
        BATCH_SIZE: int = setting(128, least=1)
        LR: float = setting(3e-3, least=0)

    purpose = "a baseline for group robustness"

    default_recipe = "vit_b16"
    recipes = LinearProbe.recipes
    iterative = False

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.down = nn.Linear(clip.embed_size, settings.HIDDEN)
        self.up = nn.Linear(settings.HIDDEN, clip.embed_size, bias=False)
        nn.init.zeros_(self.up.weight)  # so that it starts as zero-shot CLIP

    def adapt(self, frozen: Tensor) -> Tensor:
        features = F.normalize(frozen, dim=-1)
        return F.normalize(features + self.up(F.relu(self.down(features))), dim=-1)[:, None]

    def fit(self, classes: Classes, train: Callable[[], Features], val: Callable[[], Features] | None) -> None:
        images, text = train(), self.prepare(classes)
        optimizer = self.sgd()
        for _ in progress(range(self.settings.STEPS), "Steps"):
            batch = images.take(torch.ones(len(images.labels)).multinomial(self.settings.BATCH_SIZE, replacement=True))
            optimizer.zero_grad()
            torch.autograd.backward(F.cross_entropy(self.logits(self.adapt(batch.features), text)[:, 0], batch.labels))
            optimizer.step()
        self.refuse_divergence()

    def sgd(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), self.settings.LR, momentum=0.9, weight_decay=5e-5)

    def refuse_divergence(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise InputError(f"The adapter diverged. Lower TRAINER.{type(self).__name__.upper()}.LR.")
