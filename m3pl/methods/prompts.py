"""Starting values for prompts, and their names in the lineage's checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods.wording import Wording, readable
from m3pl.support.logs import warn

INIT_STD = 0.02
LONGEST_WORDED_CONTEXT = 4
TEXT_KEYS = ("prompt_learner.ctx", "text_encoder.transformer.resblocks.{}.VPT_shallow")
VISION_KEYS = ("image_encoder.VPT", "image_encoder.transformer.resblocks.{}.VPT_shallow")


def random_prompts(*shape: int, std: float = INIT_STD) -> Tensor:
    return torch.randn(shape) * std


def embed_phrase(clip: Backbone, phrase: str, length: int) -> tuple[Tensor, Wording]:
    """Start ``length`` vectors from a phrase's first tokens. The rest of the phrase stays as fixed words."""
    tokens = clip.tokenizer.encode(readable(phrase))
    if len(tokens) < length:
        raise InputError(
            f"CTX_INIT '{phrase}' has {len(tokens)} tokens, too few for {length} context vectors. "
            "Lengthen it, or set it to ''."
        )
    return clip.text.table[tokens[:length]], Wording(length, tuple(tokens[length:]))


def whole_phrase_context(clip: Backbone, phrase: str, length: int) -> tuple[Tensor, Wording]:
    """CoOp's rule, (n, D): a phrase gives one vector a word, and overrides ``length``."""
    if phrase.strip():
        return embed_phrase(clip, phrase, len(readable(phrase).split()))
    return random_prompts(length, clip.text.tower.width), Wording(length)


def deep_text_prompts(clip: Backbone, phrase: str, depth: int, length: int) -> tuple[Tensor, Wording]:
    """MaPLe's rule, (J, n, D): a phrase starts the first layer, if n is at most 4."""
    prompts, wording = random_prompts(depth, length, clip.text.tower.width).to(clip.device), Wording(length)
    if phrase.strip() and length <= LONGEST_WORDED_CONTEXT:
        prompts[0], wording = embed_phrase(clip, phrase, length)
    elif phrase.strip():
        warn(f"As in the authors' code, CTX_INIT is ignored for more than {LONGEST_WORDED_CONTEXT} vectors.")
    return prompts, wording


def lineage_layers(text: Tensor | None = None, vision: Tensor | None = None) -> dict[str, Tensor]:
    """Views of (..., J, n, D) prompts, a layer each, under the lineage's keys."""
    return {
        deep.format(layer) if layer else first: prompts.select(-3, layer)
        for (first, deep), prompts in ((TEXT_KEYS, text), (VISION_KEYS, vision))
        if prompts is not None
        for layer in range(prompts.shape[-3])
    }


def lineage_shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The lengths and depths that saved tensors imply."""
    found = {}
    for side, (first, deep) in (("TEXT", TEXT_KEYS), ("VISION", VISION_KEYS)):
        found[f"PROMPT_DEPTH_{side}"] = 0
        if first in tensors:
            found[f"N_CTX_{side}"] = tensors[first].shape[-2]
            found[f"PROMPT_DEPTH_{side}"] = next(i for i in itertools.count(1) if deep.format(i) not in tensors)
    return found
