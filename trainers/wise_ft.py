"""WiSE-FT (Wortsman et al., 2022) on frozen features: a linear probe, mixed with the zero-shot classifier."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F
from yacs.config import CfgNode

from clip_patch.errors import InputError
from clip_patch.backbone import Backbone
from m3pl.methods import Classes, register

from .linear_probe import LinearProbe


@register
class WiSEFT(LinearProbe):
    defaults = LinearProbe.defaults | {"ALPHA": 0.5}  # the probe's share

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        if not 0 <= settings.ALPHA <= 1:
            raise InputError(f"TRAINER.WISEFT.ALPHA must be from 0 to 1, but is {settings.ALPHA}.")

    def prepare(self, classes: Classes) -> Tensor:
        return self.frozen_text_features(classes.template, classes.names)

    def logits(self, features: Tensor, prepared: Tensor | None) -> Tensor:
        assert prepared is not None
        zero_shot = self.clip.logit_scale * F.normalize(features, dim=-1) @ prepared.T
        return zero_shot.lerp(super().logits(features, None), float(self.settings.ALPHA))
