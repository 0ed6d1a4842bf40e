"""A folder of a user's images: class folders, with or without a split, or images beside their tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from clip_patch.errors import InputError
from m3pl.data import sheets
from m3pl.data.columns import NoHeader, read_table
from m3pl.data.images import SUFFIXES, image_files, is_image, is_stray
from m3pl.data.listing import subfolders
from m3pl.data.rows import PART_NAMES, Row, part_named
from m3pl.data.tables import read_image_table
from m3pl.support.logs import listing, say, warn


def read_folder(root: Path, named: Mapping[str, str], *, is_open: bool = False) -> list[Row]:
    """``named`` holds the titles of any table's columns, by role. Paths start from ``root``."""
    top = _unwrapped(root)
    parts = _part_folders(top)
    classes = [name for name in subfolders(top) if not part_named(name) and _has_images(top / name)]
    if any(named.values()) or not (parts or len(classes) > 1):
        if rows := _from_tables(root, top, named, is_open):
            return rows
        if len(flat := [name for name in subfolders(top) if part_named(name)]) > 1 and not classes and not parts:
            if {name.lower() for name in flat} <= PART_NAMES.keys():
                raise InputError(
                    f"{listing(flat)} in {top} hold no class folders, and no table gives their labels. "
                    "Sort the images into a folder for each class, or give a table to --data."
                )
            warn(f"The classes in {top} are taken to be {listing(flat)}. If those are parts, add class folders.")
    elif tables := [table for table in _tables(top, named) if _names_image_files(table)]:
        warn(f"The classes are taken from the folders in {top}. For the labels in {tables[0]}, give that to --data.")
    if not parts:
        return _split_inside_classes(root, top, _class_rows(root, top, ""))
    if others := [name for name in subfolders(top) if name not in parts]:
        warn(
            f"{top} is read as {listing(parts)} folders, so {listing(others)} are left out. "
            "If those names are classes, list the images in a table."
        )
    return [row for name, part in parts.items() for row in _class_rows(root, _inside(top / name), part)]


def _has_images(folder: Path) -> bool:
    return next(image_files(folder), None) is not None


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks into one folder."""
    names = subfolders(folder)
    is_wrapper = len(names) == 1 and not part_named(names[0]) and subfolders(folder / names[0])
    return _unwrapped(folder / names[0]) if is_wrapper and not _table_files(folder) and not _loose(folder) else folder


def _inside(part: Path) -> Path:
    return part / part.name if subfolders(part) == [part.name] and subfolders(part / part.name) else part


def _part_folders(top: Path) -> dict[str, str]:
    """Those that hold class folders. So a class that is called `train` is none, nor is `freight train`."""
    inside = {name: set(subfolders(_inside(top / name))) for name in subfolders(top) if part_named(name)}

    def is_part(name: str) -> bool:
        shares_classes = any(inside[name] & classes for other, classes in inside.items() if other != name)
        return bool(inside[name]) and (name.lower() in PART_NAMES or shares_classes or len(subfolders(top)) == 1)

    return {name: part_named(name) for name in inside if is_part(name)}


def _loose(folder: Path) -> list[str]:
    return sorted(
        file.name for file in folder.iterdir() if not is_stray(file.name) and file.is_file() and is_image(file)
    )


def _class_rows(root: Path, folder: Path, part: str) -> list[Row]:
    if loose := _loose(folder):
        warn(f"Images in {folder} lie in no class folder, and are left out: {listing(loose)}")
    rows = []
    for label in subfolders(folder):
        found = [Row(file.relative_to(root).as_posix(), label, part) for file in image_files(folder / label)]
        if not found:
            warn(f"{folder / label} holds no images, and is left out.")
        rows += found
    return rows


def _split_inside_classes(root: Path, top: Path, rows: list[Row]) -> list[Row]:
    """As in cat/train and cat/test."""
    depth = len(top.relative_to(root).parts) + 1
    below = ["".join(row.path.split("/")[depth:-1][:1]) for row in rows]
    inside: dict[str, set[str]] = {}
    for row, name in zip(rows, below, strict=True):
        inside.setdefault(row.label, set()).add(name)
    parts = {name: part_named(name) for name in set(below)}
    if len(set(parts.values()) - {""}) > 1:
        if all(parts.values()):
            return [row._replace(part=parts[name]) for row, name in zip(rows, below, strict=True)]
        if any(len({PART_NAMES.get(name.lower()) for name in names} - {None}) > 1 for names in inside.values()):
            stray = next(row.path for row, name in zip(rows, below, strict=True) if not parts[name])
            raise InputError(f"The classes in {top} hold part folders, and {stray} lies in none. Move it into one.")
    shared = set.intersection(*inside.values()) - {""} if len(inside) > 1 else set()
    if len(shared) > 1:
        warn(
            f"The classes are taken to be {listing(inside)}, and each holds the folders {listing(sorted(shared))}. "
            "If those are the classes, call the upper folders train, val and test."
        )
    return rows


def _table_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if file.suffix.lower() in sheets.SUFFIXES and file.is_file())
    return [file for file in files if not is_stray(file.name) and "submission" not in file.name.lower()]


def _tables(folder: Path, named: Mapping[str, str]) -> list[Path]:
    """The files in ``folder`` that have images and their labels. Failing that the faulty ones, to say their faults."""
    sound, faulty = [], []
    for file in _table_files(folder):
        try:
            read_table(file, named)
            sound.append(file)
        except InputError as error:
            faulty += [] if isinstance(error, NoHeader) or file.suffix.lower() == ".json" else [file]
    return sound or faulty


def _names_image_files(table: Path) -> bool:
    try:
        found = read_table(table, {})
    except InputError:
        return False
    return any(Path(line.cells[found.columns["path"]]).suffix.lower() in SUFFIXES for line in found.lines)


def _from_tables(root: Path, top: Path, named: Mapping[str, str], is_open: bool) -> list[Row]:
    """One table, tables named after the parts, or one in each part's folder, as Roboflow and Hugging Face have."""
    tables = {table: part_named(table.stem) for table in _tables(top, named)}
    if not tables:
        tables = {table: part_named(name) for name in subfolders(top) for table in _tables(top / name, named)}
    if len(tables) > 1 and len(set(tables.values()) - {""}) < len(tables):
        raise InputError(f"Several tables could list the images: {listing(tables)}. Give one of them to --data.")
    rows = []
    for table, part in tables.items():
        say(f"Reading the labels from {table}")
        own = read_image_table(table, named, is_open=is_open)
        parts = [row.part for row in own] if any(row.part for row in own) else _parts_by_folder(own, part, len(tables))
        within = table.parent.relative_to(root)
        rows += [row._replace(path=(within / row.path).as_posix(), part=to) for row, to in zip(own, parts, strict=True)]
    return rows


def _parts_by_folder(rows: Sequence[Row], of_table: str, table_count: int) -> list[str]:
    if table_count > 1:
        return [of_table] * len(rows)
    parts = [PART_NAMES.get(row.path.split("/")[0].lower(), "") for row in rows]
    return parts if all(parts) and "train" in parts else [""] * len(rows)
