"""Load the backbone and build the method that a config names, and refuse those that do not go together."""

from __future__ import annotations

import torch
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from clip_patch.spec import ResNetSpec
from clip_patch.weights.sources import find_weights
from m3pl.config.defaults import flatten
from m3pl.methods.base import Method
from m3pl.methods.registry import METHODS
from m3pl.support.devices import choose_dtype
from m3pl.support.logs import warn


def load_backbone(name: str, precision: str, device: torch.device, compiled: bool = False) -> Backbone:
    weights = find_weights(name)
    clip = Backbone(weights, choose_dtype(precision, device, weights.spec)).to(device)
    if compiled:
        clip.compile_blocks()
    return clip.seal()


def build_method(cfg: CfgNode, clip: Backbone, class_count: int) -> Method:
    kind, flat, name = METHODS.get(cfg.TRAINER.NAME), flatten(cfg), cfg.MODEL.BACKBONE.NAME
    if kind.method.prompts_vision(kind.settings(flat)) and isinstance(clip.spec.vision, ResNetSpec):
        working = [
            other.name for other in METHODS.all().values() if not other.method.prompts_vision(other.method.defaults)
        ]
        raise InputError(
            f"{kind.name} needs vision prompts, and {name} is a ResNet, which takes none. "
            f"Use a ViT backbone, or one of {', '.join(working)}."
        )
    for key, layers in kind.depth_limits(clip.spec).items():
        if flat[key] > layers:
            raise InputError(f"{key} is {flat[key]}, and {name} allows at most {layers}.")
    expected = clip.spec.preprocessing
    if tuple(cfg.INPUT.SIZE) != (expected.size,) * 2:
        raise InputError(f"INPUT.SIZE is {cfg.INPUT.SIZE}, and {name} takes {(expected.size,) * 2}. Leave it unset.")
    given = torch.tensor([cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD], dtype=torch.float32)
    if "normalize" not in cfg.INPUT.TRANSFORMS:
        warn("INPUT.TRANSFORMS lacks 'normalize', so the backbone sees pixels unlike those it was trained on.")
    elif not given.allclose(torch.tensor([expected.mean, expected.std], dtype=torch.float32), atol=1e-3):
        warn(f"INPUT.PIXEL_MEAN and PIXEL_STD are not those of {name}: {expected.mean} and {expected.std}.")
    return kind.build(cfg, clip, class_count)
