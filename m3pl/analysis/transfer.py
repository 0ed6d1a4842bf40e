"""The M³PL paper's Appendix D: does a target's informativeness and likeness to the source explain the gain?"""

from __future__ import annotations

import csv
import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch.nn import functional as F

from clip_patch.errors import InputError
from m3pl.analysis.findings import Finding, NotApplicable, canvas
from m3pl.analysis.inputs import AnalysedRun
from m3pl.analysis.observation import Observation
from m3pl.config.defaults import DEFAULT_TEMPLATE, TRAINER, flatten, to_node
from m3pl.config.parsing import load_yaml
from m3pl.config.protocols import USUAL_SHOTS
from m3pl.data.dataset import Splits
from m3pl.data.load import load_data
from m3pl.methods import Method
from m3pl.methods.building import build_method
from m3pl.methods.registry import all_defaults
from m3pl.reports.plots import MARKERS
from m3pl.support.installation import CONFIGS
from m3pl.support.storage import read_text

PAPER_TABLE = Path(__file__).with_name("published_table13.csv")
FEWEST_POINTS = 4  # three coefficients, and one degree of freedom for their errors


class Point(NamedTuple):
    dataset: str
    informativeness: float  # the mean of zero-shot and linear-probe accuracy, as a share
    transferability: float  # the mean of visual and textual similarity
    gain: float  # over zero-shot, in points


class Regression(NamedTuple):
    coefficients: list[float]  # informativeness, transferability, intercept
    p_values: list[float]
    r_squared: float


def regress(points: Sequence[Point]) -> Regression | None:
    """Least squares, with two-sided t-tests. None if the points cannot decide it."""
    inputs = np.array([[point.informativeness, point.transferability, 1] for point in points])
    gains = np.array([point.gain for point in points])
    if len(points) < FEWEST_POINTS or np.linalg.matrix_rank(inputs) < 3 or not gains.var():
        return None
    coefficients, (residual,), *_ = np.linalg.lstsq(inputs, gains)
    freedom = len(points) - 3
    errors = np.sqrt(residual / freedom * np.linalg.inv(inputs.T @ inputs).diagonal())
    p_values = 2 * stats.t.sf(np.abs(coefficients) / np.maximum(errors, 1e-300), freedom)
    return Regression(coefficients.tolist(), p_values.tolist(), float(1 - residual / (gains.var() * len(gains))))


def read_points(path: Path) -> list[Point]:
    rows = csv.DictReader(read_text(path, "table", 1 << 20).splitlines())
    try:
        points = [Point(row["dataset"], *(float(row[key]) for key in Point._fields[1:])) for row in rows]
    except (KeyError, TypeError, ValueError, csv.Error):
        points = []
    if not points or not np.isfinite([point[1:] for point in points]).all():
        raise InputError(f"{path} must have the header {','.join(Point._fields)}, and numbers below it.")
    return points


def explain(points: Sequence[Point], details: Sequence[dict[str, float]] = ()) -> Finding:
    figure, (axes,) = canvas(8.5, 3.4, 1, 2)
    for axis, key in zip(axes, ("informativeness", "transferability"), strict=True):
        for point, marker in zip(points, itertools.cycle(MARKERS[:7]), strict=False):
            axis.scatter(getattr(point, key), point.gain, marker=marker, label=point.dataset)
        axis.set(xlabel=key.capitalize(), ylabel="Gain over zero-shot, points")
        axis.grid(alpha=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    rows: list[Sequence[object]] = [["name", "quantity", "value"]]
    for point, more in zip(points, details or [{}] * len(points), strict=True):
        rows += [[point.dataset, *item] for item in (point._asdict() | more).items() if item[0] != "dataset"]
    if (fit := regress(points)) is None:
        return Finding(f"The regression needs {FEWEST_POINTS} or more targets that differ.", rows, figure)
    terms = list(zip((*Point._fields[1:3], "intercept"), fit.coefficients, fit.p_values, strict=True))
    rows += [row for name, value, p in terms for row in ([name, "coefficient", value], [name, "p_value", p])]
    stated = ", ".join(f"{name} {value:.3f} (p = {p:.3f})" for name, value, p in terms)
    summary = f"Regression of the gain over {len(points)} targets: {stated}; R² {fit.r_squared:.3f}."
    return Finding(summary, [*rows, ["regression", "r_squared", fit.r_squared]], figure)


def transfer(observations: Sequence[Observation]) -> Finding:
    """What explains the gain on each target"""
    subject = observations[0].subjects[0]
    trained = flatten(subject.classifier.cfg)
    origin = trained["DATASET.PATH"] or trained["DATASET.NAME"]
    others = [seen for seen in observations if (seen.target.cfg.DATASET.PATH or seen.target.cfg.DATASET.NAME) != origin]
    if not origin or not (targets := [seen for seen in others if len(seen.target.data.train)]):
        raise NotApplicable(
            "it needs other data sets than the run's own, with training images for a probe; name them with --on"
        )
    changes = {"DATASET.ROOT": targets[0].target.cfg.DATASET.ROOT, "DATASET.UNLABELLED": "", "TEST.NO_TEST": True}
    source = load_data(to_node(trained | changes), trains=True)
    details = [_measure(subject, seen, source) for seen in targets]
    points = [
        Point(
            seen.target.name,
            (found["zero_shot"] + found["linear_probe"]) / 200,
            (found["visual_similarity"] + found["textual_similarity"]) / 2,
            seen.accuracy() - found["zero_shot"],
        )
        for seen, found in zip(targets, details, strict=True)
    ]
    return explain(points, details)


def _measure(subject: AnalysedRun, seen: Observation, source: Splits) -> dict[str, float]:
    clip, target, classes = subject.classifier.clip, seen.target, seen.target.classes
    shots = load_data(to_node(flatten(target.cfg) | {"DATASET.NUM_SHOTS": USUAL_SHOTS}), trains=False)
    settings = (
        all_defaults() | flatten(subject.classifier.cfg) | {TRAINER: load_yaml(CONFIGS / "analysis.yaml")["probe"]}
    )
    probe = build_method(to_node(settings), clip, len(classes))
    features = subject.evaluator(shots).frozen_features
    has_val = len(shots.val) and not shots.val_is_test and target.part != "val"
    probe.fit(classes, partial(features, "train"), partial(features, "val") if has_val else None)

    def accuracy(method: Method | None) -> float:
        evaluator = subject.evaluator(target.data)
        return evaluator.scores(evaluator.predictor(method), target.part).accuracy()

    def class_means(data: Splits, part: str) -> torch.Tensor:
        images = subject.evaluator(data).frozen_features(part)
        unit = F.normalize(images.features, dim=-1)
        sums = unit.new_zeros(len(data.classnames), unit.shape[1]).index_add(0, images.labels, unit)
        return F.normalize(sums[images.labels.unique()], dim=-1)

    source_text, target_text = (
        probe.frozen_text_features(DEFAULT_TEMPLATE, data.classnames) for data in (source, shots)
    )
    return {
        "zero_shot": accuracy(None),
        "linear_probe": accuracy(probe),
        # The paper takes the least similar two classes.
        "visual_similarity": float((class_means(target.data, target.part) @ class_means(source, "train").T).min()),
        "textual_similarity": float((target_text @ source_text.T).min()),
    }
