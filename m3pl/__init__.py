"""Prompt learning for CLIP and SigLIP: M³PL and its baselines."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from clip_patch.errors import InputError
from m3pl.api.request import RunRequest
from m3pl.support.installation import HOME, VERSION

__version__ = VERSION
__all__ = ["InputError", "RunRequest", "load", "train"]

if str(HOME) not in __path__:  # a checkout, whose trainers/ and datasets/ become m3pl.trainers and m3pl.datasets
    __path__.append(str(HOME))

if TYPE_CHECKING:
    from m3pl.api.classifier import load
    from m3pl.api.train import train

_HOMES = {"load": "m3pl.api.classifier", "train": "m3pl.api.train"}


def __getattr__(name: str) -> Any:
    """Import PyTorch on first use, so that `m3pl --help` answers at once."""
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name == "dassl":
        return importlib.import_module("m3pl.dassl")
    raise AttributeError(f"module 'm3pl' has no attribute '{name}'")
