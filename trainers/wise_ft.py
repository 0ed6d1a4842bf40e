"""WiSE-FT (Wortsman et al., 2022) on frozen features: the zero-shot classifier, mixed with a fine-tuned copy of it."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m3pl.config.settings import PUBLISHED, variant
from m3pl.methods import Classes, Features, register, setting
from m3pl.support.logs import say

from .linear_probe import LinearProbe, cross_validated

PREFERRED_RATES = (0.1, 0.3, 0.03, 0.01, 0.001)  # the soundest first; each class's weights are about 100 long
BATCH_SIZE, FEWEST_STEPS = 128, 100


@register
class WiSEFT(LinearProbe):
    class Settings(LinearProbe.Settings):
        ALPHA: float = setting(0.5, least=0, most=1)  # the fine-tuned classifier's share
        LR: float = setting(0.0, least=0)  # 0 searches for it
        EPOCHS: int = setting(10, least=1)
        VARIANT: str = variant()

    purpose = "a head between zero-shot and a probe"

    @property
    def fine_tunes(self) -> bool:
        """If not, it mixes in a probe that was fitted from nothing, which is what C belongs to."""
        return bool(self.settings.VARIANT == PUBLISHED and not self.settings.C)

    def prepare(self, classes: Classes) -> Tensor:
        return self.frozen_text_features(classes.template, classes.names)

    def logits(self, features: Tensor, prepared: Tensor | None) -> Tensor:
        """Mixing two linear classifiers' logits is mixing their weights."""
        assert prepared is not None
        normalised = F.normalize(features, dim=-1)
        tuned = super().logits(normalised if self.fine_tunes else features, None)
        return (self.clip.logit_scale * normalised @ prepared.T).lerp(tuned, float(self.settings.ALPHA))

    def fit(self, classes: Classes, train: Callable[[], Features], val: Callable[[], Features] | None) -> None:
        if not self.fine_tunes:
            return super().fit(classes, train, val)
        shots, text = train(), self.prepare(classes)

        def right(rate: float, images: Features, held: Features) -> float:
            self._fine_tune(text, images, rate)
            return float((self.logits(held.features, text).argmax(1) == held.labels).sum())

        if not (rate := self.settings.LR) and val is not None:
            held = val()
            rate = max(PREFERRED_RATES, key=lambda rate: right(rate, shots, held))
        rate = rate or cross_validated(PREFERRED_RATES, right, shots)
        say(f"WiSE-FT with a rate of {rate:g}")
        return self._fine_tune(text, shots, rate)

    def _fine_tune(self, text: Tensor, images: Features, rate: float) -> None:
        with torch.no_grad():
            self.weight.copy_(self.clip.logit_scale * text)
            self.bias.zero_()
        features, count = F.normalize(images.features, dim=-1), len(images.labels)
        epochs = max(self.settings.EPOCHS, math.ceil(FEWEST_STEPS / math.ceil(count / BATCH_SIZE)))
        batches = [rows for _ in range(epochs) for rows in torch.randperm(count).split(BATCH_SIZE)]
        optimizer = torch.optim.AdamW(self.parameters(), rate, weight_decay=0)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
        for rows in batches:
            optimizer.zero_grad()
            torch.autograd.backward(
                F.cross_entropy(F.linear(features[rows], self.weight, self.bias), images.labels[rows])
            )
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            optimizer.step()
            schedule.step()
