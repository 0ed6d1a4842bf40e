"""Compare learners, fit the winner to all the images, calibrate it, and estimate its score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from m3pl.evaluation.decision import Decision
from m3pl.fitting import scoring
from m3pl.fitting.choice import Choice, ScoreInterval
from m3pl.fitting.comparison import Comparison, HeldOutLogits, TrainingSet
from m3pl.fitting.depths import FEW_SHOTS, weak_depths
from m3pl.fitting.learners import Learner
from m3pl.fitting.report import Report
from m3pl.support.logs import listing


class Selection:
    """``learners`` come with the simplest first, and any that were made to stop early last.

    ``refused`` says which training images a learner's model would call unknown.
    """

    def __init__(
        self,
        learners: Sequence[Learner],
        images: TrainingSet,
        sampled: Tensor,  # the rows on which the learners are compared
        refused: Callable[[Learner, TrainingSet], Tensor],
        seconds: float,
        generator: torch.Generator,
    ) -> None:
        self._images = images
        self._refused = refused
        self._comparison = Comparison(images.take(sampled), generator)
        self.scored = sampled[self._comparison.scored]  # the rows that have held-out probabilities
        self._names = learners[0].task.classes.names
        self._is_one_class = len(self._names) == 1 and images.labels.ndim == 1

        # Zero-shot, and the simplest method that learns, are compared whatever the budget.
        fallback = next((place for place, learner in enumerate(learners) if learner.kind.method.learns), 0)
        certain = sum(not learner.kind.method.iterative for learner in learners[: max(2, fallback + 1)])
        places = [place for place, learner in enumerate(learners) if place < certain or learner.stops_after]
        self.results = self._comparison.run([] if self._is_one_class else learners, seconds, certain=places)
        self.was_interrupted = self._comparison.was_interrupted
        if fallback and not any(result.learner.kind.method.learns for result in self.results):
            self.results = []  # zero-shot is no winner where nothing ran against it
        shortcuts = [result.learner for result in self.results[1:] if result.learner.stops_after]
        self._weak_depths = weak_depths(shortcuts, self._comparison.images, generator)
        while True:
            self.choice = self._choose(self._comparison, self.results)
            self.winner = self.results[self.choice.winner].learner if self.choice else learners[fallback]
            try:
                self.model = self.winner.fit(images.features, images.labels)
                break
            except KeyboardInterrupt:  # fall back on the best that takes no steps
                self.results = [result for result in self.results if not result.learner.kind.method.iterative]
                self.was_interrupted = True
                if not (self.winner.kind.method.iterative and self.results):
                    raise

        self.selection_bias = self.choice.selection_bias(generator) if self.choice else 0.0
        self._leaderboard = self._rank()
        self.by_depth = self._by_depth()
        self._sampled = len(sampled)
        if self.choice and len(sampled) < len(images.labels) and not self.winner.kind.method.iterative:
            self._measure_on_all_images(generator)

    def calibrate(self, decision: Decision) -> None:
        images = self._comparison.images.take(self._comparison.predicted)
        logits = self.model.logits(images.features)
        if self.choice is not None:
            scale, decision.bias = self.choice.calibrations[self.choice.winner]
            decision.scale = scale / scoring.spread(logits, multi_label=decision.several_labels)
            if decision.several_labels:
                decision.thresholds = scoring.thresholds(self.held_out, self._images.labels[self.scored])
        elif decision.several_labels:  # on the training images themselves, for lack of others
            decision.scale, decision.bias = scoring.calibrate(logits[None], images.labels)

    @property
    def held_out(self) -> Tensor:
        """The winner's held-out probabilities of the rows `scored`."""
        assert self.choice is not None
        return self.choice.probabilities[self.choice.winner]

    def report(self, wanted: Sequence[str]) -> Report:
        """``wanted`` names the methods that would have been compared with time enough."""
        report = Report(
            self.winner.name,
            images=len(self._images.labels),
            independent_images=len(self._images.groups.unique()),
            metric="mean average precision" if self._images.labels.ndim == 2 else "accuracy",
            notes=self._notes(wanted),
            was_interrupted=self.was_interrupted,
        )
        if self.choice is None:
            return report
        trained_share = self._comparison.trained_share if self.winner.kind.method.learns else 1.0
        score, low, high = self.choice.expected_score(self.selection_bias, trained_share)
        by_class = self.choice.scorers[self.choice.winner].by_class(self.choice.weights)
        return replace(
            report,
            score=score,
            interval=[low, high],
            selection_bias=self.selection_bias,
            refused=float(self._refused(self.winner, self._images.take(self.scored)).float().mean()),
            leaderboard=self._leaderboard,
            by_class={name: float(value) for name, value in zip(self._names, by_class, strict=True) if value >= 0},
        )

    def _choose(self, comparison: Comparison, results: Sequence[HeldOutLogits]) -> Choice | None:
        if not results:
            return None
        scored = comparison.images.take(comparison.scored)
        logits = [torch.stack(result.repeats) for result in results]
        untrained = sum(not result.learner.kind.method.learns for result in results)
        shortcuts = sum(bool(result.learner.stops_after) for result in results[1:])  # one alone has no rival
        of_depth = {result.learner.depth: result.learner for result in results}
        refused = {depth: self._refused(learner, scored) for depth, learner in of_depth.items()}
        by_method = [refused[result.learner.depth] for result in results]
        excluded = [place for place, result in enumerate(results) if result.learner.stops_after in self._weak_depths]
        return Choice(logits, scored.labels, scored.groups, by_method, untrained, shortcuts, excluded)

    def _rank(self) -> list[dict[str, object]]:
        if (choice := self.choice) is None:
            return []
        return [
            {"method": self.results[place].learner.name, **choice.held_out_score(place)._asdict()}
            | {"brier": choice.brier_score(place)}
            | {"repeats": len(self.results[place].repeats), "seconds": self.results[place].seconds}
            for place in sorted(range(len(self.results)), key=choice.brier_score)
            if place == choice.winner or not self.results[place].learner.stops_after  # those have their own table
        ]

    def _by_depth(self) -> dict[int, ScoreInterval]:
        """Return the held-out score of each tower that stops early, and under 0 that of the best whole one."""
        if (choice := self.choice) is None:
            return {}
        places = {result.learner.stops_after: place for place, result in enumerate(self.results)}
        places[0] = choice.best_whole_tower(choice.weights)
        return {depth: choice.held_out_score(place) for depth, place in places.items()}

    def _measure_on_all_images(self, generator: torch.Generator) -> None:
        """A model of the sample says little of one that has all the images, so the winner gets folds of those."""
        comparison = Comparison(self._images, generator)
        choice = self._choose(comparison, comparison.run([self.winner], 0, certain=[0]))
        self.was_interrupted |= comparison.was_interrupted
        if choice is not None:
            self.choice = choice
            self._comparison = comparison
            self.scored = comparison.scored

    def _notes(self, wanted: Sequence[str]) -> list[str]:
        if self._is_one_class:
            return [f"With photos of one class, '{self._names[0]}', there is no accuracy to measure."]
        notes = []
        compared = {result.learner.name for result in self.results}
        if (missed := [name for name in wanted if name not in compared]) and len(self.scored):
            cause = "after Ctrl-C" if self.was_interrupted else "for lack of time (raise the budget)"
            notes.append(f"Not compared, {cause}: {listing(missed, 10)}.")
        if self._sampled < len(self._images.labels):
            notes.append(f"The methods were compared on {self._sampled:,} of the images.")
        if self._weak_depths:
            notes.append(
                f"These numbers of blocks were ruled out: {listing(sorted(self._weak_depths))}. With "
                f"{FEW_SHOTS} photos a class they are far behind the whole tower, so they may fail on new scenes."
            )
        labels = self._comparison.images.labels[self._comparison.can_be_held_out]
        counts = labels.sum(0) if labels.ndim == 2 else labels.bincount(minlength=len(self._names))
        if unmeasured := [name for name, count in zip(self._names, counts.tolist(), strict=True) if not count]:
            notes.append(f"No image could be held out, and so nothing is measured, of: {listing(unmeasured)}.")
        if not compared:
            notes.append("The probabilities are not calibrated.")
        return notes
