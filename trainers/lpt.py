"""Language-only prompting (Khattak et al., 2023): deep text prompts, with the vision tower left alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from clip_patch.backbone import Backbone
from m3pl.methods import Method, Role, prompts, register, setting
from m3pl.methods.base import LineageFormat


def independent_prompts(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """The settings of a lineage file with one set of deep prompts that no projection couples."""
    context = tensors.get(prompts.TEXT_KEYS[0])
    if context is None or context.ndim != 2 or "prompt_learner.proj.weight" in tensors:
        return None
    return prompts.lineage_shapes(tensors)


def _text_only(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    return None if prompts.VISION_KEYS[0] in tensors else independent_prompts(tensors)


@register
class LPT(Method):
    class Settings(Method.Settings):
        N_CTX_TEXT: int = setting(4, least=1, role=Role.SIZE)
        PROMPT_DEPTH_TEXT: int = setting(12, least=1, role=Role.TEXT_DEPTH)
        CTX_INIT: str = "a photo of a"

    purpose = "deep text prompts"
    folder = "VLPromptLearner"
    keeps_phrase = replayable = True
    default_recipe = "vit_b16_c2_ep5_batch4_4ctx_language_only"
    lineage = LineageFormat(_text_only, lambda method: prompts.lineage_layers(text=method.text))

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        text, self.wording = prompts.deep_text_prompts(
            clip, settings.CTX_INIT, settings.PROMPT_DEPTH_TEXT, settings.N_CTX_TEXT
        )
        self.text = nn.Parameter(text)  # (J, n, Dt)

    def text_prompts(self) -> Tensor:
        return self.text[None]
