"""What a model was made from, by content. It lies in the run's folder and in each checkpoint."""

from __future__ import annotations

import csv
import io
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from clip_patch.errors import InputError
from m3pl.config.defaults import Flat
from m3pl.data.dataset import OwnLayout
from m3pl.data.fingerprints import file_fingerprint
from m3pl.data.split_file import read_entries
from m3pl.runs.files import HISTORY_FILE, SHOTS_FILE, SPLIT_FILE
from m3pl.support.storage import as_written, read_json


@dataclass(frozen=True)
class History:
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of each; a run resumes only with the same
    origin: dict[str, Any] = field(default_factory=dict)  # the same, less all that the seed decides, for reports
    trained: list[str] = field(default_factory=list)  # fingerprints of the labelled images that it, or a parent, saw
    chosen_on: list[str] = field(default_factory=list)  # and of those that chose an epoch or a setting
    layout: OwnLayout | None = None
    shots: int = 0  # where a file listed them

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> History:
        return replace(cls(**content), layout=content["layout"] and OwnLayout(**content["layout"]))


def read_history(folder: Path) -> History | None:
    if not (path := folder / HISTORY_FILE).exists():
        return None
    try:
        return History.from_json(read_json(path, "history file"))
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged. Replace it with a whole copy, or choose another --output-dir.") from None


def history_of_format_1(folder: Path, config: Flat, root: Path) -> History | None:
    """Format 1 recorded paths alone. They are looked for where they were, and else below ``root``, the data's now."""
    old_root = Path(config.get("DATASET.PATH") or root)
    old_root = old_root.parent if old_root.suffix.lower() in (".csv", ".tsv", ".txt") else old_root

    def marks(paths: list[str]) -> list[str]:
        below = (os.path.relpath(old_root / path, old_root) for path in paths)
        files = (next(filter(os.path.isfile, (old_root / path, root / path)), None) for path in below)
        return [file_fingerprint(file) for file in files if file]

    if not (folder / SHOTS_FILE).exists():
        return None
    trained = marks([path for path, _, _ in read_entries(folder / SHOTS_FILE, "shots file", ("train",))["train"]])
    if not (folder / SPLIT_FILE).exists():
        return History(trained=trained)
    text = (folder / SPLIT_FILE).read_text(encoding="utf-8", errors="surrogateescape")
    paths, names_below = defaultdict(list), defaultdict(set)
    for row in csv.DictReader(io.StringIO(text), restval=""):
        paths[row.get("split", "")].append(row.get("path", ""))
        for name in Path(os.path.relpath(row.get("path") or ".", old_root)).parts[:-1]:
            names_below[name].add(as_written(row.get("label", "")))
    names = {label: min(found) for label, found in sorted(names_below.items()) if len(found) == 1}
    # With fewer shots or classes than there are, the file lacks images, and cannot stand for the split.
    is_whole = config.get("DATASET.NUM_SHOTS", 0) < 1 and config.get("DATASET.SUBSAMPLE_CLASSES", "all") == "all"
    parts = {part: marks(listed) for part, listed in paths.items() if is_whole}
    return History(trained=trained, layout=OwnLayout(names, parts))
