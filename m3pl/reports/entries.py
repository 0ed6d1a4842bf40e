"""Sort records into table entries, so that only runs with the same settings are ever averaged."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from m3pl.config.protocols import FEW_SHOT, Protocol
from m3pl.data.dataset import DATASETS
from m3pl.experiments.runs import published_recipe, suite_members
from m3pl.methods import Recipe
from m3pl.methods.registry import METHODS
from m3pl.reports.records import Record

# A seed has collapsed if it is hardly better than guessing, or has less than this share of the best seed's accuracy.
COLLAPSED_TIMES_CHANCE, COLLAPSED_SHARE_OF_BEST = 1.2, 0.5
TESTED_ON = "tested on"


def sample_name(test_shots: int) -> str:
    return f"{test_shots:,} images a class" if test_shots else "all images"


@dataclass(frozen=True)
class Figure:
    mean: float
    std: float | None = None  # over seeds, dividing by n, as the lineage does
    n: int | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> Figure:
        return cls(statistics.fmean(values), statistics.pstdev(values), len(values))


@dataclass
class Entry:
    """One method with one set of settings. Its recipe may differ between data sets only as published."""

    trainer: str
    traits: dict[str, Any]  # what sets it apart, beside its settings
    records: list[Record] = field(default_factory=list)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by recipe
    label: str = ""

    def accepts(self, record: Record, traits: dict[str, Any], settings: dict[str, Any]) -> bool:
        """What one side does not record, as a failed run or a bare log does not, is no difference."""
        known = self.traits | self.settings.get(record.recipe, {})
        return self.trainer == record.trainer and all(
            known.get(key, value) == value for key, value in (traits | settings).items()
        )

    @property
    def transfers(self) -> bool:
        kind = METHODS.all().get(self.trainer)
        return kind is None or not kind.method.tied_to_classes(kind.method.defaults)

    def shares_test_with(self, other: Entry) -> bool:
        return not {"backbone", "weights", "split", TESTED_ON} & _differences(self.traits, other.traits).keys()

    def runs(self, dataset: str, kinds: Sequence[str], shots: int | None = None) -> list[Record]:
        return [
            record
            for record in self.records
            if record.dataset == dataset
            and record.kind in kinds
            and (shots in (None, record.shots) or not record.learns)
        ]


def group(records: Sequence[Record], protocol: Protocol) -> list[Entry]:
    entries: list[Entry] = []
    for record in sorted(records, key=lambda record: (record.learns, record.accuracy is None)):
        published = _published(record, protocol)
        is_published = published is not None and record.recipe == "/".join(
            filter(None, (published.name, published.variant))
        )
        settings = dict(record.settings)
        if published is not None:  # what the published recipe itself varies by data set
            settings = {key: value for key, value in settings.items() if (key, value) not in published.options.items()}
        traits = {
            "recipe": "published" if is_published or not record.learns else record.recipe,
            "backbone": record.backbone,
            "shots": record.shots if record.learns and protocol is not FEW_SHOT else "",
            "source": record.source if record.kind == "transfer" and record.learns else "",
            "split": record.split if record.accuracy is not None else "",
            TESTED_ON: "" if record.accuracy is None else sample_name(record.test_shots),
        } | {key: settings.pop(key, "") for key in ("code", "weights", "trained on", "epoch")}
        traits = {key: value for key, value in traits.items() if value != "" and (record.learns or key != "trained on")}
        settings = (
            settings
            if record.learns
            else {key: value for key, value in settings.items() if key.startswith(("INPUT.", "DATASET.", "TRAINER."))}
        )
        entry = next((entry for entry in entries if entry.accepts(record, traits, settings)), None)
        if entry is None:
            entries.append(entry := Entry(record.trainer, {}))
        entry.records.append(record)
        entry.traits |= traits
        entry.settings.setdefault(record.recipe, {}).update(settings)
    _label(entries)
    return sorted(entries, key=lambda entry: (entry.records[0].learns, entry.label.lower()))


def by_seed(runs: Sequence[Record], expected: Sequence[int], where: str, notes: list[str]) -> dict[int | None, float]:
    """Each finished seed's accuracy, once. Whatever is amiss goes into ``notes``."""
    finished: dict[int | None, float] = {}
    for run in runs:
        if run.accuracy is not None:
            first = finished.setdefault(run.seed, run.accuracy)
            if abs(first - run.accuracy) > 0.05:
                notes.append(
                    f"{where}: seed {run.seed} ran twice; "
                    f"{first:.2f} is used, and {run.accuracy:.2f} in {run.folder} is not."
                )
    for run in runs:
        if run.accuracy is None and run.seed not in finished:
            notes.append(f"{where}: seed {run.seed} failed ({run.problem.rstrip('.')}); see {run.folder}")
        elif (
            run.accuracy is not None
            and run.learns
            and run.accuracy
            < max(COLLAPSED_TIMES_CHANCE * run.chance, COLLAPSED_SHARE_OF_BEST * max(finished.values()))
        ):
            notes.append(f"{where}: seed {run.seed} collapsed to {run.accuracy:.2f}, and is counted.")
    if left_out := max((run.left_out for run in runs), default=0):
        notes.append(f"{where}: {left_out:,} images that training saw without labels are left out of the test.")
    present = {run.seed for run in runs}
    if (missing := [seed for seed in expected if seed not in present]) and (not runs or runs[0].learns):
        notes.append(f"{where}: seed{'s' * (len(missing) > 1)} {', '.join(map(str, missing))} missing.")
    return finished


def _published(record: Record, protocol: Protocol) -> Recipe | None:
    dataset = DATASETS.all().get(record.dataset)
    if dataset is None or record.trainer not in METHODS.all():
        return None
    sources = suite_members(dataset.suite, "source") if record.kind == "transfer" else []
    return published_recipe(record.trainer, protocol, (sources or [dataset.config])[0], record.shots)


def _label(entries: Sequence[Entry]) -> None:
    """The trainer's name, with whatever tells an entry from the others."""
    by_trainer = defaultdict(list)
    for entry in entries:
        by_trainer[entry.trainer].append(entry)
    table_wide = [
        key
        for key in ("backbone", "shots", "split", TESTED_ON)
        if len({entry.traits[key] for entry in entries if key in entry.traits}) > 1
    ]
    for trainer, same in by_trainer.items():
        for entry in same:
            marks = {key: entry.traits[key] for key in table_wide if key in entry.traits}
            for other in same:
                differing = _differences(entry.traits, other.traits)
                for recipe in entry.settings.keys() & other.settings.keys() if not differing else ():
                    differing |= _differences(entry.settings[recipe], other.settings[recipe])
                marks |= differing
            if entry.traits["recipe"] != "published" and entry.traits["recipe"] and trainer in METHODS.all():
                marks["recipe"] = entry.traits["recipe"]
            words = [f"{key} {value}" for key, value in marks.items() if not key.endswith("_OVERLAP")]
            if any(record.transductive for record in entry.records):
                words.append("transductive")
            elif any(record.adapted for record in entry.records):
                words.append("adapted")
            entry.label = trainer + (f" ({', '.join(words)})" if words else "")


def _differences(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in own.items() if other.get(key, value) != value}
