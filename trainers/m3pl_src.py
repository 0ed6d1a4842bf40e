"""M³PL with PromptSRC's constraints on each pair. As in PromptSRC, the text starts from a phrase."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from m3pl.methods import Method, prompts, register

from .m3pl import M3PL
from .promptsrc import Constraints

WEIGHTS = {"TEXT_LOSS_WEIGHT": 25, "IMAGE_LOSS_WEIGHT": 100}


@register
class M3PLSRC(Constraints, M3PL):
    keeps_phrase = True
    ignored_keys = tuple(key for key in M3PL.ignored_keys if not key.endswith("CTX_INIT"))

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.to(clip.device)  # where the phrase's embeddings are
        for pair in range(len(self.text)) if settings.CTX_INIT.strip() else ():
            first_layer, self.wording = prompts.deep_text_prompts(clip, settings.CTX_INIT, 1, settings.N_CTX_TEXT)
            with torch.no_grad():
                self.text[pair, :1] = first_layer

    @classmethod
    def node(cls) -> str:
        return M3PL.node()

    @classmethod
    def config_keys(cls) -> dict[str, Any]:
        return M3PL.config_keys() | {f"TRAINER.M3PLSRC.{key}": value for key, value in WEIGHTS.items()}

    @classmethod
    def recipe_file(cls, name: str) -> str:
        return M3PL.recipe_file(name)

    # The authors' M³PL has no words after its prompts, so neither side could read the other's files.

    @classmethod
    def lineage_settings(cls, tensors: Mapping[str, Tensor]) -> None:
        return None

    def lineage_tensors(self) -> dict[str, Tensor]:
        return Method.lineage_tensors(self)
