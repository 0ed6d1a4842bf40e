"""The model's own time in training and in testing, for `benchmarks.tradeoffs`. Loading images is not counted."""

from __future__ import annotations

import io
import itertools
import math
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.measure import Work, seconds
from benchmarks.tradeoff_report import EACH_PAIR, EXACT, Variant
from clip_patch.edits import of_pairs
from m3pl.cli import train
from m3pl.engine.device import choose_device
from m3pl.engine.launch import launch
from m3pl.experiments.runs import Run

TIMED_BATCHES = 5


def costs(variants: Sequence[Variant], seed: int) -> list[tuple[float, float]]:
    """Over one seed's base-to-new runs, as shares of the exact method's. The variants take turns."""
    exact = [variant.name for variant in variants].index(EXACT)
    training, testing = torch.zeros(2, len(variants))
    for runs in zip(*(variant.base_and_new(seed) for variant in variants), strict=True):
        works = [_classifying(run, variant.rule == EACH_PAIR) for variant, run in zip(variants, runs, strict=True)]
        testing += torch.tensor(seconds(works, choose_device(None), least_rounds=3))
        if runs[exact].model is None:
            own = _training_seconds(runs)
            for index, run in enumerate(runs):
                needs_exact = run.model is not None or "DISTILL.TEACHER" in run.options
                training[index] += own.get(run, 0) + own[runs[exact]] * needs_exact
    shares = (training / training[exact]).where(training > 0, math.nan), testing / testing[exact]
    return list(zip(*(share.tolist() for share in shares), strict=True))


def _trainer(run: Run, *flags: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        return launch(train.parse([*flags, *replace(run, output=Path(scratch)).arguments()]))


def _training_seconds(runs: Sequence[Run]) -> dict[Run, float]:
    """One step's time, times the run's steps."""
    built = {run: _trainer(run, "--no-train") for run in dict.fromkeys(runs) if run.model is None}
    trainers = {run: trainer for run, trainer in built.items() if trainer.stepper is not None}

    def stepping(trainer: Any) -> Work:
        images, labels = trainer.parse_batch_train(next(trainer.train_loader_x.epoch(0)))
        trainer.train_loader_x.close()
        return lambda: trainer.stepper.step(images, labels, 0, 1, images if trainer.data.unlabelled else None)

    times = seconds(list(map(stepping, trainers.values())), choose_device(None), least_rounds=3)
    steps = (trainer.max_epoch * trainer.num_batches for trainer in trainers.values())
    return {run: each * count for run, each, count in zip(trainers, times, steps, strict=True)}


@torch.no_grad()
def _classifying(run: Run, one_pair: bool) -> Work:
    """The first test batches, already on the device, after any calibration."""
    trainer = _trainer(replace(run, model=run.model or run.folder))
    method, inference = trainer.model, trainer.inference
    loader = inference.loader(trainer.data.test, trainer.world)
    batches = [inference.normalise(batch["img"]) for batch in itertools.islice(loader, TIMED_BATCHES)]
    text, ensemble = method.prepare(trainer.classes), inference.ensemble("test", trainer.classes)

    def plain(images: Tensor) -> object:
        if not one_pair:
            return method.logits(method.image_features(images), text)
        tower = method.clip.vit
        return F.normalize(tower.encode_pairs(images, of_pairs(method.vision_edits(), slice(1)))[:, 0], dim=-1) @ text[0].T

    return torch.no_grad()(lambda: list(map(ensemble or plain, batches)))
