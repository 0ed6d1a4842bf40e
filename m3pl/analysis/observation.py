"""One pass over the images, which keeps all that the analyses need and no logits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from m3pl.analysis.inputs import AnalysedRun, Target

MOST_EMBEDDED, MOST_EMBEDDED_CLASSES = 1000, 10


@dataclass(frozen=True)
class Observation:
    """R runs, and K members: the pairs of a single run, or else the runs."""

    subjects: Sequence[AnalysedRun]
    target: Target
    members: list[str]
    labels: NDArray[np.int64]  # (N,)
    predictions: NDArray[np.int64]  # (N, R)
    confidence: NDArray[np.float32]  # (N, R)
    by_member: NDArray[np.int64]  # (N, K), each member's prediction
    by_count: NDArray[np.float64]  # (K, K): the accuracy of members k, k + 1, ..., k + j, taken in a circle
    sampled_rows: NDArray[np.intp]
    sampled: list[NDArray[np.float32]]  # for each run, those rows' features, with the pairs side by side

    @property
    def names(self) -> tuple[str, ...]:
        return self.target.data.classnames

    def path(self, row: int) -> Path:
        return self.target.data.root / self.target.data.part(self.target.part).paths[row]

    def accuracy(self, run: int = 0) -> float:
        return 100 * float(np.mean(self.predictions[:, run] == self.labels))


@torch.no_grad()
def observe(subjects: Sequence[AnalysedRun], target: Target, exports: Sequence[Path] = ()) -> Observation:
    """With ``exports``, each run's features (N, M, E) also stream into one .npy file."""
    for subject in subjects:
        target.check(subject)
    labels = target.data.part(target.part).labels
    sampled_rows, kept, right = _sample(labels), defaultdict(list), torch.zeros(())
    evaluators = [subject.evaluator(target.data) for subject in subjects]
    predictors = [own.predictor(subject.method) for own, subject in zip(evaluators, subjects, strict=True)]
    streams = [own.batches(predictor, target.part) for own, predictor in zip(evaluators, predictors, strict=True)]
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in exports]
        for batches in zip(*streams, strict=True):
            rows, logits = batches[0][0], []
            for run, (_, features) in enumerate(batches):
                logits.append(predictors[run].logits(features).float().cpu())
                values = features.float().cpu().numpy()
                kept[f"sampled {run}"].append(values[np.isin(rows, sampled_rows)].reshape(-1, values[0].size))
                if files and not files[run].tell():
                    header = {"descr": "<f4", "fortran_order": False, "shape": (len(labels), *values.shape[1:])}
                    np.lib.format.write_array_header_1_0(files[run], header)
                if files:
                    files[run].write(values.astype("<f4").tobytes())
            runs = torch.stack([own.mean(1) for own in logits], dim=1)
            members = logits[0] if len(subjects) == 1 else runs
            kept["predictions"].append(runs.argmax(2).numpy())
            kept["confidence"].append(runs.softmax(2).amax(2).numpy())
            kept["by_member"].append(members.argmax(2).numpy())
            truth = torch.from_numpy(labels[rows.numpy()])[:, None]
            circles = (members.roll(-start, 1).cumsum(1).argmax(2) for start in range(members.shape[1]))
            right = right + torch.stack([(guesses == truth).sum(0) for guesses in circles])
    joined = {name: np.concatenate(arrays) for name, arrays in kept.items()}
    pairs = [f"pair {pair + 1}" for pair in range(len(right))]
    return Observation(
        subjects, target, pairs if len(subjects) == 1 else [subject.label for subject in subjects], labels,
        joined["predictions"], joined["confidence"], joined["by_member"], 100 * right.double().numpy() / len(labels),
        sampled_rows, [joined[f"sampled {run}"] for run in range(len(subjects))],
    )  # fmt: skip


def _sample(labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """Few enough images, of few enough classes, to tell apart in a scatter plot."""
    stream = np.random.default_rng(0)
    classes = stream.permutation(np.unique(labels))[:MOST_EMBEDDED_CLASSES]
    return np.sort(stream.permutation(np.flatnonzero(np.isin(labels, classes)))[:MOST_EMBEDDED])
