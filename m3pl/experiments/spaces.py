"""The settings that a search may try, and the samplers that propose them."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from clip_patch.errors import InputError
from m3pl.config.defaults import TRAINER, Flat
from m3pl.config.parsing import load_list, read_overrides
from m3pl.config.settings import Schema

# Any other key would change which images are scored, or nothing at all.
SEARCHABLE = (
    "TRAINER.", "OPTIM.", "SCHEDULER.", "INPUT.", "DATALOADER.TRAIN_X.", "DATASET.TEMPLATE", "TEST.VIEWS", "TEST.TPT.",
)  # fmt: skip
SIGNIFICANT_DIGITS = 3
ROUND = 4  # trials that Optuna proposes at once. It is fixed, so that a search resumes alike on any devices


class Span(NamedTuple):
    low: float
    high: float
    is_logarithmic: bool = False
    is_whole: bool = False

    def rounded(self, value: float) -> float:
        near = round(value) if self.is_whole else float(f"{value:.{SIGNIFICANT_DIGITS}g}")
        return min(max(near, self.low), self.high)

    def points(self, count: int) -> list[float]:
        spaced = (np.geomspace if self.is_logarithmic else np.linspace)(self.low, self.high, max(count, 2))
        return list(dict.fromkeys(self.rounded(float(value)) for value in spaced))


Space = Mapping[str, Span | list[Any]]  # by config key


def read_space(items: Sequence[str], schema: Schema) -> Space:
    """Each is KEY=A,B,C or KEY=LOW:HIGH or KEY=LOW:HIGH:log."""
    space: dict[str, Span | list[Any]] = {}
    for item in items:
        key, _, text = (part.strip() for part in item.partition("="))
        if not text.strip("[], "):
            raise InputError(f"--space takes KEY=A,B,C or KEY=LOW:HIGH[:log], and '{item}' has no values.")
        if key in space:
            raise InputError(f"--space has {key} twice. Give all its values at once, with commas.")
        space[key] = _dimension(key, text, schema)
        if not key.startswith(SEARCHABLE) or key == TRAINER:
            raise InputError(f"{key} cannot be searched, since all trials must be scored alike. Set it with --opts.")
    return space


def _dimension(key: str, text: str, schema: Schema) -> Span | list[Any]:
    def value(written: Any) -> Any:
        own = read_overrides({key: written}, schema)[key]
        schema[key].check(key, own)
        return list(own) if isinstance(own, tuple) else own

    is_quoted = text.lstrip("[ ").startswith(("'", '"'))
    if key in schema and isinstance(schema[key].default, str) and not is_quoted:  # YAML would misread a prompt's {}
        return list(dict.fromkeys(value(each.strip()) for each in text.strip("[]").split(",") if each.strip()))
    if is_quoted or ":" not in text:
        written = load_list(text, f"--space {key}")
        is_bracketed = len(written) == 1 and isinstance(written[0], list) and written[0]
        takes_lists = key in schema and isinstance(schema[key].default, list | tuple)
        values = list(map(value, written[0] if is_bracketed and not takes_lists else written))
        return [each for place, each in enumerate(values) if each not in values[:place]]
    *ends, scale = (part.strip() for part in (text if text.count(":") > 1 else f"{text}:").split(":"))
    low, high, *_ = map(value, ends)
    is_valid = len(ends) == 2 and scale.lower() in ("", "log") and type(low) in (int, float) and low < high
    if not is_valid or (scale and low <= 0):
        raise InputError(f"Write the range of {key} as LOW:HIGH, or as LOW:HIGH:log with LOW above 0, not '{text}'.")
    return Span(low, high, bool(scale), isinstance(low, int) and not schema[key].fractional)


class Sampler(Protocol):
    """Its proposals follow from the scores alone, so a search resumes by going through its finished trials."""

    def propose(self) -> list[Flat]:
        """Empty once the budget is spent."""

    def learn(self, scores: Sequence[float | None]) -> None:
        """Of the last proposals. None is for one that diverged."""


class Grid:
    """Every point, or where they are too many, a fixed random choice."""

    def __init__(self, space: Space, budget: int) -> None:
        listed = math.prod(len(each) for each in space.values() if isinstance(each, list))
        spans = sum(isinstance(each, Span) for each in space.values())
        count = math.ceil((budget / listed) ** (1 / max(spans, 1)))
        axes = {key: each.points(count) if isinstance(each, Span) else each for key, each in space.items()}
        sizes = [len(values) for values in axes.values()]
        chosen = sorted(random.Random(0).sample(range(math.prod(sizes)), min(budget, math.prod(sizes))))
        self._left = [
            {key: axes[key][index] for key, index in zip(axes, np.unravel_index(number, sizes), strict=True)}
            for number in chosen
        ]

    def propose(self) -> list[Flat]:
        points, self._left = self._left, []
        return points

    def learn(self, scores: Sequence[float | None]) -> None:
        pass


class Optuna:
    """Its tree-structured Parzen estimator, after one round at random."""

    def __init__(self, space: Space, budget: int) -> None:
        try:
            import optuna
        except ImportError:
            raise InputError("--sampler optuna needs Optuna. Install it with: pip install optuna") from None
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=ROUND, constant_liar=True)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._space, self._left, self._asked = space, budget, list[optuna.Trial]()

    def propose(self) -> list[Flat]:
        self._asked = [self._study.ask() for _ in range(min(ROUND, self._left))]
        self._left -= len(self._asked)
        return [{key: _suggest(trial, key, each) for key, each in self._space.items()} for trial in self._asked]

    def learn(self, scores: Sequence[float | None]) -> None:
        for trial, score in zip(self._asked, scores, strict=True):
            self._study.tell(trial, score or 0.0)


def _suggest(trial: Any, key: str, dimension: Span | list[Any]) -> Any:
    if isinstance(dimension, list):
        return dimension[trial.suggest_categorical(key, range(len(dimension)))]
    suggest = trial.suggest_int if dimension.is_whole else trial.suggest_float
    return dimension.rounded(suggest(key, dimension.low, dimension.high, log=dimension.is_logarithmic))
