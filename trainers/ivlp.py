"""Independent vision-language prompting (Khattak et al., 2023): unrelated deep prompts in each tower."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods import Role, prompts, register, setting
from m3pl.methods.base import LineageFormat

from .lpt import LPT, independent_prompts


def gaussian_weights(epochs: int, mean: float, std: float) -> Tensor:
    """The weight of the prompts after each epoch 1..T. A softmax, so that a distant mean cannot give 0/0."""
    return (-((torch.arange(1, epochs + 1, dtype=torch.float64) - mean) ** 2) / (2 * std**2)).softmax(0)


@register
class IVLP(LPT):
    class Settings(LPT.Settings):
        N_CTX_TEXT: int = setting(2, least=1, role=Role.SIZE)
        N_CTX_VISION: int = setting(2, least=0, role=Role.SIZE)
        PROMPT_DEPTH_TEXT: int = setting(9, least=1, role=Role.TEXT_DEPTH)
        PROMPT_DEPTH_VISION: int = setting(9, least=0, role=Role.VISION_DEPTH)
        N_PROMPTS: int = setting(1, choices=(1,))  # only so that files from M³PL's repository load
        # PromptSRC's aggregation: the final prompts are a Gaussian mean of every epoch's. A mean of 0 turns it off.
        GPA_MEAN: int = setting(0, role=Role.EPOCHS)
        GPA_STD: int = setting(1, role=Role.EPOCHS)

    purpose = "deep prompts in both towers"
    replayable = True
    default_recipe = "vit_b16_c2_ep5_batch4_2+2ctx"
    lineage = LineageFormat(independent_prompts, lambda method: prompts.lineage_layers(method.text, method.vision))

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.vision = None  # (J, n, Dv)
        if self.prompts_vision(settings):
            if not settings.N_CTX_VISION:
                raise InputError("N_CTX_VISION must be at least 1, unless PROMPT_DEPTH_VISION is 0.")
            shape = settings.PROMPT_DEPTH_VISION, settings.N_CTX_VISION, clip.vit.tower.width
            self.vision = nn.Parameter(prompts.random_prompts(*shape))
        if settings.GPA_MEAN and settings.GPA_STD < 1:
            raise InputError("GPA_STD must be at least 1, unless GPA_MEAN is 0.")
        for name, parameter in self.named_parameters() if settings.GPA_MEAN else ():
            self.register_buffer(f"{name}_aggregate", torch.zeros_like(parameter), persistent=False)

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        return bool(settings["PROMPT_DEPTH_VISION"])

    def vision_prompts(self) -> Tensor | None:
        return None if self.vision is None else self.vision[None]

    @torch.no_grad()
    def end_epoch(self, done: int, epochs: int) -> None:
        if not self.settings.GPA_MEAN:
            return
        weight = float(gaussian_weights(epochs, self.settings.GPA_MEAN, self.settings.GPA_STD)[done - 1])
        for name, parameter in self.named_parameters():
            aggregate = self.get_buffer(f"{name}_aggregate").add_(parameter, alpha=weight)
            if done == epochs:
                parameter.copy_(aggregate)
