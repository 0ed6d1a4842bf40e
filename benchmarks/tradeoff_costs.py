"""The model's own time in training and in testing, for `benchmarks.tradeoffs`. Loading images is not counted."""

from __future__ import annotations

import itertools
import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.bench import Bench
from benchmarks.measure import Work, seconds
from benchmarks.tradeoff_figures import EACH_PAIR, Variant
from benchmarks.tradeoff_report import EXACT
from clip_patch.edits import of_pairs
from m3pl.api.train import train
from m3pl.experiments.runs import Run
from m3pl.support.devices import choose_device
from m3pl.support.logs import at_level
from m3pl.training.trainer import Trainer

TIMED_BATCHES = 5


def costs(variants: Sequence[Variant], seed: int) -> list[tuple[float, float]]:
    """Over one seed's base-to-new runs, as shares of the exact method's. The variants take turns."""
    exact = [variant.name for variant in variants].index(EXACT)
    training, testing = torch.zeros(2, len(variants))
    for runs in zip(*(variant.base_and_new(seed) for variant in variants), strict=True):
        works = [_classifying(run, variant.rule == EACH_PAIR) for variant, run in zip(variants, runs, strict=True)]
        testing += torch.tensor(seconds(works, Bench(choose_device(None)), least_rounds=3))
        if runs[exact].model is None:
            own = _training_seconds(runs)
            for index, run in enumerate(runs):
                needs_exact = run.model is not None or "DISTILL.TEACHER" in run.asked.overrides
                training[index] += own.get(run.folder, 0) + own[runs[exact].folder] * needs_exact
    shares = (training / training[exact]).where(training > 0, math.nan), testing / testing[exact]
    return list(zip(*(share.tolist() for share in shares), strict=True))


def _trainer(run: Run) -> Trainer:
    """Built, and for an evaluation also run, in a scratch folder."""
    with tempfile.TemporaryDirectory() as scratch, at_level(logging.ERROR):
        trainer = train(replace(replace(run, output=Path(scratch)).request(), no_train=True)).trainer
    assert trainer is not None
    return trainer


def _training_seconds(runs: Sequence[Run]) -> dict[Path, float]:
    """One step's time, times the run's steps."""
    built = {run.folder: _trainer(run) for run in runs if run.model is None}
    trainers = {folder: trainer for folder, trainer in built.items() if trainer.stepper is not None}

    def stepping(trainer: Trainer) -> Work:
        stepper = trainer.stepper
        assert stepper is not None
        batch = next(trainer.loader.epoch(0, last=1))
        images = trainer.evaluator.normalise(batch["img"])
        trainer.loader.close()
        return lambda: stepper.step(images, batch["label"], 0, 1, images if trainer.data.unlabelled else None)

    times = seconds(list(map(stepping, trainers.values())), Bench(choose_device(None)), least_rounds=3)
    steps = (trainer.epochs * len(trainer.loader) for trainer in trainers.values())
    return {folder: each * count for folder, each, count in zip(trainers, times, steps, strict=True)}


@torch.no_grad()
def _classifying(run: Run, one_pair: bool) -> Work:
    """The first test batches, already on the device, after any calibration."""
    trainer = _trainer(replace(run, model=run.model or run.folder))
    method, evaluator = trainer.method, trainer.evaluator
    loader = evaluator.loader(trainer.data.test, trainer.processes)
    batches = [evaluator.normalise(batch["img"]) for batch in itertools.islice(loader, TIMED_BATCHES)]
    predictor = evaluator.predictor(method)

    def first_pair(images: Tensor) -> object:
        features = method.clip.vit.encode_pairs(images, of_pairs(method.vision_edits(), slice(1)))
        return F.normalize(features[:, 0], dim=-1) @ predictor.prepared[0].T

    classify = first_pair if one_pair else evaluator.combined(predictor, "test")
    return torch.no_grad()(lambda: list(map(classify, batches)))
