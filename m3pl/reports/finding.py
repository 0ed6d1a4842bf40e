"""Find the runs under some folders, ours and the lineage's, finished or not."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from clip_patch.errors import InputError
from m3pl.reports.lineage import in_layout, read_log, recipe_in
from m3pl.reports.records import Record, read_record
from m3pl.runs.files import CONFIG_FILE, ERROR_FILE, LOG_FILE, RESULTS_FILE
from m3pl.runs.lineage_logs import all_logs


def find_records(folders: Sequence[Path]) -> tuple[list[Record], list[str]]:
    """The records, and notes on what could not be placed."""
    records, notes, seen = list[Record](), list[str](), set[str]()
    for top in folders:
        for folder in _run_folders(top, seen):
            try:
                records += _read(folder, top, notes)
            except InputError as error:
                notes.append(f"Left out: {error}")
    # Own images keep one name, wherever they lay.
    name_of = {record.data_sha256: record.dataset for record in reversed(records) if record.data_sha256}
    return [replace(record, dataset=name_of.get(record.data_sha256, record.dataset)) for record in records], notes


def _run_folders(top: Path, seen: set[str]) -> Iterator[Path]:
    if not top.is_dir():
        raise InputError(f"{top} is not a folder. Give the output folder of some runs, such as ./output.")
    for folder, children, files in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        children[:] = [] if real in seen else sorted(child for child in children if not child.startswith("."))
        if real not in seen and any(name in (RESULTS_FILE, ERROR_FILE) or name.startswith(LOG_FILE) for name in files):
            yield Path(folder)
        seen.add(real)


def _read(folder: Path, top: Path, notes: list[str]) -> list[Record]:
    is_ours = (folder / CONFIG_FILE).exists()
    problem = "it has not finished" if is_ours else ""
    if (folder / RESULTS_FILE).exists():
        try:
            return [read_record(folder, recipe_in(in_layout(folder)))]
        except (InputError, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            damage = str(error) if isinstance(error, InputError) else f"its {RESULTS_FILE} is damaged"
            problem = damage if is_ours or not all_logs(folder) else ""  # a fork may have a file of that name too
    elif (folder / ERROR_FILE).exists():
        problem = (folder / ERROR_FILE).read_text(errors="replace").partition("\n")[0]
    if problem and not in_layout(folder):
        raise InputError(f"{folder} has no result: {problem.rstrip('.')}.")

    logs, newest = all_logs(folder) or [folder / LOG_FILE], dict[object, tuple[Path, Record]]()
    for log in logs:
        try:
            record = read_log(log, top, problem, notes)
        except InputError as error:
            notes.append(f"Left out: {error}")
            continue
        run = record.kind, record.dataset, record.trainer, record.shots, record.seed
        if record.accuracy is not None or run not in newest or newest[run][1].accuracy is None:
            newest[run] = log, record
    finished = [log.name for log, record in newest.values() if record.accuracy is not None]
    if len(logs) > 1 and finished:
        notes.append(
            f"{folder} has {len(logs)} logs. Of each run the newest that finished is used: {', '.join(finished)}"
        )
    return [record for _, record in newest.values() if record.accuracy is not None or not finished]
