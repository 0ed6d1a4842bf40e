"""One of a user's labelled images, and the names that people give to a data set's parts."""

from __future__ import annotations

import re
from typing import NamedTuple

PART_NAMES = {
    "train": "train", "training": "train", "trainval": "train",
    "val": "val", "valid": "val", "validation": "val", "validate": "val", "dev": "val", "eval": "val",
    "evaluation": "val", "test": "test", "testing": "test", "holdout": "test",
}  # fmt: skip

# In rows for `m3pl.fit`: the label of an image that nobody has labelled, and of one that shows none of the classes.
UNLABELLED, NO_LABEL = "", "\0"


class Row(NamedTuple):
    path: str  # relative to the root, unless it lies elsewhere
    label: str
    part: str  # train, val or test; empty if the user left the split to us
    group: str = ""


def part_named(name: str) -> str:
    """The part that a name such as `Train`, `seg_test` or `validationSet` speaks of; empty if none, or several."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    parts = {PART_NAMES.get(re.sub("(set|data|images)$", "", word)) for word in words} - {None}
    return str(parts.pop()) if len(parts) == 1 else ""
