"""The training loss of one seed of exact M³PL in float32 and in bfloat16, from the runs' logs."""

from __future__ import annotations

import re
from pathlib import Path
from statistics import fmean

from tools.results.experiments import EXACT, EXACT_IN_BFLOAT16, EXPERIMENTS, RESULTS
from tools.results.tables.base_to_new import markdown

METHODS = {"float32": EXACT, "bfloat16": EXACT_IN_BFLOAT16}
EPOCHS_PER_COLUMN = 3
PROGRESS = re.compile(r"^epoch \[(\d+)/\d+\] batch \[(\d+)/(\d+)\] .*? loss (\S+)", re.MULTILINE)


def losses() -> str:
    """A column for each span of epochs that both runs have finished."""
    folders = {experiment.method: RESULTS / experiment.folder(1) for experiment in EXPERIMENTS}
    by_precision = {name: epoch_losses(folders[method] / "log.txt") for name, method in METHODS.items()}
    starts = range(0, min(map(len, by_precision.values())) - EPOCHS_PER_COLUMN + 1, EPOCHS_PER_COLUMN)
    rows = [
        [name, *(f"{fmean(means[start : start + EPOCHS_PER_COLUMN]):.2f}" for start in starts)]
        for name, means in by_precision.items()
    ]
    return markdown(["Mean loss in epochs", *(f"{start + 1}–{start + EPOCHS_PER_COLUMN}" for start in starts)], rows)


def epoch_losses(log: Path) -> list[float]:
    """Return the mean loss of each epoch whose steps were all logged. A step that a resume repeated counts once."""
    steps: dict[tuple[int, int], dict[str, float]] = {}  # by the epoch and its number of steps
    for epoch, step, count, loss in PROGRESS.findall(log.read_text(encoding="utf-8")):
        steps.setdefault((int(epoch), int(count)), {})[step] = float(loss)
    return [fmean(logged.values()) for (_, count), logged in steps.items() if len(logged) == count]
