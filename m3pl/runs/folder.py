"""A run's output folder: one run at a time, and one set of settings for ever."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from yacs.config import CfgNode

from clip_patch.errors import InputError
from m3pl.config.defaults import CORE, INCIDENTAL, OF_THE_EVALUATION, Flat, flatten, to_node
from m3pl.config.parsing import load_yaml
from m3pl.data.dataset import PARTS, Splits
from m3pl.data.sampling import shots_of
from m3pl.methods.registry import own_keys
from m3pl.runs.files import CONFIG_FILE, LOCK_FILE, RESULTS_FILE, SHOTS_FILE, SPLIT_FILE
from m3pl.runs.store import saved_files
from m3pl.support.storage import PARTIAL_SUFFIX, csv_lines, read_json, write_atomically, write_json


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder. The system frees the lock when its process dies, however that happens."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the output folder {folder} ({error.strerror}). Choose another --output-dir."
        ) from None
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it, or choose another --output-dir.") from None
    try:
        for pattern in (f".*{PARTIAL_SUFFIX}", f"*/.model-*{PARTIAL_SUFFIX}"):
            for leftover in folder.glob(pattern):
                leftover.unlink()
        yield
    finally:
        lock.release()


def earlier_config(folder: Path) -> Flat:
    """The settings of the run that left something of worth here; empty if there is none."""
    if not (folder / CONFIG_FILE).exists():
        return {}
    has_worth = (folder / RESULTS_FILE).exists() or any(saved_files(child) for child in folder.iterdir())
    return flatten(load_yaml(folder / CONFIG_FILE)) if has_worth else {}


def check_same_run(cfg: CfgNode, data: Splits, *, trains: bool) -> None:
    """Refuse to mix this run with a different one that lies where it writes or resumes from."""
    now = own_keys(cfg)
    for folder in dict.fromkeys(Path(name) for name in (cfg.OUTPUT_DIR, cfg.RESUME) if name):
        before = earlier_config(folder)
        if trains and not before and any(saved_files(child) for child in folder.glob("*")):
            raise InputError(
                f"{folder} holds checkpoints without a {CONFIG_FILE}, as the lineage's runs do, and cannot be resumed. "
                "Choose another --output-dir; MODEL.INIT_WEIGHTS starts from those prompts."
            )
        if before:  # a key that an earlier release lacked was at its default
            before = {key: CORE[key].default for key in OF_THE_EVALUATION} | before
        changes = [
            f"{key} was {value!r} and is now {now[key]!r}"
            for key, value in before.items()
            if key not in INCIDENTAL and now.get(key, value) != value
        ]
        shots = folder / SHOTS_FILE
        if before and trains and not changes and shots.exists() and read_json(shots, "shots file") != shots_of(data):
            changes = [f"the training images or their classes are not those in its {SHOTS_FILE}"]
        if changes:
            raise InputError(
                f"{folder} holds a run with other settings: {'; '.join(changes)}. Choose another --output-dir."
            )


def describe_run(cfg: CfgNode, data: Splits, *, trains: bool) -> None:
    folder = Path(cfg.OUTPUT_DIR)
    write_atomically(folder / CONFIG_FILE, as_yaml(own_keys(cfg)))
    if trains:
        write_json(folder / SHOTS_FILE, shots_of(data), indent=None)
    if cfg.DATASET.PATH:
        write_atomically(folder / SPLIT_FILE, csv_lines(_split_rows(data)))


def _split_rows(data: Splits) -> Iterator[list[str]]:
    """A table that --data reads."""
    yield ["path", "label", "split"] + ["group"] * bool(data.groupnames)
    for part in PARTS:
        images = data.part(part)
        for row, path in enumerate(images.paths):
            group = [] if images.groups is None else [data.groupnames[images.groups[row]]]
            yield [str(data.root / path), data.classnames[images.labels[row]], part, *group]


def as_yaml(flat: Flat) -> str:
    def plain(node: Any) -> Any:
        return {key: plain(value) for key, value in node.items()} if isinstance(node, dict) else node

    return yaml.safe_dump(plain(to_node(flat)), default_flow_style=False, allow_unicode=True)
