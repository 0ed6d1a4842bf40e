"""CoCoOp (Zhou et al., 2022): CoOp's context, shifted for each image by a small network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods import Classes, Method, Role, Step, prompts, register, setting
from m3pl.methods.base import LineageFormat, Passes


def _lineage_settings(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    if "ctx" not in tensors or "meta_net.linear1.weight" not in tensors or "bias_vectors" in tensors:
        return None
    return {"N_CTX": len(tensors["ctx"]), "CTX_INIT": ""}


def _lineage_views(method: CoCoOp) -> dict[str, Tensor]:
    layers = {"meta_net.linear1": method.hidden, "meta_net.linear2": method.shift}
    named = {f"{name}.{key}": value for name, layer in layers.items() for key, value in layer.named_parameters()}
    return {"ctx": method.context, **named}


@register
class CoCoOp(Method):
    class Settings(Method.Settings):
        N_CTX: int = setting(16, least=1, role=Role.SIZE)
        CTX_INIT: str = ""

    purpose = "CoOp with a prompt for each image"
    replayable = True
    default_recipe = "vit_b16_c4_ep10_batch1_ctxv1"
    lineage = LineageFormat(_lineage_settings, _lineage_views)

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        context, self.wording = prompts.whole_phrase_context(clip, settings.CTX_INIT, settings.N_CTX)
        self.context = nn.Parameter(context)  # (n, D)
        self.hidden = nn.Linear(clip.embed_size, clip.embed_size // 16)
        self.shift = nn.Linear(clip.embed_size // 16, clip.text.tower.width)

    @classmethod
    def cost(cls) -> str:
        return "steps through the text tower, once for each image"

    def passes(self, batch: int, *, training: bool) -> Passes:
        return Passes(1, 2 * batch if training else batch)

    def text_prompts(self) -> Tensor:
        return self.context[None, None]

    def text_features(self, classes: Classes) -> Tensor:
        raise InputError("CoCoOp's text features depend on the image, so there are none of a class alone.")

    def prepare(self, classes: Classes) -> Classes:
        return classes

    def logits(self, features: Tensor, prepared: Classes) -> Tensor:
        def score(images: Tensor) -> Tensor:  # (b, 1, E) -> (b, 1, C)
            contexts = self.context + self.shift(F.relu(self.hidden(images)))
            return images @ self.encode_classes(prepared, contexts[:, None]).mT

        parts = features.split(self._images_at_once(prepared))
        return self.clip.logit_scale * torch.cat([score(images) for images in parts])

    def train_step(self, step: Step) -> None:
        for part in step.parts(most=self._images_at_once(step.classes)):
            logits = self.logits(self.image_features(part.images), step.classes)
            part.backward(ce=F.cross_entropy(logits[:, 0], part.labels))

    def _images_at_once(self, classes: Classes) -> int:
        """Each image has its own C sentences, so it is the text tower that limits the batch."""
        return max(1, self.text_cache.chunk_tokens // self.text_cache.sentences(classes, self.wording).token_count)
