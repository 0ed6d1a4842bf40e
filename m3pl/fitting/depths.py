"""What `fit(fast=True)` measures of each depth at which the tower could stop, besides its cross-validated score."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from clip_patch.backbone import Backbone
from m3pl.fitting import folds, scoring
from m3pl.fitting.choice import ScoreInterval
from m3pl.fitting.comparison import TrainingSet
from m3pl.fitting.learners import Learner

# These were chosen on validation images.
FEW_SHOTS = 2
MAX_FEW_SHOT_LOSS = 0.07
FEW_SHOT_DRAWS = 5


def weak_depths(shortcuts: Sequence[Learner], images: TrainingSet, generator: torch.Generator) -> set[int]:
    """Return the depths that are far behind the whole tower when both learn from only a few images a class.

    With more images such a depth can catch up in cross-validation by matching scenes, and then fail on new scenes.
    """
    few = FEW_SHOTS * len(images.strata.unique())
    if not shortcuts or len(images.labels) < 2 * few:  # otherwise the folds themselves train on few images
        return set()
    learners = [replace(shortcuts[0], stops_after=0), *shortcuts]
    scores = torch.empty(FEW_SHOT_DRAWS, len(learners))
    for draw in range(FEW_SHOT_DRAWS):
        train = images.take(folds.sample(images.strata, generator, few))
        is_held_out = ~torch.isin(images.groups, train.groups)
        for place, learner in enumerate(learners):
            logits = learner.fit(train.features, train.labels).logits(images.features)
            scorer = scoring.Scorer(logits[None], images.labels, refused=torch.zeros_like(is_held_out))
            scores[draw, place] = scorer(is_held_out.float())  # NaN if the training images' groups leave no others
    losses = (scores[:, :1] - scores[:, 1:]).nanmean(0)
    return {learner.depth for learner, loss in zip(shortcuts, losses, strict=True) if loss > MAX_FEW_SHOT_LOSS}


def depth_rows(
    clip: Backbone, scores: Mapping[int, ScoreInterval], chosen: int, earlier: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Return `Report.depths`. A depth of 0 is the whole tower. Times that ``earlier`` rows hold are kept."""
    if len(scores) < 2:
        return []
    layers = clip.vit.tower.layers
    depths = sorted(scores, key=lambda depth: depth or layers)
    milliseconds = {row["blocks"]: row["milliseconds"] for row in earlier}
    if not milliseconds.keys() >= {depth or layers for depth in depths}:
        milliseconds = _milliseconds_by_depth(clip)
    return [
        {"blocks": depth or layers, **scores[depth]._asdict()}
        | {"milliseconds": milliseconds[depth or layers], "chosen": depth == chosen}
        for depth in depths
    ]


@torch.no_grad()
def _milliseconds_by_depth(clip: Backbone) -> dict[int, float]:
    """Time one image on this machine. The blocks are all alike, so the quickest stands for each."""
    tower = clip.vit
    size = clip.spec.preprocessing.size
    hidden = tower.embed(torch.zeros(1, 3, size, size, device=clip.device))
    seconds = []
    for depth in range(1, tower.tower.layers + 1):
        started = time.perf_counter()
        hidden = tower.advance(hidden, {}, to=depth)
        hidden.states[0, 0, 0].item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    return {depth: 1000 * depth * min(seconds) for depth in range(1, tower.tower.layers + 1)}
