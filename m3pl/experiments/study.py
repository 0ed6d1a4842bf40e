"""The runs that make up each protocol."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clip_patch.errors import InputError
from m3pl.api.request import RunRequest
from m3pl.config.protocols import BASE2NEW, Protocol
from m3pl.data.dataset import dataset_by_config
from m3pl.experiments.runs import Run, method_kind, published_recipe, selected_trainer, source_of, suite_members
from m3pl.methods import Recipe
from m3pl.support.logs import say


@dataclass(frozen=True)
class Study:
    protocol: Protocol
    suite: str
    trainers: Sequence[str]
    seeds: Sequence[int]
    output: Path
    datasets: Sequence[str] = ()  # the targets, in a transfer protocol; by default the suite's
    shots: Sequence[int] = ()
    source: str = ""
    recipe: str = ""
    asked: RunRequest = field(default_factory=RunRequest)  # of every run
    recipes: Mapping[str, str] = field(default_factory=dict)  # by trainer; they outrank `recipe`

    def chains(self) -> list[list[Run]]:
        """Each chain is a training run, then the runs that evaluate its model. Chains are independent."""
        named = [dataset_by_config(name).config for name in self.datasets]
        if self._own_images and (named or self.source or self.protocol.transfers):
            raise InputError("--data goes with base2new, few_shot or group_robustness, and with no other data set.")
        datasets = [self._own_images] if self._own_images else named or suite_members(self.suite, self.protocol.role)
        targets: list[str] = []
        if self.protocol.transfers:
            source = dataset_by_config(self.source or source_of(datasets[0])).config
            datasets, targets = [source], [name for name in datasets if name != source]
        trainers = (selected_trainer(name, self.asked) for name in self.trainers)
        transfers = {trainer: self._transfers(trainer) for trainer in trainers}
        return [
            self._chain(trainer, dataset, count, seed, targets if transfers[trainer] else None)
            for dataset in dict.fromkeys(datasets)
            for trainer in transfers
            for count in dict.fromkeys(self.shots or self.protocol.shots)
            for seed in dict.fromkeys(self.seeds)
        ]

    @property
    def _own_images(self) -> str:
        """A name for the user's images in the output folders, which no data set has; empty without them."""
        path = self.asked.settings.get("DATASET.PATH")
        return f"own_{Path(path).expanduser().resolve().stem}" if path else ""

    def _recipe(self, trainer: str, dataset: str, shots: int) -> Recipe:
        own = {selected_trainer(name, self.asked): recipe for name, recipe in self.recipes.items()}
        if name := own.get(trainer, self.recipe):
            return Recipe(name)
        if self._own_images:
            return Recipe(method_kind(trainer).method.default_recipe)
        return published_recipe(trainer, self.protocol, dataset, shots)

    def _chain(self, trainer: str, dataset: str, shots: int, seed: int, targets: list[str] | None) -> list[Run]:
        stage, recipe, is_own = self.protocol.stage, self._recipe(trainer, dataset, shots), bool(self._own_images)
        run = Run.training(stage, trainer, recipe, dataset, shots, seed, self.output, self.asked, on_own_images=is_own)
        if targets is None:
            return [run]
        if self.protocol is BASE2NEW:
            return [run, run.evaluation("test_new")]
        return [run, *(run.evaluation("transfer", target) for target in targets)]

    def _transfers(self, trainer: str) -> bool:
        method = method_kind(trainer).method
        reason = method.tied_to_classes(method.defaults)
        if reason and (self.protocol.transfers or self.protocol is BASE2NEW):
            say(f"{trainer} is tested on its training classes only: {reason}.")
        return not reason
