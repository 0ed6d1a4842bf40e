"""Repeated stratified cross-validation of several methods, the cheapest first, within a time."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from m3pl.api.fitting import folds, scoring
from m3pl.api.fitting.photos import Encoded
from m3pl.api.fitting.workshop import OutOfTime, Workshop
from m3pl.evaluation.adaptation import transclip
from m3pl.methods import Method
from m3pl.methods.registry import MethodKind
from m3pl.support.logs import progress

REPEATS, MOST_HELD_OUT_ANSWERS = 3, 1500  # more images need fewer repeats
GUESSED_SHARE = 0.5  # of each class's unlabelled images, the surest
GUESSING_SPREAD = 3.0  # of the logits that they are guessed from


class Contender(NamedTuple):
    kind: MethodKind
    unlabelled: Tensor | None = None  # features (U, E) whose labels it guesses, and then learns from

    @property
    def name(self) -> str:
        return self.kind.name + (" with the unlabelled" if self.unlabelled is not None else "")

    def fit(self, workshop: Workshop, images: Encoded, labels: Tensor, seconds: float = math.inf) -> Method:
        method = workshop.fit(self.kind, images, labels, seconds)
        if self.unlabelled is None:
            return method
        logits = workshop.logits(method, Encoded(self.unlabelled))
        logits = logits * GUESSING_SPREAD / scoring.spread(logits, several=False)
        shares = transclip.assignments(F.normalize(self.unlabelled, dim=-1), logits)
        guesses = shares.argmax(1)
        order = logits.log_softmax(1).take_along_dim(guesses[:, None], dim=1)[:, 0].argsort(descending=True)
        by_class = (order[guesses[order] == label] for label in guesses.unique())
        sure = torch.cat([rows[: math.ceil(GUESSED_SHARE * len(rows))] for rows in by_class])
        both = Encoded(torch.cat([images.features, self.unlabelled[sure]]))
        return workshop.fit(self.kind, both, torch.cat([labels, guesses[sure]]))


@dataclass
class Entry:
    contender: Contender
    repeats: list[Tensor] = field(default_factory=list)  # held-out logits (N, C), each fold's divided by its spread
    seconds: float = 0


class Comparison:
    def __init__(self, workshop: Workshop, images: Encoded, labels: Tensor, generator: torch.Generator) -> None:
        self._workshop, self._images, self._labels = workshop, images, labels
        self.groups = folds.near_duplicates(images.features, labels)
        count = min(REPEATS, max(1, MOST_HELD_OUT_ANSWERS // len(images)))
        self._deals = [folds.deal(labels, self.groups, generator) for _ in range(count)]
        self.is_scored = torch.stack(self._deals).ne(folds.ALWAYS_TRAINED).all(0)  # (N,)
        self.entries: list[Entry] = []  # of those that finished at least one repeat
        self.was_interrupted = False

    @property
    def trained_share(self) -> float:
        """How much of a held-out image's class its fold's model was trained on."""
        classes, first = folds.strata(self._labels), self._deals[0]
        cells = classes * (folds.FOLDS + 1) + first + 1
        return 1 - float((cells.bincount()[cells] / classes.bincount()[classes])[self.is_scored].mean())

    def run(self, contenders: Sequence[Contender], seconds: float, *, certain: int) -> None:
        """The first ``certain`` have one repeat whatever the time. Ctrl-C ends it with those that have finished."""
        deadline = time.monotonic() + seconds
        entries = [Entry(contender) for contender in contenders] if self.is_scored.any() else []
        # Every cheap method has all its repeats before a method with steps has its first.
        turns = [(repeat, entry) for repeat in range(len(self._deals)) for entry in entries]
        turns.sort(key=lambda turn: turn[1].contender.kind.method.iterative)
        try:
            for repeat, entry in progress(turns, "Comparing methods"):
                is_certain = not repeat and any(entry is each for each in entries[:certain])
                left = math.inf if is_certain else deadline - time.monotonic()
                if len(entry.repeats) == repeat and left > entry.seconds / max(repeat, 1):
                    self._repeat(entry, self._deals[repeat], left)
        except KeyboardInterrupt:
            self.was_interrupted = True
        self.entries = [entry for entry in entries if entry.repeats]

    def _repeat(self, entry: Entry, fold_of: Tensor, seconds: float) -> None:
        started, held_out = time.monotonic(), torch.zeros(len(fold_of), len(self._workshop.classes))
        numbers = fold_of[self.is_scored].unique()
        for done, fold in enumerate(numbers):
            spent, is_held = time.monotonic() - started, fold_of == fold
            if done and spent / done * len(numbers) > seconds:
                return
            rows, allowed = (~is_held).nonzero()[:, 0], (seconds - spent) / (len(numbers) - done)
            try:
                method = entry.contender.fit(self._workshop, self._images.take(rows), self._labels[rows], allowed)
            except OutOfTime:
                return
            logits = self._workshop.logits(method, self._images)
            held_out[is_held] = logits[is_held] / scoring.spread(logits, several=self._labels.ndim == 2)
        entry.repeats.append(held_out[self.is_scored])
        entry.seconds += time.monotonic() - started
