"""Exact M³PL's accuracy with only some of its pairs, from the logits that its tests stored."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file

from m3pl.runs.files import LOGITS_FILE, PREDICTIONS_FILE
from tools.results.experiments import EXACT, EXACT_IN_BFLOAT16, EXPERIMENTS, NEW
from tools.results.tables.base_to_new import finished_runs, markdown, mean_and_spread, read_rows

PAIRS = range(8)
HALVES = {"base": "", "new": NEW}


class PairLogits:
    def __init__(self, test: Path) -> None:
        self.logits = load_file(test / LOGITS_FILE)["logits"]  # (N, M, C)
        self.labels = torch.tensor([int(row["truth_label"]) for row in read_rows(test / PREDICTIONS_FILE)])

    def accuracy(self, pairs: Sequence[int]) -> float:
        return self.accuracy_of(self.logits[:, list(pairs)].mean(1))

    def accuracy_of(self, logits: torch.Tensor) -> float:
        """Return the accuracy in percent of (N, C) logits for this test's images."""
        return 100 * float((logits.argmax(1) == self.labels).double().mean())

    def mean_over_subsets(self, size: int) -> float:
        return fmean(map(self.accuracy, itertools.combinations(range(self.logits.shape[1]), size)))


def by_count() -> str:
    counts = (1, 2, 4, 8)
    rows = []
    for (method, runs), (classes, half) in itertools.product(_runs(EXACT).items(), HALVES.items()):
        tests = [PairLogits(run / half) for run in runs]
        figures = (mean_and_spread([test.mean_over_subsets(size) for test in tests]) for size in counts)
        rows.append([f"{method}, {classes}", *figures])
    return markdown(["Pairs", *map(str, counts)], rows)


def each_alone() -> str:
    rows = []
    for method, runs in _runs(EXACT, EXACT_IN_BFLOAT16).items():
        for (classes, half), run in itertools.product(HALVES.items(), runs):
            test = PairLogits(run / half)
            figures = [*(test.accuracy([pair]) for pair in PAIRS), test.accuracy(PAIRS)]
            title = f"{method}, seed {run.name.removeprefix('seed')}, {classes}"
            rows.append([title, *(f"{figure:.1f}" for figure in figures)])
    return markdown(["Pair", *(str(pair + 1) for pair in PAIRS), "All"], rows)


def _runs(*methods: str) -> dict[str, list[Path]]:
    """Return the finished runs of those methods, by their experiment's title."""
    chosen = (experiment for experiment in EXPERIMENTS if experiment.method in methods)
    return {experiment.title: runs for experiment in chosen if (runs := finished_runs(experiment))}
