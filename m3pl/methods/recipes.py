"""Where a method's recipes lie, and which one each protocol uses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from m3pl.config import protocols
from m3pl.config.protocols import Protocol

__all__ = ["Protocol", "Recipe", "Recipes", "protocols"]


class Recipe(NamedTuple):
    name: str  # of a file in configs/trainers/<folder>/
    options: Mapping[str, Any] = {}  # settings on top of it
    variant: str = ""  # a further level in the output folders, where the lineage has one


class Recipes(NamedTuple):
    # From a protocol, the config name of the data set that is trained on, and the shots. None is the default recipe.
    published: Callable[[Protocol, str, int], Recipe | None] = lambda *_: None
    folder: str = ""  # below configs/trainers/, if it is not the class's name
