"""MaPLe (Khattak et al., 2023): deep text prompts, each projected to give its layer's vision prompt."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from clip_patch.backbone import Backbone
from m3pl.methods import Method, Recipe, Recipes, Role, prompts, register, setting
from m3pl.methods.base import LineageFormat
from m3pl.methods.recipes import Protocol

DEEP_TEXT_KEY = "prompt_learner.compound_prompts_text.{}"


def _published(protocol: Protocol, dataset: str, shots: int) -> Recipe | None:
    return Recipe(f"{MaPLe.default_recipe}_cross_datasets") if protocol.transfers else None


def _lineage_settings(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    if not {"prompt_learner.ctx", "prompt_learner.proj.weight"} <= set(tensors):
        return None
    deep = next(index for index in itertools.count() if DEEP_TEXT_KEY.format(index) not in tensors)
    return {"N_CTX": len(tensors["prompt_learner.ctx"]), "PROMPT_DEPTH": 1 + deep}


def _lineage_views(method: MaPLe) -> dict[str, Tensor]:
    named = {}
    for layer, (text, weight, bias) in enumerate(zip(method.text, method.weight, method.bias, strict=True)):
        projection = f"prompt_learner.compound_prompt_projections.{layer - 1}" if layer else "prompt_learner.proj"
        named[DEEP_TEXT_KEY.format(layer - 1) if layer else "prompt_learner.ctx"] = text
        named |= {f"{projection}.weight": weight, f"{projection}.bias": bias}
    return named


@register
class MaPLe(Method):
    class Settings(Method.Settings):
        N_CTX: int = setting(2, least=1, role=Role.SIZE)
        PROMPT_DEPTH: int = setting(9, least=1, role=Role.DEPTH)
        CTX_INIT: str = "a photo of a"

    purpose = "deep prompts, coupled between the towers"
    folder = "MultiModalPromptLearner"
    keeps_phrase = True
    replayable = True
    default_recipe = "vit_b16_c2_ep5_batch4_2ctx"
    recipes = Recipes(_published)
    lineage = LineageFormat(_lineage_settings, _lineage_views)

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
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

    def text_prompts(self) -> Tensor:
        return self.text[None]

    def vision_prompts(self) -> Tensor:
        return ((self.weight @ self.text.mT).mT + self.bias[:, None])[None]
