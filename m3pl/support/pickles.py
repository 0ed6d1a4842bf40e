"""Read the lineage's pickles without running code: what a file names is never imported or called."""

from __future__ import annotations

import pickle
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

from clip_patch.weights.files import is_torchscript

_HARMLESS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: torch._utils._rebuild_tensor(*fields[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
}


class Inert:
    """Stands in for every other class and function, and only remembers the state that it is given."""

    state: Any = None

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_: Any) -> None:
        pass

    __setitem__ = __call__ = append = extend = add = _ignore


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A fresh class each time, because a pickle can set attributes on what it is handed.
        return _HARMLESS.get((module, name)) or type("Inert", (Inert,), {})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def load_torch(path: Path) -> Any:
    """Read a ``torch.save`` file. Tensors and plain data come back as they are, all else as `Inert`."""
    with path.open("rb") as file:
        is_pickle = file.read(1) == pickle.PROTO
    # torch.load hands TorchScript and tar archives to loaders that this module does not guard.
    if is_torchscript(path) or not (is_pickle or zipfile.is_zipfile(path)):
        raise pickle.UnpicklingError("not a file written by torch.save")
    return torch.load(path, map_location="cpu", pickle_module=sys.modules[__name__], weights_only=False)
