"""A user's own images: class folders, train/val/test folders of class folders, or a table."""

from __future__ import annotations

import hashlib
import os
import random
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from yacs.config import CfgNode

from clip_patch.errors import InputError
from clip_patch.weights.files import file_digest
from m3pl.data.dataset import PARTS, Images, Splits
from m3pl.data.images import as_viewed, image_files, is_image, is_stray, read_image
from m3pl.data.listing import subfolders
from m3pl.data.tables import PART_NAMES, Row, read_image_table, read_name_map
from m3pl.support.logs import listing, progress, say, warn

MAX_CLASSES = 100_000
MOST_LISTED = 200


def read_own_images(settings: CfgNode) -> Splits:
    """``settings`` is the DATASET node."""
    path = Path(settings.PATH)
    if not path.exists():
        raise InputError(f"--data {path} does not exist. Give a folder with one subfolder a class, or a CSV file.")
    root, rows = (path, _folder_rows(path)) if path.is_dir() else (path.parent, read_image_table(path))
    classnames = _class_names(rows, settings, str(path))
    return _split(root, rows, classnames, _readable(root, rows, skip=settings.SKIP_UNREADABLE), settings)


def take_images_in_memory(labelled: Sequence[tuple[Image.Image, str]], settings: CfgNode) -> Splits:
    """Each image's path is made from its content, so that resuming and caches notice another image."""
    pictures, rows, digests = {}, [], {}
    for number, item in enumerate(labelled):
        if not (
            isinstance(item, tuple | list)
            and len(item) == 2
            and isinstance(item[0], Image.Image)
            and isinstance(item[1], str)
        ):
            raise InputError(
                f"Images in memory must be pairs of a PIL image and a class name, and item {number} is not."
            )
        picture = as_viewed(item[0])
        digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()
        path = f"{number}-{digest[:16]}"
        pictures[path], digests[path] = picture, digest
        rows.append(Row(path, item[1], ""))
    classnames = _class_names(rows, settings, "The list of images")
    return replace(_split(Path(), rows, classnames, digests, settings), in_memory=pictures)


def _class_names(rows: Sequence[Row], settings: CfgNode, path: str) -> tuple[str, ...]:
    labels = sorted({row.label for row in rows})
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"{path} has images of {len(labels):,} classes, and must have 2 to {MAX_CLASSES:,}. "
            "Give the folder whose subfolders are the classes, or a table with a label column."
        )
    names = read_name_map(Path(settings.CLASSNAMES), set(labels)) if settings.CLASSNAMES else {}
    classnames = tuple(unicodedata.normalize("NFC", names.get(label, label)) for label in labels)
    check_class_names(classnames)
    if not any(letter.isalpha() for name in classnames for letter in name):
        warn("The class names hold no words, and CLIP reads them. Give readable ones with --classnames FILE.")
    return classnames


def _split(
    root: Path, rows: Sequence[Row], classnames: tuple[str, ...], digests: dict[str, str], settings: CfgNode
) -> Splits:
    labels = sorted({row.label for row in rows})
    # Sorted, so that the order of a table's lines changes neither the split nor the shots.
    rows = _with_parts(sorted(row for row in rows if row.path in digests), settings)
    _check_parts(rows, digests)
    groups = sorted({row.group for row in rows} - {""})
    label_of, group_of = ({name: index for index, name in enumerate(names)} for names in (labels, groups))

    def images(part: str) -> Images:
        own = [row for row in rows if row.part == part]
        listed = Images.of((row.path, label_of[row.label]) for row in own)
        return replace(listed, groups=np.array([group_of[row.group] for row in own], np.int64)) if groups else listed

    train, val, test = map(images, PARTS)
    return Splits(root, classnames, train, val, test, upright=True, groupnames=tuple(groups), is_own=True)


def check_class_names(names: Sequence[str]) -> None:
    """CLIP reads names without case or underscores, so names that differ only in those are one name."""
    seen: dict[str, str] = {}
    for name in names:
        plain = " ".join(name.replace("_", " ").lower().split())
        if not plain:
            raise InputError(f"The class name {name!r} is blank. Give every class a name.")
        if plain in seen:
            raise InputError(f"The classes '{seen[plain]}' and '{name}' read the same to CLIP. Merge or rename them.")
        seen[plain] = name


def _folder_rows(root: Path) -> list[Row]:
    folders = subfolders(root)
    parts = {name: PART_NAMES[name.lower()] for name in folders if name.lower() in PART_NAMES}
    parts = {name: part for name, part in parts.items() if part == "train" or subfolders(root / name)}
    if parts and (others := [name for name in folders if name not in parts]):
        warn(f"{root} is read as {listing(parts)} folders, so {listing(others)} are left out.")
    rows = []
    for name, part in (parts or {"": ""}).items():
        folder = root / name
        if loose := [
            file.name for file in folder.iterdir() if not is_stray(file.name) and file.is_file() and is_image(file)
        ]:
            warn(f"Images in {folder} lie in no class folder, and are left out: {listing(sorted(loose))}")
        for label in subfolders(folder):
            found = [Row(file.relative_to(root).as_posix(), label, part) for file in image_files(folder / label)]
            if not found:
                warn(f"{folder / label} holds no images, and is left out.")
            rows += found
    return rows


def _readable(root: Path, rows: Sequence[Row], *, skip: bool) -> dict[str, str]:
    """Decode every image once, before any training. Returns the digests of those that can be read."""

    def examine(path: str) -> str | InputError:
        try:
            read_image(root / path, upright=True)
        except InputError as error:
            return error
        return file_digest(root / path)

    paths = list(dict.fromkeys(row.path for row in rows))
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        outcomes = dict(zip(paths, progress(pool.map(examine, paths), "Checking images", len(paths)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    if faults := [str(outcome) for outcome in outcomes.values() if isinstance(outcome, InputError)]:
        more = [f"... and {len(faults) - MOST_LISTED:,} more"] * (len(faults) > MOST_LISTED)
        listed = "\n  ".join(["", *faults[:MOST_LISTED], *more])
        if not skip:
            raise InputError(
                f"{len(faults):,} of {len(paths):,} images cannot be read. "
                f"Mend them, or pass --skip-unreadable.{listed}"
            )
        warn(f"Skipping {len(faults):,} unreadable images.{listed}")
    return {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, str)}


def _with_parts(rows: list[Row], settings: CfgNode) -> list[Row]:
    """Hold out of each class the parts that the user did not give. Given parts are never touched."""
    given = {row.part for row in rows}
    if "test" in given:
        return rows
    if settings.TEST_PERCENT + settings.VAL_PERCENT > 1 and settings.TEST_PERCENT != 1:
        raise InputError("DATASET.TEST_PERCENT and DATASET.VAL_PERCENT are shares, and must add up to at most 1.")
    if "val" in given:
        say("There is no test part, so the validation images serve as the test images.")
        return [row._replace(part="test") if row.part == "val" else row for row in rows]
    strata = defaultdict(list)
    for row in rows:
        strata[row.label, row.group].append(row)
    assigned = []
    for stratum, members in strata.items():
        random.Random(f"{settings.SPLIT_SEED} {stratum!a}").shuffle(members)
        spare = len(members) - (settings.TEST_PERCENT < 1)  # one image always stays in train
        tests = min(spare, max(settings.TEST_PERCENT > 0, round(settings.TEST_PERCENT * len(members))))
        vals = min(spare - tests, int(settings.VAL_PERCENT * len(members)))
        parts = ["test"] * tests + ["val"] * vals + ["train"] * (len(members) - tests - vals)
        assigned += [row._replace(part=part) for row, part in zip(members, parts, strict=True)]
    say(
        f"Holding out {settings.TEST_PERCENT:.0%} of each class for testing and {settings.VAL_PERCENT:.0%} for "
        f"validation (DATASET.TEST_PERCENT, VAL_PERCENT; SPLIT_SEED {settings.SPLIT_SEED})"
    )
    return sorted(assigned)


def _check_parts(rows: Sequence[Row], digests: dict[str, str]) -> None:
    labels = {part: {row.label for row in rows if row.part == part} for part in PARTS}
    if labels["train"] and (unseen := sorted((labels["test"] | labels["val"]) - labels["train"])):
        raise InputError(
            f"These classes are in test or val but not in train: {listing(unseen)}. "
            "Add training images for them, or remove them."
        )
    if labels["test"] and (untested := sorted(labels["train"] - labels["test"])):
        warn(f"These classes have no test image, so accuracy says nothing of them: {listing(untested)}")
    copies = defaultdict(list)
    for row in rows:
        copies[digests[row.path]].append(row)
    repeated = [group for group in copies.values() if len(group) > 1]
    faults = {
        "The same image is in train and in test or val, which inflates accuracy": [
            group for group in repeated if {row.part for row in group} > {"train"}
        ],
        "The same image has several labels": [group for group in repeated if len({row.label for row in group}) > 1],
    }
    for fault, groups in faults.items():
        if groups:
            warn(f"{fault}: {listing(' = '.join(row.path for row in group[:3]) for group in groups)}")
