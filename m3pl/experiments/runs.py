"""One run of a protocol: its place, its `train.py` command, and carrying it out."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from clip_patch.errors import InputError
from clip_patch.weights.sources import POCKET
from m3pl import CONFIGS
from m3pl.cli import train
from m3pl.cli.failures import EXPECTED, describe
from m3pl.console import say
from m3pl.engine.launch import launch
from m3pl.experiments.layout import CONFIG_FILE, ERROR_FILE, LOG_FILE, RESULTS_FILE, Place
from m3pl.experiments.lineage_logs import final_accuracy
from m3pl.methods import Recipe
from m3pl.registry import DATASETS, METHODS, dataset_by_config
from m3pl.storage import write_atomically

_CLASSES = {"train_base": "base", "test_base": "base", "test_new": "new"}


@dataclass(frozen=True)
class Run:
    place: Place
    output: Path
    root: str = ""
    options: tuple[str, ...] = ()  # further flags, then KEY VALUE pairs
    recipe_file: str = ""  # if it is not the shipped file that `place.recipe` names
    model: Path | None = None  # what to evaluate, if the run does not train
    epoch: int | None = None

    @classmethod
    def training(
        cls,
        stage: str,
        trainer: str,
        recipe: Recipe,
        dataset: str,
        shots: int,
        seed: int,
        output: Path,
        root: str,
        options: tuple[str, ...] = (),
    ) -> Run:
        own_file = recipe.name if recipe.name.endswith((".yaml", ".yml")) else ""
        name = Path(own_file).stem if own_file else recipe.name
        place = Place(stage, dataset_by_config(dataset).config, trainer, name, shots, seed, recipe.variant)
        flags, pairs = _split_flags(options)
        return cls(place, output, root, (*flags, *recipe.options, *pairs), own_file)

    def evaluation(self, stage: str, dataset: str = "") -> Run:
        """The run that tests this one's model."""
        place = replace(self.place, stage=stage, dataset=dataset_by_config(dataset or self.place.dataset).config)
        return replace(self, place=place, model=self.folder)

    @property
    def folder(self) -> Path:
        return self.place.folder(self.output)

    @property
    def has_result(self) -> bool:
        return (self.folder / RESULTS_FILE).exists() or self._finished_by_the_lineage

    @property
    def _finished_by_the_lineage(self) -> bool:
        ours = (self.folder / CONFIG_FILE).exists()
        return not ours and final_accuracy(self.folder / LOG_FILE, trained=self.model is None) is not None

    def arguments(self) -> list[str]:
        place, method = self.place, METHODS.get(self.place.trainer)
        words = ["--trainer", place.trainer, "--output-dir", str(self.folder)]
        words += ["--root", self.root] * bool(self.root) + ["--seed", str(place.seed)] * (place.seed is not None)
        pairs = ["DATASET.NUM_SHOTS", str(place.shots)] * bool(place.shots)
        pairs += ["DATASET.SUBSAMPLE_CLASSES", _CLASSES[place.stage]] if place.stage in _CLASSES else []
        if _exists(dataset_file := f"datasets/{place.dataset}.yaml"):
            words += ["--dataset-config-file", f"configs/{dataset_file}"]
        else:
            pairs += ["DATASET.NAME", dataset_by_config(place.dataset).__name__]
        recipe_file = method.recipe_file(place.recipe)
        if self.recipe_file or _exists(recipe_file) or place.recipe not in (POCKET, method.default_recipe):
            words += ["--config-file", self.recipe_file or f"configs/{recipe_file}"]
        if self.model is not None:
            words += ["--eval-only", "--model-dir", str(self.model)]
            words += ["--load-epoch", str(self.epoch)] * (self.epoch is not None)
        flags, more_pairs = _split_flags(self.options)
        return [*words, *flags, *pairs, *more_pairs]

    def execute(self, *, again: bool = False) -> bool:
        """Start or resume the run, unless it has finished with these same settings. Returns whether it ran."""
        if self._finished_by_the_lineage:
            say(f"Skipping {self.folder}, which has a result")
            return False
        ran = launch(train.parse(self.arguments()), skip_finished=not again) is not None
        (self.folder / ERROR_FILE).unlink(missing_ok=True)
        return ran


def selected_trainer(name: str, options: tuple[str, ...]) -> str:
    words = _split_flags(options)[1]
    return METHODS.select(name, dict(zip(words[::2], words[1::2], strict=False)))


def published_recipe(trainer: str, protocol: str, dataset: str, shots: int) -> Recipe:
    """The recipe for training on ``dataset``."""
    kind = dataset_by_config(dataset)
    # No method has a published recipe for groups. They take base-to-new's, for the data set's epochs.
    like = "base2new" if protocol == "group_robustness" else protocol
    recipe = Recipe(POCKET) if kind.suite == POCKET else METHODS.get(trainer).recipe(like, kind.config, shots)
    epochs = ("OPTIM.MAX_EPOCH", str(kind.epochs)) if protocol == "group_robustness" and kind.epochs else ()
    return recipe._replace(options=(*recipe.options, *epochs))


def suite_members(suite: str, role: str) -> list[str]:
    return sorted(kind.config for kind in DATASETS.all().values() if kind.suite == suite and role in kind.roles)


def source_of(dataset: str) -> str:
    """The data set that the transfer protocols train on, for this target."""
    sources = suite_members(dataset_by_config(dataset).suite, "source")
    if not sources:
        raise InputError(
            f"{dataset} belongs to no suite with a source. Name one with --source, or $SOURCE in a script."
        )
    return sources[0]


def execute_chain(chain: list[Run]) -> dict[Path, str]:
    """Carry out a training run and then its evaluations. Returns each failure's cause, by folder."""
    failures: dict[Path, str] = {}
    retrained = False
    for run in chain:
        if run.model in failures:
            failures[run.folder] = "its training run failed"
            continue
        try:
            ran = run.execute(again=retrained)  # results of an earlier model would be stale
            retrained = retrained or (ran and run.model is None)
        except Exception as error:  # whatever it was, the other runs go on
            failures[run.folder] = describe(error) if isinstance(error, EXPECTED) else repr(error)
            say(f"Failed: {failures[run.folder]}")
            _record(
                run, failures[run.folder] if isinstance(error, EXPECTED) else f"{error!r}\n{traceback.format_exc()}"
            )
    return failures


def _record(run: Run, cause: str) -> None:
    try:
        if not run.has_result:
            write_atomically(run.folder / ERROR_FILE, cause + "\n")
    except OSError as error:
        say(f"Could not record the failure: {describe(error)}")


def _exists(config: str) -> bool:
    return Path("configs", config).exists() or (CONFIGS / config).exists()


def _split_flags(words: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    pairs = tuple(train.parse(words).opts)
    return words[: len(words) - len(pairs)], pairs
