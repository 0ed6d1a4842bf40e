"""The one exception for faults that the user can mend."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path


class InputError(ValueError):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


def unknown_name(kind: str, name: str, valid: Iterable[str], hint: str = "") -> InputError:
    """Return the error for a misspelt name, with the nearest valid one."""
    by_lower = {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0)
    suggestion = f" Did you mean '{by_lower[nearest[0]]}'?" if nearest else ""
    return InputError(f"Unknown {kind} '{name}'.{suggestion} {hint}".strip())


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs."):
            raise InputError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its clone.")


def first_line(error: BaseException) -> str:
    """Another library's complaint, short enough to quote inside a one-line message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
