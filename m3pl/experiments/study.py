"""The runs that make up each protocol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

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

    def chains(self) -> list[list[Run]]:
        """Each chain is a training run, then the runs that evaluate its model. Chains are independent."""
        named = [dataset_by_config(name).config for name in self.datasets]
        datasets = named or suite_members(self.suite, self.protocol.role)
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

    def _chain(self, trainer: str, dataset: str, shots: int, seed: int, targets: list[str] | None) -> list[Run]:
        recipe = Recipe(self.recipe) if self.recipe else published_recipe(trainer, self.protocol, dataset, shots)
        run = Run.training(self.protocol.stage, trainer, recipe, dataset, shots, seed, self.output, self.asked)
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
