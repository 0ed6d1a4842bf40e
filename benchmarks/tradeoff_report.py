"""The table and the plot of `benchmarks.tradeoffs`."""

from __future__ import annotations

import csv
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

from m3pl.data.dataset import dataset_by_config
from m3pl.evaluation.scores import HEADLINE
from m3pl.evaluation.statistics import harmonic_mean
from m3pl.experiments.runs import Run
from m3pl.reports.plots import MARKERS
from m3pl.runs.files import RESULTS_FILE
from m3pl.support.storage import read_json

EXACT = "Exact M3PL"
EACH_PAIR = "prompt_"  # how the pairs' own rules begin
ACCURACIES = ("Base", "New", "HM", "Other sets", "Shifts")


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
            with (run.folder / "predictions.csv").open(encoding="utf-8", newline="") as file:
                test = run.location.stage, run.location.dataset, run.location.seed
                found |= {(*test, row["path"]): row["prediction_label"] for row in csv.DictReader(file)}
        return found

    theirs = predictions(exact)
    return 100 * statistics.fmean(theirs[image] == own for image, own in predictions(variant).items())


def report(variants: Sequence[Variant], seeds: Sequence[int], costs: Sequence[tuple[float, float]], plot: Path) -> str:
    """``costs`` are each variant's training and test time, as shares of the exact method's."""
    exact = next(variant for variant in variants if variant.name == EXACT)
    baseline, rows, points = [exact.accuracies(seed) for seed in seeds], [], {}
    for variant, (training, testing) in zip(variants, costs, strict=True):
        own, row = [variant.accuracies(seed) for seed in seeds], {"": variant.name}
        for column in ACCURACIES:
            gain, error = _mean_and_error([a[column] - b[column] for a, b in zip(own, baseline, strict=True)])
            mean = statistics.fmean(figures[column] for figures in own)
            paired = f" ({gain:+.1f} ± {error:.1f})" if variant is not exact and column not in ("Base", "New") else ""
            row[column] = "" if math.isnan(mean) else f"{mean:.1f}{paired}".replace("-", "−")
        tests = [run for seed in seeds for run in variant.base_and_new(seed)]
        row["ECE"] = f"{variant.mean(tests, 'calibration_error_by_rule'):.1f}"
        row["Unchanged"] = "" if variant.chains is exact.chains else f"{unchanged(variant, exact, seeds):.2f}"
        row["Training time"] = "" if math.isnan(training) else f"{training:.2f}"
        rows.append(row | {"Test time": f"{testing:.2f}"})
        points[variant.name] = (training, testing), _mean_and_error([figures["HM"] for figures in own])
    _plot(points, plot)
    return f"{tabulate(rows, 'keys', 'github', disable_numparse=True)}\n\nThe plot is {plot}"


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    mean = statistics.fmean(values)
    several = len(values) > 1 and not math.isnan(mean)
    return mean, statistics.stdev(values) / len(values) ** 0.5 if several else math.nan


def _plot(points: dict[str, tuple[tuple[float, float], tuple[float, float]]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for side, (axis, cost) in enumerate(zip(axes, ("Training", "Test"), strict=True)):
        for index, (name, (costs, (mean, error))) in enumerate(points.items()):
            style = {"color": "black", "marker": "*", "markersize": 13} if name == EXACT else {}
            marker = MARKERS[index % (len(MARKERS) - 1)]
            axis.errorbar(costs[side], mean, error, **{"marker": marker} | style, capsize=3, linestyle="", label=name)
        axis.set(xlabel=f"{cost} time, as a share of exact M3PL's", xlim=(0, None))
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("Harmonic mean of base and new accuracy, %")
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
