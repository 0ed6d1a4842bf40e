"""CoOp (Zhou et al., 2022): learnt context vectors around the class name, in the input layer only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from clip_patch.backbone import Backbone
from m3pl.methods import Method, Recipe, Recipes, Role, prompts, register, setting
from m3pl.methods.base import LineageFormat
from m3pl.methods.recipes import Protocol, protocols
from m3pl.methods.wording import POSITIONS
from m3pl.support.logs import warn


def _published(protocol: Protocol, dataset: str, shots: int) -> Recipe:
    if protocol is not protocols.FEW_SHOT:
        return Recipe("vit_b16_ep50_ctxv1" if dataset == "imagenet" else "vit_b16_ctxv1")
    epochs = "_ep50" if dataset == "imagenet" or shots == 1 else "_ep100" if shots <= 4 else ""
    return Recipe(f"vit_b16{epochs}", variant="nctx16_cscFalse_ctpend")


def _lineage_settings(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    if "ctx" not in tensors or "meta_net.linear1.weight" in tensors:
        return None
    return {"N_CTX": tensors["ctx"].shape[-2], "CSC": tensors["ctx"].ndim == 3, "CTX_INIT": ""}


@register
class CoOp(Method):
    class Settings(Method.Settings):
        N_CTX: int = setting(16, least=1, role=Role.SIZE)
        CTX_INIT: str = ""
        CSC: bool = False
        CLASS_TOKEN_POSITION: str = setting("end", choices=POSITIONS)

    purpose = "the first prompt method; loses on new classes"
    replayable = True
    default_recipe = "vit_b16_ep50_ctxv1"
    recipes = Recipes(_published)
    lineage = LineageFormat(_lineage_settings, lambda method: {"ctx": method.context})

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        context, wording = prompts.whole_phrase_context(clip, settings.CTX_INIT, settings.N_CTX)
        per_class = bool(self.tied_to_classes(settings))
        if per_class:
            context = prompts.random_prompts(class_count, *context.shape)
        elif settings.CSC:
            warn("As in the authors' code, CSC is ignored while CTX_INIT is set.")
        self.context = nn.Parameter(context)  # (n, D), or (C, n, D)
        self.wording = replace(wording, position=settings.CLASS_TOKEN_POSITION, per_class=per_class)

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        return "with CSC, each class has its own context" if settings["CSC"] and not settings["CTX_INIT"] else ""

    def text_prompts(self) -> Tensor:
        return self.context.flatten(0, -2)[None, None]
