"""Each variant's figures, gathered from the runs of `benchmarks.tradeoffs`."""

from __future__ import annotations

import csv
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.tradeoff_report import ACCURACIES, EXACT, Figures
from m3pl.data.dataset import dataset_by_config
from m3pl.evaluation.scores import HEADLINE
from m3pl.evaluation.statistics import harmonic_mean
from m3pl.experiments.runs import Run
from m3pl.runs.files import PREDICTIONS_FILE, RESULTS_FILE
from m3pl.support.storage import read_json

EACH_PAIR = "prompt_"  # how the pairs' own rules begin


def results(run: Run) -> dict[str, Any]:
    found: dict[str, Any] = read_json(run.folder / RESULTS_FILE, "results file")
    return found


@dataclass(frozen=True)
class Variant:
    name: str
    chains: list[list[Run]]
    rule: str = HEADLINE  # how the rules that it averages over begin

    def runs(self, seed: int) -> list[Run]:
        return [run for chain in self.chains for run in chain if run.location.seed == seed]

    def base_and_new(self, seed: int) -> list[Run]:
        return [run for run in self.runs(seed) if run.location.stage in ("train_base", "test_new")]

    def mean(self, runs: Sequence[Run], figure: str = "accuracy_by_rule") -> float:
        found = [value for run in runs for rule, value in results(run)[figure].items() if rule.startswith(self.rule)]
        return statistics.fmean(found) if found else math.nan

    def accuracies(self, seed: int) -> dict[str, float]:
        halves = self.base_and_new(seed)
        base, new = self.mean(halves[::2]), self.mean(halves[1::2])
        transfers = [run for run in self.runs(seed) if run.location.stage == "transfer"]
        shifts = [run for run in transfers if "shift" in dataset_by_config(run.location.dataset).roles]
        others = [run for run in transfers if run not in shifts]
        figures = base, new, harmonic_mean(base, new), self.mean(others), self.mean(shifts)
        return dict(zip(ACCURACIES, figures, strict=True))


def unchanged(variant: Variant, exact: Variant, seeds: Sequence[int]) -> float:
    """The share of all its test predictions that are the exact method's."""

    def predictions(some: Variant) -> dict[tuple[object, ...], str]:
        found: dict[tuple[object, ...], str] = {}
        for run in (run for seed in seeds for run in some.runs(seed) if run.location.stage != "train"):
            with (run.folder / PREDICTIONS_FILE).open(encoding="utf-8", newline="") as file:
                test = run.location.stage, run.location.dataset, run.location.seed
                found |= {(*test, row["path"]): row["prediction_label"] for row in csv.DictReader(file)}
        return found

    theirs = predictions(exact)
    return 100 * statistics.fmean(theirs[image] == own for image, own in predictions(variant).items())


def gather_figures(
    variants: Sequence[Variant], seeds: Sequence[int], costs: Sequence[tuple[float, float]]
) -> dict[str, Figures]:
    """``costs`` are each variant's training and test time, as shares of the exact method's."""
    exact = next(variant for variant in variants if variant.name == EXACT)
    gathered = {}
    for variant, (training, testing) in zip(variants, costs, strict=True):
        by_seed = [variant.accuracies(seed) for seed in seeds]
        accuracies = {column: [round(figures[column], 4) for figures in by_seed] for column in ACCURACIES}
        tests = [run for seed in seeds for run in variant.base_and_new(seed)]
        gathered[variant.name] = Figures(
            accuracies={column: values for column, values in accuracies.items() if not math.isnan(values[0])},
            calibration_error=variant.mean(tests, "calibration_error_by_rule"),
            unchanged=None if variant.chains is exact.chains else unchanged(variant, exact, seeds),
            training_time=None if math.isnan(training) else training,
            test_time=testing,
        )
    return gathered
