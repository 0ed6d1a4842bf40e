"""PromptSRC (Khattak et al., 2023): IVLP held close to the unprompted CLIP, and averaged over epochs."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from m3pl.methods import Classes, Objective, Recipe, Recipes, Role, Step, register, setting
from m3pl.methods.base import Terms
from m3pl.methods.recipes import Protocol, protocols
from m3pl.methods.step import Part

from .ivlp import IVLP

TEACHER_TEMPLATES = 60  # the first of OpenAI's 80
FINE_GRAINED = ("stanford_cars", "oxford_flowers", "fgvc_aircraft", "dtd", "eurosat")


class Constraints(Objective):
    """Three terms that hold each pair's text features, image features and logits near the frozen model's."""

    class Settings(Objective.Settings):
        TEXT_LOSS_WEIGHT: float = setting(25, least=0)
        IMAGE_LOSS_WEIGHT: float = setting(10, least=0)

    replayable = True
    image_passes = 1

    def teacher_text(self, classes: Classes) -> Tensor:
        """(C, E): the mean of the unnormalised features over the templates. Computed once."""
        from open_clip import OPENAI_IMAGENET_TEMPLATES

        cache = self.method.text_cache

        def average() -> Tensor:
            templates = [fill("{}") for fill in OPENAI_IMAGENET_TEMPLATES[:TEACHER_TEMPLATES]]
            return torch.stack([cache.encode_template(template, classes.names) for template in templates]).mean(0)

        return cache.remember(("teacher", classes), average)

    def terms(self, step: Step, text: Tensor) -> Terms:
        scale, teacher_text = self.method.clip.logit_scale, F.normalize(self.teacher_text(step.classes), dim=-1)
        teacher_images = {
            part.rows.start: F.normalize(self.method.clip.vision(part.images), dim=-1) for part in step.parts()
        }

        def of_part(part: Part, features: Tensor, pair: int) -> dict[str, Tensor]:
            teacher = teacher_images[part.rows.start]
            student_log = (scale * features @ text[pair].T).log_softmax(1)
            teacher_log = (scale * teacher @ teacher_text.T).log_softmax(1)
            return {
                "text_l1": self.settings.TEXT_LOSS_WEIGHT * F.l1_loss(text[pair], teacher_text),
                "image_l1": self.settings.IMAGE_LOSS_WEIGHT * F.l1_loss(features, teacher),
                # The mean is over B·C, as the authors have it.
                "kl": F.kl_div(student_log, teacher_log, reduction="none", log_target=True).mean(),
            }

        return of_part


def _published(protocol: Protocol, dataset: str, shots: int) -> Recipe | None:
    if protocol is protocols.FEW_SHOT:
        later = {"TRAINER.PROMPTSRC.GPA_MEAN": 45, "TRAINER.PROMPTSRC.GPA_STD": 5}
        return Recipe("vit_b16_c2_ep50_batch4_4+4ctx_few_shot", later if dataset in FINE_GRAINED else {})
    return Recipe(f"{PromptSRC.default_recipe}_cross_datasets") if protocol.transfers else None


@register
class PromptSRC(IVLP):
    class Settings(IVLP.Settings):
        N_CTX_TEXT: int = setting(4, least=1, role=Role.SIZE)
        N_CTX_VISION: int = setting(4, least=0, role=Role.SIZE)
        GPA_MEAN: int = setting(15, role=Role.EPOCHS)

    purpose = "IVLP that keeps more of zero-shot"
    objective_types = (Constraints,)
    replayable = True
    default_recipe = "vit_b16_c2_ep20_batch4_4+4ctx"
    recipes = Recipes(_published)
