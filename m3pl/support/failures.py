"""The faults that a user can mend, which are shown without a traceback."""

from __future__ import annotations

from clip_patch.errors import InputError

EXPECTED = (InputError, FloatingPointError, OSError)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        where = f" at {error.filename}" if error.filename else ""
        return f"{error.strerror}{where}. What was saved earlier is whole: mend this, and run the command again."
    return str(error)
