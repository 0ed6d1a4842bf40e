"""The presets in configs/ablations.yaml, and their runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from clip_patch.errors import unknown_name
from m3pl.config.parsing import load_yaml, pair_up
from m3pl.config.protocols import ABLATION, CROSS_DATASET
from m3pl.experiments.runs import Run
from m3pl.experiments.study import Study
from m3pl.methods.registry import METHODS
from m3pl.support.installation import CONFIGS


@dataclass(frozen=True)
class Variant:
    preset: str
    label: str
    trainer: str
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> str:
        """Named by the settings, so that presets share the runs that they have in common."""
        return "-".join([self.trainer, *(f"{key.rpartition('.')[2]}={value}" for key, value in self.options.items())])


def variants(suite: str, presets: Sequence[str] = ()) -> list[Variant]:
    """The zero-shot baseline, then the rows of these presets; by default, of all."""
    plan = load_yaml(CONFIGS / "ablations.yaml")
    if unknown := set(presets) - set(plan["presets"]):
        raise unknown_name("preset", min(unknown), plan["presets"], f"The presets are {', '.join(plan['presets'])}.")
    found = [Variant("baseline", plan["baseline"], plan["baseline"])]
    for preset in presets or plan["presets"]:
        for label, row in plan["presets"][preset].items():
            if words := (row if isinstance(row, str) else row.get(suite, "")).split():
                node = f"TRAINER.{METHODS.get(words[0]).node}."
                found.append(Variant(preset, label, words[0], pair_up([word.replace("~", node) for word in words[1:]])))
    return found


def ablation_chains(study: Study, presets: Sequence[str]) -> list[list[Run]]:
    distinct = {variant.folder: variant for variant in variants(study.suite, presets)}
    return [
        chain
        for folder, variant in distinct.items()
        for chain in replace(
            study,
            protocol=CROSS_DATASET,
            trainers=[variant.trainer],
            output=study.output / ABLATION.name / folder,
            asked=study.asked.overridden(variant.options),
        ).chains()
    ]
