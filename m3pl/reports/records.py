"""Find the runs under some folders, ours and the lineage's, finished or not."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clip_patch.errors import InputError
from m3pl.config.defaults import BACKBONE, INCIDENTAL, TEST_SHOTS
from m3pl.config.protocols import GROUP_ROBUSTNESS, PROTOCOLS
from m3pl.data.dataset import DATASETS
from m3pl.methods.registry import METHODS
from m3pl.runs import files as names
from m3pl.runs.layout import RunLocation
from m3pl.runs.lineage_logs import final_accuracy, has_trained, logged_config
from m3pl.support.storage import read_json

RUN_FILES = {names.RESULTS_FILE, names.LOG_FILE, names.ERROR_FILE}
_KINDS = {"train_base": "base", "test_base": "base", "test_new": "new", "transfer": "transfer", "groups": "groups"}
GROUP_COLUMNS = {
    "Worst group": "worst_group_accuracy",
    "Plain average": "accuracy",
    "Weighted average": "weighted_accuracy",
    "Gap": "group_gap",
}
# Runs that differ in these alone belong together.
_PER_RUN = {
    "SEED", "DATASET.NAME", "DATASET.PATH", "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES", "DATASET.SHOTS_FILE",
    "TEST.SPLIT", "DISTILL.TEACHER", "DISTILL.TEACHER_SHA256", TEST_SHOTS, BACKBONE,
    *INCIDENTAL,
}  # fmt: skip


@dataclass(frozen=True)
class Record:
    folder: Path
    kind: str  # base, new, all (tested where it was trained), transfer or groups
    dataset: str  # its registry name
    trainer: str
    recipe: str
    shots: int
    seed: int | None
    accuracy: float | None
    problem: str = ""  # why there is no accuracy
    split: str = "test"
    backbone: str = ""
    source: str = ""  # the data set that it was trained on, if known
    chance: float = 0.0
    test_shots: int = 0  # images a class, where the test was on a sample
    total: int = 0
    transductive: bool = False
    adapted: bool = False  # to the target, without its labels
    left_out: int = 0  # test images that training saw without labels
    by_group: dict[str, float | None] = field(default_factory=dict)  # by column; None for an empty group
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def learns(self) -> bool:
        kind = METHODS.all().get(self.trainer)
        return kind is None or kind.method.learns


def find_records(folders: Sequence[Path]) -> tuple[list[Record], list[str]]:
    """The records, and a note for each run that could not be placed."""
    records, notes = [], []
    for folder in dict.fromkeys(run for top in folders for run in _run_folders(top)):
        try:
            records.append(_read(folder))
        except InputError as error:
            notes.append(f"Left out: {error}")
    return records, notes


def _run_folders(top: Path) -> Iterator[Path]:
    if not top.is_dir():
        raise InputError(f"{top} is not a folder. Give the output folder of some runs, such as ./output.")
    seen = set()
    for folder, children, files in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        children[:] = [] if real in seen else sorted(child for child in children if not child.startswith("."))
        if real not in seen and RUN_FILES & set(files):
            yield Path(folder)
        seen.add(real)


def _read(folder: Path) -> Record:
    location, problem = RunLocation.of(folder), "it has not finished"
    recipe = "/".join(filter(None, (location.recipe, location.variant)))
    in_layout = location.stage != "zeroshot" or location.trainer in METHODS.all()
    if (folder / names.RESULTS_FILE).exists():
        try:
            return _from_results(folder, recipe if in_layout else "")
        except (InputError, KeyError, TypeError, ValueError) as error:
            problem = str(error) if isinstance(error, InputError) else f"its {names.RESULTS_FILE} is damaged"
    elif (folder / names.ERROR_FILE).exists():
        problem = (folder / names.ERROR_FILE).read_text(errors="replace").partition("\n")[0]
    if not in_layout:
        raise InputError(
            f"{folder} has no usable {names.RESULTS_FILE}, and does not lie in the lineage's output layout."
        )

    ours, log = (folder / names.CONFIG_FILE).exists(), folder / names.LOG_FILE
    config = {} if ours else logged_config(log)
    by_config = {dataset.config: name for name, dataset in DATASETS.all().items()}
    dataset = by_config.get(location.dataset, location.dataset)
    known = DATASETS.all().get(dataset)
    accuracy = None if ours else final_accuracy(log, trained=has_trained(log))
    kind = _KINDS.get(location.stage, "all")
    classes = known.counts.classes / (2 if kind in ("base", "new") else 1) if known and known.counts else 0
    return Record(
        folder,
        kind,
        dataset,
        location.trainer,
        recipe,
        location.shots,
        location.seed,
        accuracy,
        problem * (accuracy is None),
        split=config.get("TEST.SPLIT", "test"),
        backbone=config.get(BACKBONE, ""),
        chance=100 / classes if classes else 0,
        settings={} if accuracy is None else _comparable(config) | {"code": "lineage"},
    )


def _from_results(folder: Path, recipe: str) -> Record:
    results = read_json(folder / names.RESULTS_FILE, "results file")
    if results["format_version"] > names.RESULTS_FORMAT_VERSION:
        raise InputError("its results are in a newer format. Upgrade m3pl")
    settings, dataset = results["settings"], results["dataset"]
    transfers = results["protocol"] in PROTOCOLS and PROTOCOLS[results["protocol"]].transfers
    comparable = _comparable(settings) | {"code": "m3pl"}
    if results["backbone_sha256"]:
        comparable["weights"] = results["backbone_sha256"][:12]
    kind = "transfer" if transfers else "groups" if results["protocol"] == GROUP_ROBUSTNESS.name else "all"
    if results["classes"] != "all":
        kind, comparable["trained on"] = results["classes"], settings.get("DATASET.SUBSAMPLE_CLASSES", "base")
    by_group = {column: results.get(key) for column, key in GROUP_COLUMNS.items()}
    by_group |= {f"Group {group['name']}": group["accuracy"] for group in results.get("groups", ())}
    return Record(
        folder,
        kind,
        results.get("data_path") or dataset,
        results["trainer"],
        recipe or results["recipe"],
        max(results["shots"], 0),
        results["seed"],
        float(results["accuracy"]),
        split=results["split"],
        backbone=results["backbone"],
        source=settings.get("DATASET.NAME", ""),
        chance=100 / len(results["per_class"]),
        test_shots=settings.get(TEST_SHOTS, 0),
        total=results["total"],
        transductive=results["transductive"],
        adapted=results.get("adapted", False),
        left_out=results["left_out"],
        by_group=by_group,
        settings=comparable | {"epoch": results.get("unfinished_epoch") or "last"},
    )


def _comparable(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _PER_RUN}
