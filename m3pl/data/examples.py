"""Images with any number of labels each: from what --data takes, from lists, or from other libraries' data sets."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from yacs.config import CfgNode

from clip_patch.errors import InputError
from m3pl.config.defaults import CORE, to_node
from m3pl.config.settings import defaults_of
from m3pl.data import sheets
from m3pl.data.columns import image_column, table_of
from m3pl.data.images import image_files
from m3pl.data.own import own_root, read_rows, titles_by_role
from m3pl.data.pictures import is_one_picture
from m3pl.data.rows import NO_LABEL, UNLABELLED, Row, part_named
from m3pl.data.sheets import Line, cell_text
from m3pl.data.tables import open_rows


class Lazy(NamedTuple):
    """An image that its data set gives only when it is needed, so that no more than a batch is in memory."""

    get: Callable[[int], Any]
    row: int


@dataclass(frozen=True)
class Example:
    source: Any
    name: str  # for messages
    labels: tuple[str, ...] | None = None  # None if nobody has labelled it; empty if it shows none of the classes
    is_test: bool = False

    @property
    def picture(self) -> Any:
        return self.source.get(self.source.row) if isinstance(self.source, Lazy) else self.source


@dataclass
class _Columns:
    """A pandas frame or a Hugging Face data set."""

    titles: list[str]
    count: int
    column: Callable[[str], Iterable[Any]]
    cell: Callable[[str, int], Any]
    names: dict[str, Sequence[str]] = field(default_factory=dict)  # of the numbers in a column of labels


def read_examples(images: Any, labels: Any, settings: CfgNode) -> list[Example]:
    """``settings`` is the DATASET node. ``labels`` may be the title of a column."""
    named = titles_by_role(settings) | ({"label": labels} if isinstance(labels, str) else {})
    if labels is not None and not (isinstance(labels, str) and (_columns(images) or _is_path(images))):
        return _paired(unlabelled_examples(images), labels)
    if _is_path(images):
        settings = settings.clone()
        settings.update(PATH=os.path.expanduser(images), LABEL_COLUMN=named["label"])
        root = own_root(settings)
        return _gathered(sorted(read_rows(settings, is_open=True)), lambda path: (root / path, str(root / path)))
    if isinstance(images, Mapping) and images and all(map(_columns, images.values())):  # a data set for each part
        parts = ((part_named(str(name)), read_examples(each, labels, settings)) for name, each in images.items())
        return [replace(one, is_test=part == "test") for part, some in parts for one in some]
    if table := _columns(images):
        return _from_columns(table, named, Path(settings.IMAGE_FOLDER))
    return _from_pairs(images)


def unlabelled_examples(images: Any, called: str = "item") -> list[Example]:
    each = enumerate(sources(images))
    return [Example(source, str(source) if _is_path(source) else f"{called} {row}") for row, source in each]


def pictures(images: Any) -> Iterator[Any]:
    """One at a time."""
    return (Example(source, "").picture for source in sources(images))


def sources(images: Any) -> Iterator[Any]:
    """Each image in its order, without its labels. A folder's come sorted by path."""
    if table := _columns(images):
        title = image_column(table.titles, {})
        yield from (Lazy(lambda row: table.cell(title, row), row) for row in range(table.count))
    elif _is_path(images) and Path(images).suffix.lower() in sheets.SUFFIXES:
        settings = to_node(defaults_of(CORE) | {"DATASET.PATH": os.path.expanduser(images)}).DATASET
        yield from dict.fromkeys(own_root(settings) / row.path for row in read_rows(settings, is_open=True))
    elif hasattr(images, "samples") and hasattr(images, "classes"):  # torchvision's ImageFolder
        yield from (path for path, _ in images.samples)
    elif hasattr(images, "__getitem__") and not isinstance(images, Iterable | os.PathLike):  # a PyTorch data set
        yield from (Lazy(lambda row: _first(images[row]), row) for row in range(len(images)))
    else:
        if not is_one_picture(images) and not isinstance(images, Iterable):
            raise InputError(f"Give the images as a folder, a list or a data set, not as {type(images).__name__}.")
        for item in [images] if is_one_picture(images) else images:
            is_folder = _is_path(item) and os.path.isdir(os.path.expanduser(item))
            yield from image_files(Path(item).expanduser()) if is_folder else [_first(item)]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _first(item: Any) -> Any:
    return item[0] if isinstance(item, tuple) and len(item) == 2 else item


def _paired(examples: Sequence[Example], labels: Any) -> list[Example]:
    if isinstance(labels, str | Mapping) or not isinstance(labels, Iterable) or _columns(labels):
        raise InputError(f"Give the labels as a list with an entry for each image, not as {type(labels).__name__}.")
    each = list(map(label_names, labels))
    if len(each) != len(examples):
        raise InputError(f"There are {len(examples):,} images and {len(each):,} labels. Give one for each, or None.")
    return _checked([replace(example, labels=own) for example, own in zip(examples, each, strict=True)])


def _checked(examples: list[Example]) -> list[Example]:
    labelled = [example.labels for example in examples if example.labels]
    marks = {label.lower() for own in labelled for label in own}
    if marks and marks <= {"0", "1", "true", "false"} and any(len(own) > 1 for own in labelled):
        raise InputError("The labels look like rows of 0 and 1. Give each image's class names, such as ['cat', 'dog'].")
    return [replace(example, labels=example.labels and tuple(dict.fromkeys(example.labels))) for example in examples]


def label_names(value: Any, names: Sequence[str] = ()) -> tuple[str, ...] | None:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic | Tensor) else value
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(label for one in sorted(value, key=str) for label in label_names(one, names) or ())
    if names and isinstance(value, int):
        return (names[value],) if 0 <= value < len(names) else None  # Hugging Face writes -1 for no label
    is_missing = str(value) in ("<NA>", "nan") and not isinstance(value, str)
    text = "" if is_missing else unicodedata.normalize("NFC", " ".join(cell_text(value).split()))
    return (text,) if text else None


def _from_pairs(images: Any) -> list[Example]:
    if not (isinstance(images, Iterable) or hasattr(images, "__getitem__")) or isinstance(images, Mapping):
        raise InputError(f"Give a folder, a table, a data set, or images and labels, not {type(images).__name__}.")
    whole = getattr(images, "dataset", images)  # of a Subset
    names = getattr(whole, "classes", None) or getattr(whole, "categories", ())
    images = list(images) if isinstance(images, Iterator) else images
    labels = []
    for item in getattr(images, "samples", images):
        if not (isinstance(item, tuple) and len(item) == 2):
            raise InputError("The images have no labels. Call fit(images, labels), or give a folder of class folders.")
        labels.append(label_names(item[1], names))
    return _paired(unlabelled_examples(images), labels)


def _columns(images: Any) -> _Columns | None:
    if hasattr(images, "iloc") and hasattr(images, "columns"):
        frame = images.rename(columns=str)
        return _Columns(list(frame.columns), len(frame), frame.get, lambda title, row: frame[title].iloc[row])
    if hasattr(images, "num_rows") and hasattr(images, "features"):
        kinds = {title: getattr(kind, "feature", kind) for title, kind in images.features.items()}
        names = {title: kind.names for title, kind in kinds.items() if hasattr(kind, "names")}
        return _Columns(list(kinds), len(images), images.__getitem__, lambda title, row: images[row][title], names)
    return None


def _from_columns(table: _Columns, named: Mapping[str, str], folder: Path) -> list[Example]:
    """As a table in a file is read, with each row's number in the place of its path."""
    of_images = image_column(table.titles, named)

    def text(title: str, value: Any) -> str:
        if isinstance(value, dict | bytes) or hasattr(value, "getpixel"):
            return ""
        labels = label_names(value, table.names.get(title, ()))
        is_list = isinstance(value, list | tuple | set) or getattr(value, "ndim", 0) > 0
        return cell_text(list(labels or ())) if is_list else "".join(labels or ())

    def picture(row: int) -> Any:
        cell = table.cell(of_images, row)
        return folder / cell if _is_path(cell) else cell

    cells = [
        map(str, range(table.count)) if title == of_images else [text(title, value) for value in table.column(title)]
        for title in table.titles
    ]
    lines = [Line(row, list(own)) for row, own in enumerate(zip(*cells, strict=True))]
    rows = open_rows(table_of("the data frame", table.titles, lines, named), "the data frame")
    has_paths = table.count and _is_path(table.cell(of_images, 0))
    if has_paths:  # an image may then have a row for each of its labels
        return _gathered([row._replace(path=str(picture(int(row.path)))) for row in rows], lambda path: (path, path))
    return _gathered(rows, lambda row: (Lazy(picture, int(row)), f"item {row}"))


def _gathered(rows: Iterable[Row], find: Callable[[str], tuple[Any, str]]) -> list[Example]:
    """One example for all of an image's rows."""
    labels: dict[tuple[str, bool], list[str]] = {}
    for row in rows:
        labels.setdefault((row.path, row.part == "test"), []).append(unicodedata.normalize("NFC", row.label))
    examples = []
    for (path, is_test), own in labels.items():
        named = tuple(sorted(set(own) - {UNLABELLED, NO_LABEL}))
        examples.append(Example(*find(path), named if named or NO_LABEL in own else None, is_test))
    return _checked(examples)
