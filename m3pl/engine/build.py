"""Build the backbone and the method that a config names, and refuse those that do not go together."""

from __future__ import annotations

from functools import lru_cache

import torch
from yacs.config import CfgNode

from clip_patch.spec import TowerSpec
from clip_patch.errors import InputError
from clip_patch.backbone import Backbone
from clip_patch.weights.sources import find_weights
from m3pl.config.checks import PRECISIONS, check_choice
from m3pl.config.defaults import flatten
from m3pl.console import warn
from m3pl.data.loaders import INITIALISATION, seeded
from m3pl.engine.device import choose_dtype
from m3pl.methods import Method
from m3pl.registry import METHODS


def method_settings(cfg: CfgNode) -> CfgNode:
    """The running method's keys by their last word. Of two alike, the later wins unless it is empty."""
    flat, settings = flatten(cfg), CfgNode()
    for key in METHODS.get(cfg.TRAINER.NAME).config_keys():
        name = key.rpartition(".")[2]
        if name not in settings or flat[key] != "":
            settings[name] = flat[key]
    return settings


def load_clip(backbone: str, precision: str, device: torch.device, compiled: bool = False) -> Backbone:
    check_choice("PREC", precision, PRECISIONS)
    weights = find_weights(backbone)
    clip = Backbone(weights, choose_dtype(precision, device, weights.spec)).to(device)
    if compiled:
        clip.compile_blocks()
    return clip


last_clip = lru_cache(maxsize=1)(load_clip)


def shared_clip(cfg: CfgNode, device: torch.device) -> Backbone:
    """The run's backbone. Runs that follow one another in one process load it once."""
    return last_clip(cfg.MODEL.BACKBONE.NAME, method_settings(cfg).PREC, device, cfg.TRAIN.COMPILE)


def build_method(cfg: CfgNode, clip: Backbone, class_count: int) -> Method:
    method, settings = METHODS.get(cfg.TRAINER.NAME), method_settings(cfg)
    _check_backbone(cfg, clip, method)
    with seeded(cfg.SEED, INITIALISATION):
        return method(clip, settings, class_count).to(clip.device)


def _check_backbone(cfg: CfgNode, clip: Backbone, method: type[Method]) -> None:
    name, shape, settings = cfg.MODEL.BACKBONE.NAME, clip.spec, method_settings(cfg)
    if method.prompts_vision(settings) and not isinstance(shape.vision, TowerSpec):
        working = [other for other, kind in METHODS.all().items() if not kind.prompts_vision(kind.defaults)]
        raise InputError(
            f"{cfg.TRAINER.NAME} needs vision prompts, and {name} is a ResNet, which takes none. "
            f"Use a ViT backbone, or one of {', '.join(working)}."
        )
    for key, layers in method.depth_limits(shape).items():
        if settings[key] > layers:
            raise InputError(f"TRAINER.{method.node()}.{key} is {settings[key]}, and {name} allows at most {layers}.")
    expected = shape.preprocessing
    if tuple(cfg.INPUT.SIZE) != (expected.size,) * 2:
        raise InputError(f"INPUT.SIZE is {cfg.INPUT.SIZE}, and {name} takes {(expected.size,) * 2}. Leave it unset.")
    given = torch.tensor([cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD], dtype=torch.float32)
    if "normalize" not in cfg.INPUT.TRANSFORMS:
        warn("INPUT.TRANSFORMS lacks 'normalize', so CLIP sees pixels unlike those it was trained on.")
    elif not given.allclose(torch.tensor([expected.mean, expected.std], dtype=torch.float32), atol=1e-3):
        warn(f"INPUT.PIXEL_MEAN and PIXEL_STD are not those of {name}: {expected.mean} and {expected.std}.")
