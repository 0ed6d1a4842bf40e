"""Messages, which go to the logger ``m3pl`` and to the run's log.txt, and progress bars."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TypeVar

from tqdm import tqdm

T = TypeVar("T")
LOGGER = logging.getLogger("m3pl")
NOTICE = 25  # for what a sweep still shows of each run


class _PassOn(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if LOGGER.isEnabledFor(record.levelno):
            LOGGER.handle(record)


# A run's log.txt gets every line, whatever the application has set for logging.
_EVERY_LINE = logging.getLogger("m3pl.run")
_EVERY_LINE.addHandler(_PassOn())
_EVERY_LINE.propagate = False


def say(text: str, level: int = logging.INFO) -> None:
    _EVERY_LINE.handle(_EVERY_LINE.makeRecord(_EVERY_LINE.name, level, "", 0, text, (), None))


def warn(text: str) -> None:
    say(f"Warning: {text}", logging.WARNING)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Show a bar on a terminal or in a notebook, and nothing elsewhere."""
    unless_seen = False if "ipykernel" in sys.modules else None
    yield from tqdm(items, desc=label, total=total, leave=False, disable=unless_seen, dynamic_ncols=True)


def listing(names: Iterable[object], most: int = 5) -> str:
    """``a, b, c and 4 more``"""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def printable(text: str) -> str:
    """A file's name may hold bytes that are no text."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def at_level(level: int) -> Iterator[None]:
    before = LOGGER.level
    LOGGER.setLevel(level)
    try:
        yield
    finally:
        LOGGER.setLevel(before)


class RunLog(logging.Handler):
    """What is said before the file is known reaches it too."""

    def __init__(self) -> None:
        super().__init__()
        self._file: IO[str] = io.StringIO()

    def append_to(self, path: Path) -> None:
        earlier = self._file
        self._file = path.open("a", encoding="utf-8", errors="backslashreplace")
        earlier.seek(0)
        self.write(earlier.read())

    def write(self, text: str) -> None:
        self._file.write(text)
        self._file.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.write(record.getMessage() + "\n")

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def recorded() -> Iterator[RunLog]:
    with closing(RunLog()) as log:
        _EVERY_LINE.addHandler(log)
        try:
            yield log
        finally:
            _EVERY_LINE.removeHandler(log)
