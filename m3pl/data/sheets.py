"""Rows of cells from CSV, TSV, Excel, JSON and JSON Lines files."""

from __future__ import annotations

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from clip_patch.errors import InputError, first_line
from m3pl.support.storage import as_written, read_bytes, read_json, read_text

MAX_TABLE_BYTES = 512 << 20
DELIMITERS = ",;\t"
SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json")


class Line(NamedTuple):
    number: int
    cells: list[str]


class Sheet(NamedTuple):
    """One way to read a file: with one delimiter, or one worksheet. It yields no empty line."""

    lines: Iterator[Line]
    delimiter: str = ""
    title: str = ""


def read_sheets(path: Path, kind: str) -> list[Sheet]:
    """Every way in which the file might be meant. The caller knows what to look for."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        return _worksheets(path, kind)
    if suffix in (".xls", ".ods", ".numbers", ".parquet", ".arrow"):
        raise InputError(f"The {kind} {path} is in a format that is not read. Save it as CSV or .xlsx.")
    if suffix == ".json":
        return [Sheet(record_lines(read_json(path, kind)))]
    if suffix == ".jsonl":
        return [Sheet(record_lines(_json_lines(path, kind)))]
    return text_sheets(read_text(path, kind, MAX_TABLE_BYTES), path)


def text_sheets(text: str, path: Path) -> list[Sheet]:
    return [Sheet(_delimited(text, mark, path), mark) for mark in DELIMITERS]


def plain(title: str) -> str:
    """A column's title without case, spaces or punctuation."""
    return re.sub("[^a-z]", "", title.lower())


def cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip()


def record_lines(content: Any) -> Iterator[Line]:
    """A list of JSON objects, under a header of their keys. Anything else has no lines."""
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        records = [_flat(record) for record in content]
        titles = list(dict.fromkeys(key for record in records for key in record))
        yield Line(0, titles)
        for number, record in enumerate(records, 1):
            yield Line(number, [cell_text(record.get(title)) for title in titles])


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """Label Studio's full export nests the image under `data`, and the classes under `annotations`."""
    try:
        results = [result for annotation in record["annotations"] for result in annotation["result"]]
        choices = {choice for result in results for choice in result["value"].get("choices", ())}
        return {**record["data"], "label": sorted(choices) or None}
    except (KeyError, TypeError, AttributeError):
        return record


def _json_lines(path: Path, kind: str) -> list[Any]:
    records = []
    for number, line in enumerate(io.StringIO(read_text(path, kind, MAX_TABLE_BYTES), newline=None), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} is not valid JSON ({error}). Mend it, or remove it.") from None
    return records


def _delimited(text: str, delimiter: str, path: Path) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if any(stripped := [as_written(cell.strip()) for cell in cells]):
                yield Line(number, stripped)
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {number} of {path} cannot be read ({error}). Check its quotes.") from None


def _worksheets(path: Path, kind: str) -> list[Sheet]:
    import openpyxl

    content = io.BytesIO(read_bytes(path, kind, MAX_TABLE_BYTES))
    try:
        with zipfile.ZipFile(content) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TABLE_BYTES:
                raise ValueError(f"it unpacks to over {MAX_TABLE_BYTES >> 20} MB")
        sheets = []
        for sheet in openpyxl.load_workbook(content, data_only=True).worksheets:
            rows = enumerate(sheet.iter_rows(values_only=True), 1)
            lines = [Line(number, list(map(cell_text, row))) for number, row in rows]
            sheets.append(Sheet((line for line in lines if any(line.cells)), title=sheet.title))
        return sheets
    except Exception as error:  # the zip, XML and workbook layers share no base class
        raise InputError(f"Cannot read the {kind} {path} ({first_line(error)}). Save it again, or as CSV.") from None
