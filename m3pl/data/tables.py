"""Tables of images, class lists and class-name maps, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from clip_patch.errors import InputError, unknown_name
from m3pl.support.logs import listing, warn
from m3pl.support.storage import read_json, read_text

MAX_TABLE_BYTES = 512 << 20
DELIMITERS = ",;\t"
HEADER_WITHIN_ROWS = 20
PART_NAMES = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "impath", "file", "filename", "image", "img"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
    "group": ("group",),
}


class Row(NamedTuple):
    path: str  # relative to the root, unless it lies elsewhere
    label: str
    part: str  # train, val or test; empty if the user left the split to us
    group: str = ""


def read_image_table(table: Path) -> list[Row]:
    """Read a CSV or TSV of path, label and, optionally, split and group. Paths start from the table's folder."""
    text = read_text(table, "table", MAX_TABLE_BYTES)
    delimiter, header_line, width, columns = _find_header(text, table)
    rows: dict[tuple[str, str], tuple[int, Row]] = {}
    for line, cells in _cells(text, delimiter, table):
        if line <= header_line:
            continue
        where = f"Line {line} of {table}"
        if any(cells[width:]):
            raise InputError(
                f"{where} has more cells than the header. Give one label, quoted if it holds '{delimiter}'."
            )
        value = {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}
        if empty := [name for name, cell in value.items() if not cell]:
            raise InputError(f"{where} has no {empty[0]}. Fill it in, or remove the line.")
        split = value.get("split", "").lower()
        if split and split not in PART_NAMES:
            raise unknown_name("split", split, PART_NAMES, f"({where}.)")
        label, group = (" ".join(value.get(name, "").split()) for name in ("label", "group"))
        row = Row(_locate(table.parent, value["path"]), label, PART_NAMES.get(split, ""), group)
        first_line, first = rows.setdefault((row.path, row.part), (line, row))
        if first.label != row.label:
            raise InputError(
                f"{row.path} has several labels in {table}: '{first.label}' on line {first_line} and "
                f"'{row.label}' on line {line}. Keep one label an image."
            )
        if first_line != line:
            warn(f"{where} repeats line {first_line}, and is skipped.")
    _refuse_joined_labels(table, {row.label: line for line, row in rows.values()})
    return [row for _, row in rows.values()]


def read_class_list(path: Path) -> list[str]:
    """One class name a line."""
    lines = read_text(path, "class list", MAX_TABLE_BYTES).splitlines()
    return [name for line in lines if (name := line.strip().strip(DELIMITERS).strip('"').strip())]


def read_name_map(path: Path, labels: Collection[str]) -> dict[str, str]:
    """Readable names for folder names or labels: two columns, ``label name`` lines, or a JSON object."""
    if path.suffix.lower() == ".json":
        content = read_json(path, "class-name file")
        readings = [list(content.items()) if isinstance(content, dict) else []]
    else:
        text = read_text(path, "class-name file", MAX_TABLE_BYTES)
        readings = []
        for mark in DELIMITERS:
            rows = {line: [cell for cell in cells if cell] for line, cells in _cells(text, mark, path)}
            if wide := [
                line for line, cells in rows.items() if len(cells) > 2 and any(cell in labels for cell in cells[:2])
            ]:
                raise InputError(f"Line {wide[0]} of {path} has more than a label and a name. Keep two columns.")
            pairs = [(cells[0], cells[1]) for cells in rows.values() if len(cells) == 2]
            readings += [pairs, [(second, first) for first, second in pairs]]
        readings.insert(0, re.findall(r"^\s*(\S+) +([^\s,;].*)", text, re.MULTILINE))
    pairs = max(([pair for pair in reading if pair[0] in labels] for reading in readings), key=len)
    names: dict[str, str] = {}
    for label, name in pairs:
        name = " ".join(str(name).split())
        if names.setdefault(label, name) != name:
            raise InputError(f"{path} gives '{label}' two names, '{names[label]}' and '{name}'. Keep one.")
    if not names:
        raise InputError(f"{path} names none of the classes. Write lines such as: {min(labels)},golden retriever")
    if unnamed := sorted(set(labels) - set(names)):
        warn(f"{path} has no name for {listing(unnamed)}, which stay as they are.")
    return names


def _cells(text: str, delimiter: str, table: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line number."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} of {table} cannot be read ({error}). Check its quotes.") from None


def _find_header(text: str, table: Path) -> tuple[str, int, int, dict[str, int]]:
    """The delimiter, the header's line and width, and the index of each known column."""
    tops = {mark: list(itertools.islice(_cells(text, mark, table), HEADER_WITHIN_ROWS)) for mark in DELIMITERS}
    for delimiter, top in tops.items():
        for line, cells in top:
            plain = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            found = {
                name: [index for index, cell in enumerate(plain) if cell in ((name,) if name in plain else aliases)]
                for name, aliases in _COLUMNS.items()
            }
            if not (found["path"] and found["label"]):
                continue
            for name, indices in found.items():
                if len(indices) > 1:
                    titles = " and ".join(f"'{cells[index]}'" for index in indices)
                    raise InputError(f"In {table}, {titles} could each be the {name}. Name one of them '{name}'.")
            return (delimiter, line, len(cells), {name: indices[0] for name, indices in found.items() if indices})
    raise InputError(
        f"{table} has no header with a path and a label column. Add the line 'path,label' or 'path,label,split'."
    )


def _locate(root: Path, written: str) -> str:
    """Allow for Windows separators, and for accents that macOS composes differently."""
    forward = written.replace("\\", "/")
    spellings = [written, forward, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)]
    path = root / next((spelling for spelling in spellings if _exists(root / spelling)), forward)
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # a name too long for the file system
        return False


def _refuse_joined_labels(table: Path, line_of: dict[str, int]) -> None:
    for label, line in line_of.items():
        pieces = [piece.strip() for piece in re.split("[|;,+]", label)]
        if len(pieces) > 1 and all(piece in line_of for piece in pieces):
            raise InputError(f"Line {line} of {table} has several labels, '{label}'. Keep one label an image.")
