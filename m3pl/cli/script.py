"""The one implementation behind scripts/<method>/*.sh, which pass ``TRAINER ACTION USAGE ARGUMENT...``.

USAGE names a script's arguments in order, optional ones in brackets. Flags and KEY VALUE pairs may follow.
The environment gives $DATA, $OUTPUT, $SOURCE and $VARIANT.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clip_patch.errors import InputError
from clip_patch.weights.sources import POCKET
from m3pl.api.plugins import import_modules
from m3pl.api.request import RunRequest
from m3pl.cli import train
from m3pl.cli.process import keep_freed_memory, messages_on, reported
from m3pl.config import protocols
from m3pl.data.dataset import dataset_by_config
from m3pl.experiments.runs import Run, published_recipe, selected_trainer, source_of, suite_members
from m3pl.methods import Recipe
from m3pl.support.logs import say
from m3pl.training.plan import Resources

NUMBERS = ("SEED", "SHOTS", "EPOCH", "GPU")
SEEDS = (1, 2, 3)
_PROTOCOLS = {
    "base2new": protocols.BASE2NEW,
    "xd": protocols.CROSS_DATASET,
    "dg_": protocols.DOMAIN_GENERALIZATION,
    "groups": protocols.GROUP_ROBUSTNESS,
}
_OPTION = re.compile(r"--.+|[A-Z_]+(\.[A-Z0-9_]+)+|SEED|DEVICE|USE_CUDA|RESUME|VERBOSE")


def read_arguments(usage: str, words: Sequence[str]) -> tuple[dict[str, str], tuple[str, ...]]:
    count = next((index for index, word in enumerate(words) if _OPTION.fullmatch(word)), len(words))
    left, named = list(words[:count]), {}
    for item in usage.split():
        name = item.strip("[]")
        if left and (left[0].isdecimal() == (name in NUMBERS) or name == "WEIGHTS"):
            named[name] = left.pop(0)
        elif not item.startswith("["):
            raise InputError(
                f"{name} is missing{' or no number' * (name in NUMBERS)}. This script takes: {usage} [KEY VALUE ...]"
            )
    if left:
        raise InputError(f"'{left[0]}' is one argument too many. This script takes: {usage} [KEY VALUE ...]")
    return named, tuple(words[count:])


def plan(trainer: str, action: str, named: dict[str, str], asked: RunRequest, seed: int) -> list[Run]:
    dataset = named.get("DATASET") or os.environ.get("SOURCE") or suite_members("paper", "source")[0]
    protocol = next((protocol for word, protocol in _PROTOCOLS.items() if word in action), protocols.FEW_SHOT)
    shots = int(named.get("SHOTS", protocol.shots[-1]))
    transfers = action in ("xd_test", "dg_test", "reproduce_xd")
    trained_on = (os.environ.get("SOURCE") or source_of(dataset)) if transfers else dataset
    trainer = selected_trainer(trainer, asked)
    recipe = Recipe(named["CFG"]) if "CFG" in named else published_recipe(trainer, protocol, trained_on, shots)
    if dataset_by_config(trained_on).suite != POCKET:
        trainer = os.environ.get("LINEAGE_TRAINER", trainer)
    run = Run.training(
        protocol.stage,
        trainer,
        recipe._replace(variant=os.environ.get("VARIANT", recipe.variant)),
        trained_on,
        shots,
        seed,
        Path(os.environ.get("OUTPUT") or "output"),
        asked,
    )
    if action == "zeroshot":
        return [replace(run, location=replace(run.location, stage=action, shots=0))]
    stages = {
        "base2new_test": ["test_new"],
        "xd_test": ["transfer"],
        "dg_test": ["transfer"],
        "reproduce_base2new": ["test_base", "test_new"],
        "reproduce_xd": ["transfer"],
        "reproduce_few_shot": ["test"],
    }
    if action not in stages:
        return [run]
    epoch = int(named["EPOCH"]) if "EPOCH" in named else None
    tests = [replace(run.evaluation(stage, dataset), epoch=epoch) for stage in stages[action]]
    if "WEIGHTS" in named:  # published prompts, in the folders that their authors use
        below = {protocols.BASE2NEW: "base", protocols.CROSS_DATASET: "", protocols.FEW_SHOT: f"{shots}shot"}[protocol]
        tests = [replace(test, model=Path(named["WEIGHTS"], below, f"seed{seed}")) for test in tests]
    return tests


def main(words: Sequence[str]) -> None:
    trainer, action, usage, *rest = words
    named, options = read_arguments(usage, rest)
    if "GPU" in named:
        os.environ["CUDA_VISIBLE_DEVICES"] = named["GPU"]
    seeds = [int(named["SEED"])] if "SEED" in named else SEEDS[:1] if action == "zeroshot" else SEEDS
    asked, resources = train.parse(options), Resources()
    if root := os.environ.get("DATA"):
        asked = replace(asked, settings={"DATASET.ROOT": root, **asked.settings})
    import_modules(asked.imports)
    for seed in seeds:
        for run in plan(trainer, action, named, asked, seed):
            say(train.command_line(run.request()))
            run.execute(resources, again=run.model is not None)  # the model may have changed since the last test


if __name__ == "__main__":
    keep_freed_memory()
    with reported(), messages_on(sys.stdout):
        main(sys.argv[1:])
