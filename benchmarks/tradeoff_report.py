"""The table and the plot of `benchmarks.tradeoffs`, from the figures that it saves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from matplotlib.figure import Figure
from tabulate import tabulate

from m3pl.reports.plots import MARKERS

EXACT = "Exact M³PL"
ACCURACIES = ("Base", "New", "HM", "Other sets", "Shifts")
COMPARED = ("HM", "Other sets", "Shifts")  # these show their paired difference from the exact method


class Figures(TypedDict):
    """One variant's results. Times are shares of the exact method's, and None stands for "does not apply"."""

    accuracies: dict[str, list[float]]  # for each of ACCURACIES that was measured, a percentage for each seed
    calibration_error: float
    unchanged: float | None  # the percentage of its predictions that are the exact method's
    training_time: float | None
    test_time: float


def table(variants: Mapping[str, Figures]) -> str:
    rows = []
    for name, figures in variants.items():
        row = {"Variant": name} | dict.fromkeys(ACCURACIES, "")
        for column, values in figures["accuracies"].items():
            row[column] = f"{statistics.fmean(values):.1f}"
            if name != EXACT and column in COMPARED:
                exact = variants[EXACT]["accuracies"][column]
                gain, error = _mean_and_error([own - other for own, other in zip(values, exact, strict=True)])
                row[column] += f" ({gain:+.1f} ± {error:.1f})".replace("-", "−")
        row["ECE"] = f"{figures['calibration_error']:.1f}"
        row["Unchanged"] = _two_decimals(figures["unchanged"])
        row["Training time"] = _two_decimals(figures["training_time"])
        row["Test time"] = _two_decimals(figures["test_time"])
        rows.append(row)
    return tabulate(rows, "keys", "github", disable_numparse=True)


def plot(variants: Mapping[str, Figures], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for index, (name, figures) in enumerate(variants.items()):
        mean, error = _mean_and_error(figures["accuracies"]["HM"])
        style = {"marker": MARKERS[index % (len(MARKERS) - 1)], "capsize": 3, "linestyle": "", "label": name}
        if name == EXACT:
            style |= {"color": "black", "marker": "*", "markersize": 13}
        for axis, time in zip(axes, (figures["training_time"], figures["test_time"]), strict=True):
            axis.errorbar(math.nan if time is None else time, mean, error, **style)
    for axis, cost in zip(axes, ("Training", "Test"), strict=True):
        axis.set(xlabel=f"{cost} time, as a share of exact M³PL's", xlim=(0, None))
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("Harmonic mean of base and new accuracy, %")
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def _two_decimals(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else math.nan
    return statistics.fmean(values), error
