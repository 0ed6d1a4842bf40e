"""`m3pl.fit` on real data sets, beside zero-shot and a logistic regression. It resumes, and prints its tables."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional as F

import m3pl
from m3pl.api.fitting.photos import Encoded, encode
from m3pl.api.fitting.selection import UNKNOWN_BELOW
from m3pl.api.fitting.workshop import Workshop, candidates, read_settings
from m3pl.cli.process import keep_freed_memory, reported
from m3pl.config.parsing import load_yaml
from m3pl.data.dataset import Images, Splits
from m3pl.data.examples import unlabelled_examples
from m3pl.data.load import load_data
from m3pl.methods import Classes
from m3pl.support.storage import read_json, write_json

Result = dict[str, Any]
REGRESSIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Regression": lambda features: features,
    "Regression, unit length": F.normalize,
}


class Task(NamedTuple):
    name: str
    settings: dict[str, Any]  # config keys that name the data and its sample
    backbone: str

    def data(self, seed: int, shots: int) -> Splits:
        layers = read_settings(self.backbone, seed, self.settings | {"DATASET.NUM_SHOTS": shots})
        return load_data(layers.node(), trains=True)

    def scored(self, data: Splits) -> Images:
        return data.part(self.settings.get("TEST.SPLIT", "test"))


def _paths(data: Splits, images: Images) -> list[Path]:
    return [data.root / path for path in images.paths]


def _encoded(workshop: Workshop, paths: Sequence[Path]) -> Encoded:
    kind = candidates()[0]
    return encode(unlabelled_examples(paths), workshop.build(kind), workshop.config(kind))


def _runs(task: Task, due: Sequence[tuple[int, int]], most: int, others: Sequence[Task]) -> Iterator[Result]:
    """Fewer shots are the first of a seed's ``most``."""
    data = task.data(0, most)
    clip = m3pl.zero_shot(data.classnames, task.backbone, data.template).clip
    workshop = Workshop(clip, read_settings(task.backbone, 0, {}), Classes(data.classnames, data.template))
    test, truth = _encoded(workshop, _paths(data, task.scored(data))), task.scored(data).labels
    elsewhere = [_paths(other, each.scored(other)) for each in others for other in [each.data(0, most)]]
    off_topic = _encoded(workshop, [path for paths in elsewhere for path in paths[:: max(1, len(paths) // 100)]])

    def score(guesses: Tensor | Sequence[int]) -> float:
        return 100 * float(balanced_accuracy_score(truth, guesses))

    for seed, shots in due:
        drawn = task.data(seed, most).train
        train = drawn.take(np.concatenate([rows[:shots] for rows in drawn.rows_by_class()]))
        paths, names = _paths(data, train), [data.classnames[label] for label in train.labels]
        fitted = m3pl.fit(paths, names, backbone=task.backbone, seed=seed, settings={"DATASET.TEMPLATE": data.template})
        order = torch.tensor([data.classnames.index(name) for name in fitted.classnames])
        logits = fitted.logits(_paths(data, task.scored(data)))
        shown, labels = _encoded(workshop, paths), torch.from_numpy(train.labels)
        singles = {
            kind.name: score(workshop.logits(workshop.fit(kind, shown, labels), test).argmax(1))
            for kind in candidates()
            if not kind.method.iterative
        }
        for name, scaled in REGRESSIONS.items():
            model = LogisticRegression(max_iter=1000).fit(scaled(shown.features), labels)
            singles[name] = score(model.predict(scaled(test.features)))
        own, other = (fitted.decision.familiarity(each.features.to(clip.device)).cpu() for each in (test, off_topic))
        yield {
            "set": task.name, "seed": seed, "shots": shots, "chosen": fitted.report.method, "singles": singles,
            "accuracy": score(order[logits.argmax(1).cpu()]), "interval": fitted.report.interval,
            "confidence": 100 * float(logits.softmax(1).amax(1).mean()),
            "auroc": float(roc_auc_score([1] * len(own) + [0] * len(other), torch.cat([own, other]))),
            "unknown": [100 * float((each < UNKNOWN_BELOW).float().mean()) for each in (own, other)],
        }  # fmt: skip


def _summary(results: Sequence[Result]) -> dict[str, str]:
    def mean(values: Iterator[float], digits: int = 1) -> str:
        return f"{statistics.fmean(values):.{digits}f}"

    def best(result: Result) -> float:
        return float(max(score for name, score in result["singles"].items() if name not in REGRESSIONS))

    stated = [each for each in results if each["interval"]]
    held = sum(each["interval"][0] <= each["accuracy"] / 100 <= each["interval"][1] for each in stated)
    return {
        **{name: mean(each["singles"][name] for each in results) for name in ("ZeroshotCLIP", *REGRESSIONS)},
        "fit": mean(each["accuracy"] for each in results),
        "Best afterwards": mean(map(best, results)),
        "Interval holds": f"{held} of {len(stated)}",
        "Confidence": mean(each["confidence"] for each in results),
        "AUROC": mean((each["auroc"] for each in results), 3),
        "Unknown: on topic": mean(each["unknown"][0] for each in results),
        "off topic": mean(each["unknown"][1] for each in results),
    }


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("sets", type=Path, help="YAML: for each of two or more sets, the config keys that name it")
    parser.add_argument("--only", nargs="+", metavar="SET", help="the others still serve as off-topic images")
    parser.add_argument("--backbone", default="siglip")
    parser.add_argument("--shots", nargs="+", type=int, default=[2, 4, 16])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--output-dir", type=Path, default=Path("output/fit"))
    arguments = parser.parse_args(words)
    keep_freed_memory()
    tasks = [Task(name, settings, arguments.backbone) for name, settings in load_yaml(arguments.sets).items()]

    def file(name: str, seed: int, shots: int) -> Path:
        return Path(arguments.output_dir, f"{name}-{shots}-{seed}.json")

    every = [(seed, shots) for seed in arguments.seeds for shots in arguments.shots]
    for task in (task for task in tasks if task.name in (arguments.only or [task.name])):
        if due := [each for each in every if not file(task.name, *each).exists()]:
            for result in _runs(task, due, max(arguments.shots), [other for other in tasks if other is not task]):
                write_json(file(task.name, result["seed"], result["shots"]), result)
    cells = {
        (task.name, shots): [read_json(own, "result") for own in files if own.exists()]
        for task in tasks
        for shots in arguments.shots
        for files in [[file(task.name, seed, shots) for seed in arguments.seeds]]
    }
    cells["All", ""] = [result for own in cells.values() for result in own]
    rows = [{"Set": name, "Shots": shots} | _summary(own) for (name, shots), own in cells.items() if own]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    with reported():
        main()
