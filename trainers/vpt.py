"""Visual prompt tuning (Jia et al., 2022) on CLIP: deep vision prompts against fixed text features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from clip_patch.backbone import Backbone
from m3pl.methods import Classes, Method, Role, prompts, register, setting
from m3pl.methods.base import LineageFormat

TEMPLATE = "a photo of a {}."


def _lineage_settings(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    found = prompts.lineage_shapes(tensors)
    return found if found["PROMPT_DEPTH_VISION"] and not found["PROMPT_DEPTH_TEXT"] else None


@register
class VPT(Method):
    class Settings(Method.Settings):
        N_CTX_VISION: int = setting(2, least=1, role=Role.SIZE)
        PROMPT_DEPTH_VISION: int = setting(1, least=1, role=Role.VISION_DEPTH)
        CTX_INIT: str = "a photo of a"  # the authors' code defines it and never reads it
        N_PROMPTS_VISION: int = setting(1, choices=(1,))  # only so that files from M³PL's repository load

    purpose = "deep vision prompts"
    replayable = True
    default_recipe = "vit_b16_c2_ep5_batch4_4"
    lineage = LineageFormat(_lineage_settings, lambda method: prompts.lineage_layers(vision=method.vision))

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        shape = settings.PROMPT_DEPTH_VISION, settings.N_CTX_VISION, clip.vit.tower.width
        self.vision = nn.Parameter(prompts.random_prompts(*shape))

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        return True

    def text_features(self, classes: Classes) -> Tensor:
        return self.frozen_text_features(TEMPLATE, classes.names)[None]  # on every data set

    def vision_prompts(self) -> Tensor:
        return self.vision[None]
