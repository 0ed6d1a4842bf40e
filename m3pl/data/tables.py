"""A table of images and labels, as people, spreadsheets and labelling tools save it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from clip_patch.errors import InputError, unknown_name
from m3pl.data.columns import NO_COLUMN, Table, read_table
from m3pl.data.images import SUFFIXES
from m3pl.data.locating import locate
from m3pl.data.rows import PART_NAMES, Row
from m3pl.data.sheets import Line, cell_text
from m3pl.support.logs import listing, warn

_ONE_LABEL = "Keep one label an image."


def read_image_table(path: Path, named: Mapping[str, str] = {}, root: Path | None = None) -> list[Row]:
    """``named`` holds the titles of columns by role, and paths start from ``root``, or else the table's folder."""
    table = read_table(path, named)
    written = [_row(table, line, f"Line {line.number} of {path}") for line in table.lines]
    _check_joined_labels(path, written, table.lines)
    _without_repeats(path, written, table.lines, warns=False)  # a fault in the table comes before a missing image
    return _without_repeats(path, locate(written, root or path.parent, path), table.lines, warns=True)


def _row(table: Table, line: Line, where: str) -> Row:
    _refuse_swallowed_lines(table, line, where)
    if any(line.cells[len(table.titles) :]):
        quoting = f", quoted if it holds '{table.delimiter}'" if table.delimiter else ""
        raise InputError(f"{where} has more cells than the header. Give one label{quoting}.")
    value = {role: line.cells[index] for role, index in table.columns.items()}
    labels = table.marked(line) if table.one_hot else _labels(value["label"])
    if len(labels) > 1:
        raise InputError(f"{where} has several labels: {listing(labels)}. {_ONE_LABEL}")
    value["label"] = "".join(labels)
    if empty := [role for role, cell in value.items() if not cell]:
        raise InputError(f"{where} has no {empty[0]}. Fill it in, or remove the line.")
    part = table.part(value["split"]) if "split" in value else ""
    if "split" in value and not part:
        hint = f"({where}.) To ignore that column, pass --split-column {NO_COLUMN}."
        raise unknown_name("split", value["split"], PART_NAMES, hint)
    label, group = (" ".join(value.get(role, "").split()) for role in ("label", "group"))
    return Row(value["path"], label, part, group)


def _labels(cell: str) -> list[str]:
    """Labelling tools write a JSON list, also for one label."""
    try:
        content = json.loads(cell) if cell.startswith(("[", "{")) else None
    except (ValueError, RecursionError):
        return [cell]
    content = content.get("choices") if isinstance(content, dict) else content
    return list(map(cell_text, content)) if isinstance(content, list) else [cell]


def _refuse_swallowed_lines(table: Table, line: Line, where: str) -> None:
    """A quote that is never closed takes the following lines into its cell."""
    column, width = table.columns["path"], len(table.titles)
    has_suffix = Path(line.cells[column]).suffix.lower() in SUFFIXES
    for index, cell in enumerate(line.cells if table.delimiter else ()):
        for text in cell.split("\n")[1:]:
            cells = [each.strip(' "') for each in text.split(table.delimiter)]
            names_image = column < len(cells) and Path(cells[column]).suffix.lower() in SUFFIXES
            if index == column or names_image or (not has_suffix and len(cells) > 1 and len(cells) >= width - 1):
                raise InputError(
                    f"{where} opens a quote that is not closed, and takes in the lines after it. Close it."
                )


def _without_repeats(path: Path, rows: Sequence[Row], lines: Sequence[Line], *, warns: bool) -> list[Row]:
    first_of: dict[tuple[str, str], tuple[int, Row]] = {}
    repeats = []
    for row, (number, _) in zip(rows, lines, strict=True):
        first_number, first = first_of.setdefault((row.path, row.part), (number, row))
        if first.label != row.label:
            raise InputError(
                f"{row.path} has several labels in {path}: '{first.label}' on line {first_number} and "
                f"'{row.label}' on line {number}. {_ONE_LABEL}"
            )
        repeats += [f"line {number} repeats line {first_number}"] if first_number != number else []
    if repeats and warns:
        warn(f"In {path}, {listing(repeats)}. Each image is taken once.")
    return [row for _, row in first_of.values()]


def _check_joined_labels(path: Path, rows: Sequence[Row], lines: Sequence[Line]) -> None:
    """A label that is also its image's folder is meant as it is."""
    labels, doubtful = {row.label for row in rows}, []
    first_of = {row.label: line.number for row, line in zip(rows[::-1], lines[::-1], strict=True)}
    folders = {row.label for row in rows if row.label in row.path.replace("\\", "/").split("/")}
    for label in sorted(labels - folders):
        pieces = [piece.strip() for piece in re.split("[|;,+]", label)]
        if len(pieces) > 1 and all(piece in labels for piece in pieces):
            raise InputError(f"Line {first_of[label]} of {path} has several labels, '{label}'. {_ONE_LABEL}")
        is_joined = len(pieces) > 1 and ("|" in label or any(piece in labels for piece in pieces))
        if is_joined or (" " in label and all(word in labels for word in label.split())):
            doubtful.append(f"'{label}' (line {first_of[label]})")
    if doubtful:
        warn(f"In {path}, these look like several labels, and are each taken as one class: {listing(doubtful)}")
