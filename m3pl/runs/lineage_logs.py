"""Read what a ``log.txt`` of the lineage's, or of ours, says of its run."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Any

from m3pl.runs.files import LOG_FILE

CONFIG_MARK = "** Config **"
RESULT_MARKS = ("=> result",)
FINISH_MARKS = ("Finish training", "Finished training")  # Dassl changed its wording in 0.6.1


def all_logs(folder: Path) -> list[Path]:
    """Oldest first. Dassl writes each further run in a folder to log.txt-<time>."""
    return sorted(path for path in folder.glob(f"{LOG_FILE}*") if re.fullmatch(r"[\d_-]*", path.name[len(LOG_FILE) :]))


def newest_log(folder: Path) -> Path:
    """The newest that has a result, if any has."""
    logs = all_logs(folder) or [folder / LOG_FILE]
    return next((log for log in reversed(logs) if final_accuracy(log) is not None), logs[-1])


def logged_arguments(log: Path) -> dict[str, str]:
    """The command line's, which the lineage prints before the config."""
    lines = [line.rstrip() for line in _lines(log)]
    block = lines[: lines.index(CONFIG_MARK)] if CONFIG_MARK in lines else []
    pairs = (re.fullmatch(r"([a-z_]+): ?(.*)", line) for line in block)
    return {pair[1]: pair[2] for pair in pairs if pair and pair[2] not in ("", "None", "False")}


def logged_value(log: Path, keyword: str, marks: tuple[str, ...]) -> float | None:
    """The last ``* keyword: N%`` that follows one of the marks."""
    pattern, value, marked = (re.compile(rf"\* {re.escape(keyword)}: (\d+\.?\d*(?:[eE][+-]?\d+)?)%"), None, False)
    for line in _lines(log):
        marked = marked or line.strip() in marks
        if marked and (match := pattern.search(line)):
            value = float(match[1])
    return value


def final_accuracy(log: Path) -> float | None:
    """A training log counts only from its end, because validation results come before."""
    marks = FINISH_MARKS if has_trained(log) else RESULT_MARKS
    accuracy = logged_value(log, "accuracy", marks)
    return logged_value(log, "accuracy_avg", marks) if accuracy is None else accuracy


def has_trained(log: Path) -> bool:
    return any(line.startswith("epoch [") for line in _lines(log))


def logged_config(log: Path) -> dict[str, Any]:
    """The config that the log opens with, flat; empty if there is none. yacs prints values unquoted."""
    lines = [line.rstrip() for line in _lines(log)]
    config: dict[str, Any] = {}
    parents: list[str] = []
    for line in lines[lines.index(CONFIG_MARK) + 1 :] if CONFIG_MARK in lines else ():
        if match := re.fullmatch(r"( *)([A-Z][A-Z0-9_]*): ?(.*)", line):
            parents[len(match[1]) // 2 :] = [match[2]]
            config.pop(".".join(parents[:-1]), None)  # a node, which had looked like an empty value
            config[".".join(parents)] = _value(match[3])
        elif config and not line.startswith(" "):
            break
    return config


def _value(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text
    return list(value) if isinstance(value, tuple) else value


def _lines(log: Path) -> list[str]:
    return log.read_text(encoding="utf-8", errors="replace").splitlines() if log.is_file() else []
