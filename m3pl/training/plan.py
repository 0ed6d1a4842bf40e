"""A run with nothing left to decide, and what runs that follow one another can share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from m3pl.config.defaults import flatten
from m3pl.data.dataset import Splits
from m3pl.evaluation.feature_cache import FeatureCache
from m3pl.evaluation.predictor import Predictor
from m3pl.methods.building import load_backbone
from m3pl.methods.registry import METHODS
from m3pl.runs.checkpoint import Checkpoint
from m3pl.support.processes import Processes


class Resources:
    """The last backbone, and frozen image features. A sweep passes one along."""

    def __init__(self) -> None:
        self.features = FeatureCache()
        self._loaded: dict[object, Backbone] = {}

    def backbone(self, cfg: CfgNode, device: torch.device) -> Backbone:
        kind, flat = METHODS.get(cfg.TRAINER.NAME), flatten(cfg)
        kind.check(flat)
        key = cfg.MODEL.BACKBONE.NAME, kind.precision(flat), device, cfg.TRAIN.COMPILE
        if key not in self._loaded or not self._loaded[key].is_as_loaded:
            self._loaded.clear()  # first, so that two never fill the memory together
            self._loaded[key] = load_backbone(*key)
        return self._loaded[key]


@dataclass(frozen=True)
class RunPlan:
    cfg: CfgNode
    data: Splits
    backbone: Backbone | None  # None for a third party's Dassl trainer, which loads its own
    features: FeatureCache
    processes: Processes
    eval_only: bool = False
    checkpoint: Checkpoint | None = None  # to evaluate, or to start from
    teacher: Callable[[Sequence[str]], Predictor] | None = None  # to distil, for these class names

    @property
    def trains(self) -> bool:
        """Whether it learns from the training images."""
        return not self.eval_only and (self.backbone is None or METHODS.get(self.cfg.TRAINER.NAME).method.learns)
