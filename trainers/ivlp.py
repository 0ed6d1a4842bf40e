"""Independent vision-language prompting (Khattak et al., 2023): unrelated deep prompts in each tower."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from m3pl.methods import prompts, register
from m3pl.methods.aggregation import Aggregating


@register
class IVLP(Aggregating):
    defaults: ClassVar[dict[str, Any]] = {
        "N_CTX_TEXT": 2,
        "N_CTX_VISION": 2,
        "PROMPT_DEPTH_TEXT": 9,
        "PROMPT_DEPTH_VISION": 9,
        "CTX_INIT": "a photo of a",
        "N_PROMPTS": 1,  # only so that files from M³PL's repository load
        "GPA_MEAN": 0,  # PromptSRC's aggregation, for the M³PL paper's Table 9
        "GPA_STD": 1,
    }
    folder = "VLPromptLearner"
    keeps_phrase = True
    replayable = True
    default_recipe = "vit_b16_c2_ep5_batch4_2+2ctx"

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.require(N_CTX_TEXT=1, PROMPT_DEPTH_TEXT=1)
        prompts.refuse_several(settings, "N_PROMPTS")
        text, self.wording = prompts.deep_text_prompts(
            clip, settings.CTX_INIT, settings.PROMPT_DEPTH_TEXT, settings.N_CTX_TEXT
        )
        self.text = nn.Parameter(text)  # (J, n, Dt)
        self.vision = None  # (J, n, Dv)
        if self.prompts_vision(settings):
            self.require(N_CTX_VISION=1, PROMPT_DEPTH_VISION=0)
            shape = settings.PROMPT_DEPTH_VISION, settings.N_CTX_VISION, clip.vit.tower.width
            self.vision = nn.Parameter(prompts.random_prompts(*shape))
        self.start_aggregating()

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        return bool(settings.get("PROMPT_DEPTH_VISION"))

    def text_prompts(self) -> Tensor:
        return self.text[None]

    def vision_prompts(self) -> Tensor | None:
        return None if self.vision is None else self.vision[None]

    @classmethod
    def lineage_settings(cls, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        context = tensors.get(prompts.TEXT_KEYS[0])
        if context is None or context.ndim != 2 or "prompt_learner.proj.weight" in tensors:
            return None
        found = prompts.lineage_shapes(tensors)
        return found if set(found) <= set(cls.defaults) or not found["PROMPT_DEPTH_VISION"] else None

    def lineage_tensors(self) -> dict[str, Tensor]:
        return prompts.lineage_layers(text=self.text, vision=self.vision)
