"""WiSE-FT (Wortsman et al., 2022) on frozen features: a linear probe, mixed with the zero-shot classifier."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from m3pl.methods import Classes, register, setting

from .linear_probe import LinearProbe


@register
class WiSEFT(LinearProbe):
    class Settings(LinearProbe.Settings):
        ALPHA: float = setting(0.5, least=0, most=1)  # the probe's share

    def prepare(self, classes: Classes) -> Tensor:
        return self.frozen_text_features(classes.template, classes.names)

    def logits(self, features: Tensor, prepared: Tensor | None) -> Tensor:
        assert prepared is not None
        zero_shot = self.clip.logit_scale * F.normalize(features, dim=-1) @ prepared.T
        return zero_shot.lerp(super().logits(features, None), float(self.settings.ALPHA))
