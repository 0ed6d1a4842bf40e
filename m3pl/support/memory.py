"""How much more memory this process may take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIPS, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name, which version 2 leaves empty: the limit's file, and the use that cannot be reclaimed.
_ACCOUNTS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def free_memory() -> int:
    """In bytes. Slurm and containers set their limits through control groups."""
    return max(0, min([psutil.virtual_memory().available, *_left_in_control_groups()]))


def _left_in_control_groups() -> Iterator[int]:
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, group = line.split(":", 2)
        for level in (Path(group), *Path(group).parents) if controller in _ACCOUNTS else ():
            folder, (limit, use) = CONTROL_GROUPS / controller / level.relative_to("/"), _ACCOUNTS[controller]
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit is set here
                used = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int(used[use])
