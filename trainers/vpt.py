"""Visual prompt tuning (Jia et al., 2022) on CLIP: deep vision prompts against fixed text features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from m3pl.data.dataset import DEFAULT_TEMPLATE
from m3pl.methods import Classes, Method, prompts, register


@register
class VPT(Method):
    # The authors' code defines CTX_INIT and never reads it.
    defaults = {"N_CTX_VISION": 2, "PROMPT_DEPTH_VISION": 1, "CTX_INIT": "a photo of a", "N_PROMPTS_VISION": 1}
    replayable = True
    default_recipe = "vit_b16_c2_ep5_batch4_4"

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.require(N_CTX_VISION=1, PROMPT_DEPTH_VISION=1)
        prompts.refuse_several(settings, "N_PROMPTS_VISION")
        shape = settings.PROMPT_DEPTH_VISION, settings.N_CTX_VISION, clip.vit.tower.width
        self.vision = nn.Parameter(prompts.random_prompts(*shape))

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        return True

    def text_features(self, classes: Classes) -> Tensor:
        return self.frozen_text_features(DEFAULT_TEMPLATE, classes.names)[None]  # on every data set

    def vision_prompts(self) -> Tensor:
        return self.vision[None]

    @classmethod
    def lineage_settings(cls, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        found = prompts.lineage_shapes(tensors)
        return found if found["PROMPT_DEPTH_VISION"] and not found["PROMPT_DEPTH_TEXT"] else None

    def lineage_tensors(self) -> dict[str, Tensor]:
        return prompts.lineage_layers(vision=self.vision)
