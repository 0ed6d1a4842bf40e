"""Copy a run into results/, without anything that names this machine."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from m3pl.config.defaults import PATHS, Flat, flatten
from m3pl.config.parsing import load_yaml
from m3pl.runs import files, store
from m3pl.runs.checkpoint import BUFFER, Checkpoint, read_safetensors, write_safetensors
from m3pl.runs.folder import as_yaml
from m3pl.support.storage import read_json, write_json
from tools.results.experiments import ALL, NEW

MAX_LEARNT_BYTES = 2_000_000
LOCAL_KEYS = ("DATASET.ROOT", "OUTPUT_DIR", "RESUME")
COPIED_FILES = (files.SHOTS_FILE, files.HISTORY_FILE, files.PREDICTIONS_FILE, files.LOGITS_FILE, files.OPEN_WORLD_FILE)
PROGRESS_LINE = re.compile(r"^(?:epoch \[|Resuming after |\S+ learns ).*\n", re.MULTILINE)


def store_run(run: Path, destination: Path, *, is_finished: bool) -> bool:
    """Return whether it was stored. An unfinished run is stored only if it can be resumed from what is kept."""
    path = store.latest(store.saved_in_run(run))
    if path is None:
        return False
    checkpoint = read_safetensors(path)
    is_small = sum(tensor.nbytes for tensor in checkpoint.learnt.values()) < MAX_LEARNT_BYTES
    if not (is_small or is_finished):
        return False

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:  # so that a failure loses no earlier state
        copy = Path(scratch, destination.name)
        _copy_records(run, copy)
        for classes in (NEW, ALL):
            if (run / classes / files.RESULTS_FILE).exists():
                _copy_records(run / classes, copy / classes)
        if is_small:
            write_safetensors(_portable(checkpoint), copy / path.relative_to(run))
        shutil.rmtree(destination, ignore_errors=True)
        copy.rename(destination)
    return True


def _copy_records(run: Path, copy: Path) -> None:
    copy.mkdir()
    for name in COPIED_FILES:
        if (run / name).exists():
            shutil.copyfile(run / name, copy / name)
    config = _without_local_paths(flatten(load_yaml(run / files.CONFIG_FILE)))
    (copy / files.CONFIG_FILE).write_text(as_yaml(config), encoding="utf-8")
    progress = PROGRESS_LINE.findall((run / files.LOG_FILE).read_text(encoding="utf-8"))
    (copy / files.LOG_FILE).write_text("".join(progress), encoding="utf-8")
    if (run / files.RESULTS_FILE).exists():
        results = read_json(run / files.RESULTS_FILE, "results file")
        settings = _without_local_paths(results["settings"])
        write_json(copy / files.RESULTS_FILE, results | {"checkpoint": None, "settings": settings})


def _portable(checkpoint: Checkpoint) -> Checkpoint:
    """A finished run needs its buffers to predict, but no longer its optimiser's state."""
    kept = {key: tensor for key, tensor in checkpoint.resume.items() if checkpoint.unfinished or key.startswith(BUFFER)}
    return replace(checkpoint, config=_without_local_paths(checkpoint.config), resume=kept)


def _without_local_paths(config: Flat) -> Flat:
    """Any other input is named from the working folder, as the experiment's settings name it."""
    kept = {key: value for key, value in config.items() if key not in LOCAL_KEYS}
    return kept | {key: os.path.relpath(kept[key]) for key in PATHS if kept.get(key)}
