"""MaPLe (Khattak et al., 2023): deep text prompts, each projected to give its layer's vision prompt."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from m3pl.methods import Method, Recipe, prompts, register

DEEP_TEXT_KEY = "prompt_learner.compound_prompts_text.{}"


@register
class MaPLe(Method):
    defaults = {"N_CTX": 2, "PROMPT_DEPTH": 9, "CTX_INIT": "a photo of a"}
    folder = "MultiModalPromptLearner"
    keeps_phrase = True
    replayable = True
    default_recipe = "vit_b16_c2_ep5_batch4_2ctx"

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.require(N_CTX=1, PROMPT_DEPTH=1)
        text, self.wording = prompts.deep_text_prompts(clip, settings.CTX_INIT, settings.PROMPT_DEPTH, settings.N_CTX)
        self.text = nn.Parameter(text)  # (J, n, Dt)
        # The deep layers all start from one draw, and then train separately.
        first, deep = (nn.Linear(clip.text.tower.width, clip.vit.tower.width) for _ in range(2))
        layers = [first] + [deep] * (settings.PROMPT_DEPTH - 1)
        self.weight = nn.Parameter(torch.stack([layer.weight.detach() for layer in layers]))  # (J, Dv, Dt)
        self.bias = nn.Parameter(torch.stack([layer.bias.detach() for layer in layers]))  # (J, Dv)

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        return True

    @classmethod
    def recipe(cls, protocol: str, dataset: str, shots: int) -> Recipe:
        transfers = protocol in ("cross_dataset", "domain_generalization")
        return Recipe(cls.default_recipe + "_cross_datasets" * transfers)

    def text_prompts(self) -> Tensor:
        return self.text[None]

    def vision_prompts(self) -> Tensor:
        return ((self.weight @ self.text.mT).mT + self.bias[:, None])[None]

    @classmethod
    def lineage_settings(cls, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        if not {"prompt_learner.ctx", "prompt_learner.proj.weight"} <= set(tensors):
            return None
        deep = next(index for index in itertools.count() if DEEP_TEXT_KEY.format(index) not in tensors)
        return {"N_CTX": len(tensors["prompt_learner.ctx"]), "PROMPT_DEPTH": 1 + deep}

    def lineage_tensors(self) -> dict[str, Tensor]:
        named = {}
        for layer, (text, weight, bias) in enumerate(zip(self.text, self.weight, self.bias, strict=True)):
            projection = f"prompt_learner.compound_prompt_projections.{layer - 1}" if layer else "prompt_learner.proj"
            named[DEEP_TEXT_KEY.format(layer - 1) if layer else "prompt_learner.ctx"] = text
            named |= {f"{projection}.weight": weight, f"{projection}.bias": bias}
        return named
