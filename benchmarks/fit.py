"""What `m3pl.fit` states, beside what `predict` then gives on other photos of the same set. It resumes."""

from __future__ import annotations

import argparse
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor

import m3pl
from benchmarks import photo_sets
from benchmarks.photo_sets import PhotoSet, ResultsFile
from m3pl.api.fitted import FittedClassifier
from m3pl.cli.process import keep_freed_memory, reported
from m3pl.data.reading import Example
from m3pl.features import Encoder, Features, FeatureStore
from m3pl.fitting.fitter import Fitter
from m3pl.fitting.settings import FitSettings
from m3pl.methods.registry import MethodKind
from m3pl.support.logs import at_level

OFF_TOPIC_PHOTOS = 30  # of each other set
DINOV2 = "facebook/dinov2-small"
Rows = NDArray[np.int64]


class OutputOnlyFitter(Fitter):
    """Compares only the methods that read the tower's output."""

    def _candidates(self) -> list[MethodKind]:
        return [kind for kind in super()._candidates() if not kind.adapts_blocks]


class SetBenchmark:
    def __init__(self, photos: PhotoSet, off_topic: Sequence[Example], arguments: argparse.Namespace) -> None:
        self.photos = photos
        self.labels = photos.labels
        self.arguments = arguments
        model = m3pl.zero_shot(["photo"], arguments.backbone)
        self.clip = model.clip
        encoder = Encoder(model.clip, model.cfg.INPUT)
        self.features = FeatureStore(arguments.cache).get(encoder, photos.examples)
        self.off_topic = FeatureStore(arguments.cache).get(encoder, off_topic)

    def run(self, shots: int, seed: int) -> dict[str, Any]:
        train, test = self.photos.draw(shots, seed)
        template = {"DATASET.TEMPLATE": self.photos.template}
        settings = FitSettings.read(self.arguments.backbone, template, budget=self.arguments.budget, seed=seed)
        classifier = self._fit(Fitter, settings, train)
        report = classifier.report
        low, high = report.interval or (None, None)
        result = {
            "classes": len(classifier.classnames),
            "independent_images": report.independent_images,
            "test_images": len(test),
            "compared": len(report.leaderboard),
            "method": report.method,
            "score": report.score,
            "low": low,
            "high": high,
        } | self._scores(classifier, test)
        if not self.arguments.baselines:
            return result

        by_name = (self.features.output[test] @ classifier.fitter.text(classifier.classnames).T).argmax(1)
        fast = self._fit(Fitter, replace(settings, fast=True, budget=0), train)
        return result | {
            "zero_shot": balanced_accuracy_score(self.labels[test], np.array(classifier.classnames)[by_name]),
            "regression": self._regression(self.features.output, train, test),
            "dinov2_regression": self._regression(self._dinov2_features, train, test),
            "output_only": self._scores(self._fit(OutputOnlyFitter, settings, train), test)["accuracy"],
            "fast_blocks": fast.depth or self.clip.vit.tower.layers,
            **{f"fast_{key}": value for key, value in self._scores(fast, test).items()},
        }

    def _fit(self, kind: type[Fitter], settings: FitSettings, train: Rows) -> FittedClassifier:
        examples = self.photos.examples
        fitter = kind(self.clip, settings, self.arguments.cache)
        fitter.add([examples[row] for row in train])
        classifier = FittedClassifier.of(fitter)
        if classifier.report.was_interrupted:  # fit keeps the best method so far, which is no result to record
            raise KeyboardInterrupt
        return classifier

    def _scores(self, classifier: FittedClassifier, test: Rows) -> dict[str, float]:
        """The accuracy is a mean over the classes, in which a refusal is wrong."""

        def answers(features: Features) -> Any:
            return np.array([answer[0][0] for answer in classifier.answers_from_frozen(features, 1)])

        guesses = answers(self.features.take(torch.from_numpy(test)))
        truth = self.labels[test]
        return {
            "accuracy": float(np.mean([np.mean(guesses[truth == name] == name) for name in np.unique(truth)])),
            "refused": float(np.mean(guesses == m3pl.UNKNOWN)),
            "off_topic_refused": float(np.mean(answers(self.off_topic) == m3pl.UNKNOWN)),
        }

    def _regression(self, features: Tensor, train: Rows, test: Rows) -> float:
        regression = LogisticRegression(max_iter=1000).fit(features[train], self.labels[train])
        return float(balanced_accuracy_score(self.labels[test], regression.predict(features[test])))

    @cached_property
    @torch.no_grad()
    def _dinov2_features(self) -> Tensor:
        from transformers import AutoImageProcessor, AutoModel

        preprocess = AutoImageProcessor.from_pretrained(DINOV2)
        model = AutoModel.from_pretrained(DINOV2)
        inputs = (preprocess(example.read(), return_tensors="pt") for example in self.photos.examples)
        return torch.cat([model(**pixels).pooler_output for pixels in inputs])


def off_topic_sample(others: Sequence[PhotoSet]) -> list[Example]:
    return [image for photos in others for image in photos.examples[:: 1 + len(photos.paths) // OFF_TOPIC_PHOTOS]]


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    photo_sets.add_arguments(parser)
    parser.add_argument("--budget", type=float)
    parser.add_argument("--shots", nargs="+", type=int, default=[2, 4, 16])
    parser.add_argument("--baselines", action="store_true", help="also score other ways to classify, and --fast")
    arguments = parser.parse_args(words)
    keep_freed_memory()

    sets = photo_sets.read_sets(arguments)
    results = ResultsFile(arguments.output)
    for name in arguments.only or sets:
        draws = itertools.product(range(arguments.seeds), arguments.shots)
        runs = [{"set": name, "shots": shots, "seed": seed} for seed, shots in draws]
        if not (due := [run for run in runs if not results.has(run)]):
            continue
        off_topic = off_topic_sample([sets[other] for other in sets if other != name])
        benchmark = SetBenchmark(sets[name], off_topic, arguments)
        for run in due:
            with at_level(logging.ERROR):
                results.add(run | benchmark.run(run["shots"], run["seed"]))


if __name__ == "__main__":
    with reported():
        main()
