"""CoOp (Zhou et al., 2022): learnt context vectors around the class name, in the input layer only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from m3pl.config.checks import check_choice
from m3pl.console import warn
from m3pl.methods import Method, Recipe, prompts, register
from m3pl.methods.wording import POSITIONS


@register
class CoOp(Method):
    defaults = {"N_CTX": 16, "CTX_INIT": "", "CSC": False, "CLASS_TOKEN_POSITION": "end"}
    replayable = True
    default_recipe = "vit_b16_ep50_ctxv1"

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.require(N_CTX=1)
        check_choice("TRAINER.COOP.CLASS_TOKEN_POSITION", settings.CLASS_TOKEN_POSITION, POSITIONS)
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

    @classmethod
    def recipe(cls, protocol: str, dataset: str, shots: int) -> Recipe:
        if protocol != "few_shot":
            return Recipe("vit_b16_ep50_ctxv1" if dataset == "imagenet" else "vit_b16_ctxv1")
        epochs = "_ep50" if dataset == "imagenet" or shots == 1 else "_ep100" if shots <= 4 else ""
        return Recipe(f"vit_b16{epochs}", variant="nctx16_cscFalse_ctpend")

    def text_prompts(self) -> Tensor:
        return self.context.flatten(0, -2)[None, None]

    @classmethod
    def lineage_settings(cls, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        if "ctx" not in tensors or "meta_net.linear1.weight" in tensors:
            return None
        return {"N_CTX": tensors["ctx"].shape[-2], "CSC": tensors["ctx"].ndim == 3, "CTX_INIT": ""}

    def lineage_tensors(self) -> dict[str, Tensor]:
        return {"ctx": self.context}
