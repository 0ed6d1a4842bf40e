"""A table of images and labels, as people, spreadsheets and labelling tools save it."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from clip_patch.errors import InputError, unknown_name
from m3pl.data.columns import NO_COLUMN, Table, read_table
from m3pl.data.images import SUFFIXES
from m3pl.data.locating import locate
from m3pl.data.rows import NO_LABEL, PART_NAMES, UNLABELLED, Row
from m3pl.data.sheets import Line, cell_text
from m3pl.support.logs import listing, say, warn

_ONE_LABEL = "Keep one label an image, or use `m3pl fit`, which takes several."
_JOINERS = "|;,+"


def read_image_table(
    path: Path, named: Mapping[str, str] = {}, root: Path | None = None, *, is_open: bool = False
) -> list[Row]:
    """``named`` holds the titles of columns by role, and paths start from ``root``, or else the table's folder."""
    table = read_table(path, named)
    if is_open:
        return locate(open_rows(table, str(path)), root or path.parent, path)
    written = [_only_row(table, line, f"Line {line.number} of {path}") for line in table.lines]
    _check_joined_labels(path, written, table.lines)
    _without_repeats(path, written, table.lines, warns=False)  # a fault in the table comes before a missing image
    return _without_repeats(path, locate(written, root or path.parent, path), table.lines, warns=True)


def open_rows(table: Table, source: str) -> list[Row]:
    """A row for each label of each line. A line may have several labels, or none."""
    read = [_row(table, line, f"Line {line.number} of {source}") for line in table.lines]
    columns = table.one_hot or [table.columns["label"]]
    cells = ["".join(line.cells[index] for index in columns) for line in table.lines]
    is_listed = [bool(table.one_hot) or _labels(cell) != [cell] for cell in cells]  # then each label is meant whole
    written = (labels for (_, labels), listed in zip(read, is_listed, strict=True) if not listed)
    joiner = _joiner({label for labels in written for label in labels}, source)
    is_marked = table.one_hot and any(len(labels) > 1 for _, labels in read)  # then a line of zeros means something
    rows = []
    for (row, labels), cell, listed in zip(read, cells, is_listed, strict=True):
        pieces = [piece.strip() for piece in "".join(labels).split(joiner)] if joiner and not listed else labels
        shows_none = (is_marked and cell) or cell == "[]"
        own = list(filter(None, pieces)) or [NO_LABEL if shows_none else UNLABELLED]
        rows += [row._replace(label=label) for label in own]
    return rows


def _joiner(labels: set[str], source: str) -> str:
    """What stands between the labels in one cell. A class's name may hold a comma, so a piece must also occur alone."""
    doubtful = []
    for mark in (*_JOINERS, " "):
        joined = [[piece.strip() for piece in label.split(mark)] for label in sorted(labels) if mark in label]
        joined = [pieces for pieces in joined if mark != "+" or all(pieces)]  # as in C++
        alone = [[piece in labels for piece in pieces] for pieces in joined]
        pieces = [piece for own in joined for piece in set(own)]
        repeats = len(set(pieces)) < len(pieces)
        if joined and (mark == "|" or (mark == ";" and repeats) or (mark != " " and any(map(any, alone)))):
            say(f"The labels in {source} are split at '{mark}'")
            return mark
        if (repeats and mark != " ") or any(map(all, alone)):
            doubtful.append(mark)
    if doubtful:
        warn(f"The labels in {source} may be several, joined by '{doubtful[0]}', and are taken whole. If so, use '|'.")
    return ""


def _only_row(table: Table, line: Line, where: str) -> Row:
    row, labels = _row(table, line, where)
    if len(labels) > 1:
        raise InputError(f"{where} has several labels: {listing(labels)}. {_ONE_LABEL}")
    if not labels:
        raise InputError(f"{where} has no label. Fill it in, or remove the line.")
    return row._replace(label=labels[0])


def _row(table: Table, line: Line, where: str) -> tuple[Row, list[str]]:
    """The row without a label, and its labels."""
    _refuse_swallowed_lines(table, line, where)
    if any(line.cells[len(table.titles) :]):
        quoting = f", quoted if it holds '{table.delimiter}'" if table.delimiter else ""
        raise InputError(f"{where} has more cells than the header. Give one label{quoting}.")
    value = {role: line.cells[index] for role, index in table.columns.items()}
    written = table.marked(line) if table.one_hot else _labels(value.pop("label"))
    labels = [" ".join(label.split()) for label in written if label]
    if empty := [role for role, cell in value.items() if not cell and (labels or role == "path")]:
        raise InputError(f"{where} has no {empty[0]}. Fill it in, or remove the line.")
    part = table.part(value["split"]) if "split" in value else ""
    if value.get("split") and not part:
        hint = f"({where}.) To ignore that column, pass --split-column {NO_COLUMN}."
        raise unknown_name("split", value["split"], PART_NAMES, hint)
    return Row(value["path"], UNLABELLED, part, " ".join(value.get("group", "").split())), labels


def _labels(cell: str) -> list[str]:
    """Labelling tools write a JSON list, also for one label, and pandas writes Python's."""
    try:
        parse = ast.literal_eval if cell.startswith("['") else json.loads
        content = parse(cell) if cell.startswith(("[", "{")) else None
    except (ValueError, SyntaxError, TypeError, RecursionError):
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
        pieces = [piece.strip() for piece in re.split(f"[{_JOINERS}]", label)]
        if len(pieces) > 1 and all(piece in labels for piece in pieces):
            raise InputError(f"Line {first_of[label]} of {path} has several labels, '{label}'. {_ONE_LABEL}")
        is_joined = len(pieces) > 1 and ("|" in label or any(piece in labels for piece in pieces))
        if is_joined or (" " in label and all(word in labels for word in label.split())):
            doubtful.append(f"'{label}' (line {first_of[label]})")
    if doubtful:
        warn(f"In {path}, these look like several labels, and are each taken as one class: {listing(doubtful)}")
