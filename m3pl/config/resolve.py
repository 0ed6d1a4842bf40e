"""Combine defaults, a saved model's settings, files, flags and pairs into one config."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yacs.config import CfgNode

from clip_patch.spec import Spec
from clip_patch.weights.sources import POCKET, SIGLIP, local_path
from m3pl import CONFIGS
from m3pl.config.defaults import BACKBONE, INCIDENTAL, Flat, method_keys, to_node
from m3pl.config.parsing import config_path, read_pairs, read_yaml
from m3pl.console import listing, say, warn
from m3pl.methods import Method
from m3pl.registry import METHODS

_PATH_KEYS = (
    "DATASET.ROOT",
    "DATASET.PATH",
    "DATASET.CLASSNAMES",
    "DATASET.SHOTS_FILE",
    "MODEL.INIT_WEIGHTS",
    "DISTILL.TEACHER",
)
UNLABELLED = "DATASET.UNLABELLED"
FEWEST_STEPS, MOST_STEPS, WARMUP_SHARE = 150, 5000, 0.2


@dataclass
class Layers:
    """Settings in rising order of strength. What the user wrote outranks everything inferred."""

    defaults: Flat
    written: list[Flat]  # data set file, trainer file, flags, pairs
    recipe: Flat = field(default_factory=dict)  # the method's own, without --config-file
    saved: Flat = field(default_factory=dict)  # a saved model's settings
    adjusted: Flat = field(default_factory=dict)  # weaker settings, changed to suit stronger ones

    @classmethod
    def read(cls, defaults: Flat, dataset_file: str, trainer_file: str, flags: Flat, pairs: Sequence[str]) -> Layers:
        files = [read_yaml(config_path(name), defaults) if name else {} for name in (dataset_file, trainer_file)]
        if trainer_file:
            files[1].setdefault("RECIPE", Path(trainer_file).stem)
        return cls(defaults, [*files, flags, read_pairs(pairs, defaults)])

    def flat(self) -> Flat:
        merged = self.defaults | self.recipe | self.saved
        for layer in self.written:
            merged |= layer
        merged |= self.adjusted
        merged |= {key: os.path.abspath(os.path.expanduser(merged[key])) for key in _PATH_KEYS if merged[key]}
        if merged[BACKBONE] not in (POCKET, SIGLIP, "") and local_path(merged[BACKBONE]).exists():
            merged[BACKBONE] = str(local_path(merged[BACKBONE]).absolute())
        if merged[UNLABELLED] and (folder := Path(merged[UNLABELLED]).expanduser()).is_dir():
            merged[UNLABELLED] = os.path.abspath(folder)
        return merged

    def node(self) -> CfgNode:
        return to_node(self.flat())

    def strength(self, key: str) -> int:
        """0 if the user did not write the key, else 1 to 4 for the strongest layer that has it."""
        return max((rank for rank, layer in enumerate(self.written, 1) if key in layer), default=0)

    def use_own_recipe(self, method: type[Method], name: str = "") -> None:
        """Without --config-file: the method's pocket recipe for the pocket model, else its usual one."""
        names = [POCKET] * (self.flat()[BACKBONE] == POCKET) + [name or method.default_recipe]
        files = [CONFIGS / method.recipe_file(name) for name in names]
        path = next((file for file in files if file.exists()), CONFIGS / "trainers/default.yaml")
        recipe = read_yaml(path, self.defaults) | {"RECIPE": path.stem}
        self.recipe = {key: value for key, value in recipe.items() if key not in _FOLLOWS_BACKBONE}

    def inherit(self, saved: Flat, *, whole: bool) -> None:
        """Take the method and backbone of a saved model; with ``whole``, how it was trained as well."""
        names_data = self.strength("DATASET.NAME") or self.strength("DATASET.PATH")
        for key, value in saved.items():
            if key == f"{UNLABELLED}_OVERLAP":  # what has seen test images stays marked
                wanted = bool(value)
            elif key.startswith("DATASET."):
                wanted = whole and (not names_data or key == "DATASET.NUM_SHOTS")
            elif key.startswith(("TRAINER.", "MODEL.BACKBONE.")):
                wanted = True
            else:
                wanted = whole and (key not in INCIDENTAL or key in ("RECIPE", "TEST.METHOD"))
            if wanted and key in self.defaults:
                self.saved[key] = value

    def follow_backbone(self, shape: Spec, method: type[Method]) -> None:
        """Fit the input and the prompt depths to the backbone, unless they were set along with it or after."""
        given, flat = shape.preprocessing, self.flat()
        wanted: Flat = dict(
            zip(_FOLLOWS_BACKBONE[1:], [(given.size,) * 2, given.interpolation, given.mean, given.std], strict=True)
        )
        for name, count in method.depth_limits(shape).items():
            key = f"TRAINER.{method.node()}.{name}"
            if flat[key] > count:
                wanted[key] = count
        for key, value in wanted.items():
            strength = self.strength(key)
            if 0 < strength < self.strength(BACKBONE) or (strength == 0 and key not in self.saved):
                self.adjusted[key] = value
                if strength and _plain(value) != _plain(flat[key]):
                    say(f"{key} follows the backbone: {value} instead of {flat[key]}")

    def fit_to_data(self, method: type[Method], images: int) -> None:
        """Stretch a recipe made for 16 shots, so that any amount of data gets a sound number of steps."""
        flat = self.flat()

        def unless_written(key: str, value: float) -> int:
            self.adjusted[key] = flat[key] if self.strength(key) else max(1, round(value))
            return int(self.adjusted[key])

        batch = unless_written("DATALOADER.TRAIN_X.BATCH_SIZE", min(flat["DATALOADER.TRAIN_X.BATCH_SIZE"], images))
        batches = max(1, images // batch)
        steps = min(max(flat["OPTIM.MAX_EPOCH"] * batches, FEWEST_STEPS), MOST_STEPS)
        # A warm-up of one whole epoch needs a second epoch to learn in.
        epochs = unless_written("OPTIM.MAX_EPOCH", max(2, math.ceil(steps / batches)))
        unless_written("SCHEDULER.WARMUP_STEPS", WARMUP_SHARE * epochs * batches)
        for name in method.counted_in_epochs:
            key = f"TRAINER.{method.node()}.{name}"
            unless_written(key, flat[key] * epochs / flat["OPTIM.MAX_EPOCH"])

    def warn_of_idle_keys(self, method: type[Method]) -> None:
        own, name = method.config_keys(), method.__name__
        chosen_by = [each.key for each in METHODS.selectors.values() if each.choices.get(self.flat()[each.key]) == name]
        idle = [key for key in method_keys() if self.strength(key) and key not in (*own, *chosen_by)]
        idle += [key for key in method.ignored_keys if self.strength(key) and self.flat()[key] != self.defaults[key]]
        if idle:
            warn(f"{name} does not read {listing(idle)}. Its own keys start with TRAINER.{method.node()}.")


_FOLLOWS_BACKBONE = (BACKBONE, "INPUT.SIZE", "INPUT.INTERPOLATION", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD")


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
