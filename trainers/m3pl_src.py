"""M³PL with PromptSRC's constraints on each pair. As in PromptSRC, the text starts from a phrase."""

from __future__ import annotations

import torch

from clip_patch.backbone import Backbone
from m3pl.methods import prompts, register, setting

from .m3pl import M3PL
from .promptsrc import Constraints


class PairConstraints(Constraints):
    class Settings(Constraints.Settings):
        IMAGE_LOSS_WEIGHT: float = setting(100, least=0)

    node = "M3PLSRC"
    replayable = True


@register
class M3PLSRC(M3PL):
    purpose = "M3PL under PromptSRC's constraints"
    node = "M3PL"
    objective_types = (PairConstraints,)
    keeps_phrase = replayable = True
    recipes = M3PL.recipes._replace(folder="M3PL")
    lineage = None  # the authors' M³PL has no words after its prompts, so neither side could read the other's files
    ignored_keys = tuple(key for key in M3PL.ignored_keys if not key.endswith("CTX_INIT"))

    def __init__(self, clip: Backbone, settings: M3PL.Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.to(clip.device)  # where the phrase's embeddings are
        for pair in range(len(self.text)) if settings.CTX_INIT.strip() else ():
            first_layer, self.wording = prompts.deep_text_prompts(clip, settings.CTX_INIT, 1, settings.N_CTX_TEXT)
            with torch.no_grad():
                self.text[pair, :1] = first_layer
