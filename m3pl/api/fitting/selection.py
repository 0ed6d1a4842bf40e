"""From encoded images to the winning method, fitted to all of them, with its decision and its report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from m3pl.api.fitting import findings, folds, scoring
from m3pl.api.fitting.choosing import Choice
from m3pl.api.fitting.comparing import Comparison, Contender, Entry
from m3pl.api.fitting.photos import Encoded
from m3pl.api.fitting.report import Report
from m3pl.api.fitting.workshop import Workshop, candidate
from m3pl.evaluation.decision import Decision
from m3pl.methods import Method
from m3pl.methods.registry import MethodKind
from m3pl.support.logs import listing

UNKNOWN_BELOW = -3.0  # in `Decision.familiarity`; chosen on validation images
FEWEST_UNLABELLED = 16
CERTAIN = 2  # zero-shot and the first learnt method are compared whatever the budget


class Selected(NamedTuple):
    kind: MethodKind
    method: Method
    decision: Decision
    report: Report


def suited(kinds: Sequence[MethodKind], labels: Tensor, class_count: int) -> list[MethodKind]:
    """Of the candidates, those that can learn from these labels in a time that grows no faster than they do."""

    def suits(kind: MethodKind) -> bool:
        found = candidate(kind)
        if found is None or labels.ndim == 2:
            return found is not None and found.several_labels
        is_many = len(labels) > folds.MOST_COMPARED
        return (
            not kind.method.learns
            if class_count == 1
            else not (is_many and (found.keeps_images or kind.method.iterative))
        )

    return list(filter(suits, kinds))


def select(
    workshop: Workshop,
    kinds: Sequence[MethodKind],
    images: Encoded,
    labels: Tensor,
    unlabelled: Encoded,
    seconds: float,
    seed: int,
    skipped: Sequence[str] = (),  # methods that there is no time for
) -> Selected:
    generator, classes, several = torch.Generator().manual_seed(seed), workshop.classes, labels.ndim == 2
    rows = folds.sample(labels, generator, folds.MOST_COMPARED)
    sample, count = images.take(rows), len(classes)
    comparison = Comparison(workshop, sample, labels[rows], generator)
    text = workshop.clip.logit_scale * workshop.text_cache.frozen_features(classes.template, classes.names).cpu()
    decision = Decision.of(
        torch.ones(count), torch.zeros(count), torch.zeros(0), sample.features, labels[rows], text, comparison.groups
    )
    on_topic = _on_topic(decision, unlabelled)
    contenders = _contenders(kinds, on_topic.take(torch.randperm(len(on_topic), generator=generator)), labels)
    is_cheap = not any(kind.method.iterative for kind in kinds[:CERTAIN])
    comparison.run(contenders if count > 1 else [], seconds, certain=CERTAIN if is_cheap else 0)

    held, entries, is_stopped = rows[comparison.is_scored], comparison.entries, comparison.was_interrupted
    if not any(entry.contender.kind.method.learns for entry in entries) and len(kinds) > 1:
        entries = []  # zero-shot is no winner where nothing ran against it
    while True:
        logits = [torch.stack(entry.repeats) for entry in entries]
        untrained = sum(not entry.contender.kind.method.learns for entry in entries)
        choice = Choice(logits, labels[held], comparison.groups[comparison.is_scored], untrained) if entries else None
        winner = entries[choice.winner].contender if choice else Contender(kinds[:CERTAIN][-1])
        try:
            method = winner.fit(workshop, images, labels)
            break
        except KeyboardInterrupt:  # fall back on the best that takes no steps
            entries, is_stopped = [entry for entry in entries if not entry.contender.kind.method.iterative], True
            if not (winner.kind.method.iterative and entries):
                raise

    report = Report(winner.name, len(images), "mean average precision" if several else "accuracy")
    wanted = [*(contender.name for contender in contenders), *skipped]
    notes = _notes(comparison, wanted, labels[rows], classes.names, len(images), len(unlabelled) - len(on_topic))
    own = workshop.logits(method, sample)
    if choice is None and several:  # on the training images themselves, for lack of others
        decision.scale, decision.bias = scoring.calibrate(own[None], labels[rows])
    elif choice is not None:
        scale, decision.bias = choice.calibrations[choice.winner]
        decision.scale = scale / scoring.spread(own, several=several)
        share = comparison.trained_share * len(rows) / len(images) if winner.kind.method.learns else 1.0
        report = _with_scores(report, entries, choice, share, classes.names, generator)
    if several:
        held_out = scoring.thresholds(choice.chances[choice.winner], labels[held]) if choice else None
        decision.thresholds = torch.full((count,), 0.5) if held_out is None else held_out

    def chances(some: Encoded) -> Tensor:
        return scoring.probabilities(workshop.logits(method, some) * decision.scale + decision.bias, several=several)

    if choice is not None and images.photos:
        judged = chances(images).index_copy(0, held, choice.chances[choice.winner])
        names = [photo.example.name for photo in images.photos]
        report = replace(report, suspects=findings.suspects(judged, labels, names, classes.names))
    if not method.reads_frozen_features:
        on_topic = on_topic.take(
            torch.tensor([row for row, each in enumerate(on_topic.photos) if each.pixels is not None]).long()
        )
    if len(on_topic):
        worth = findings.worth_labelling(chances(on_topic), on_topic.features, sample.features, several=several)
        report = replace(report, to_label=[on_topic.photos[row].example.name for row in worth])
    return Selected(winner.kind, method, decision, replace(report, notes=notes, was_interrupted=is_stopped))


def _on_topic(decision: Decision, unlabelled: Encoded) -> Encoded:
    familiarity = torch.cat([decision.familiarity(some) for some in unlabelled.features.split(folds.MOST_COMPARED)])
    return unlabelled.take((familiarity >= UNKNOWN_BELOW).nonzero()[:, 0])


def _contenders(kinds: Sequence[MethodKind], unlabelled: Encoded, labels: Tensor) -> list[Contender]:
    """The simplest method that learns from features is also tried with the unlabelled images."""
    contenders = [Contender(kind) for kind in kinds]
    cheap = [kind for kind in kinds if kind.method.learns and not kind.method.iterative]
    if cheap and labels.ndim == 1 and len(unlabelled) >= FEWEST_UNLABELLED:
        contenders.insert(kinds.index(cheap[-1]) + 1, Contender(cheap[0], unlabelled.features[: folds.MOST_COMPARED]))
    return contenders


def _with_scores(
    report: Report,
    entries: Sequence[Entry],
    choice: Choice,
    trained_share: float,
    names: Sequence[str],
    generator: torch.Generator,
) -> Report:
    board = [
        {"method": entry.contender.name, **choice.plain(place)._asdict(), "brier": choice.loss(place)}
        | {"repeats": len(entry.repeats), "seconds": entry.seconds}
        for place, entry in enumerate(entries)
    ]
    score, low, high = choice.corrected(generator)
    high = 1 - (1 - high) * trained_share  # the final model has more images than a fold's, and so may err less
    by_class = zip(names, choice.scorers[choice.winner].by_class(choice.weights), strict=True)
    known = {name: float(own) for name, own in by_class if not own.isnan()}
    board.sort(key=lambda row: row["brier"])
    return replace(report, score=score, interval=[low, high], leaderboard=board, by_class=known)


def _notes(
    comparison: Comparison, wanted: Sequence[str], labels: Tensor, names: Sequence[str], images: int, off_topic: int
) -> list[str]:
    notes, compared = [], {entry.contender.name for entry in comparison.entries}
    if len(names) == 1 and labels.ndim == 1:
        return [f"With one class, it can only tell '{names[0]}' from unknown."]
    if (missed := [name for name in wanted if name not in compared]) and comparison.is_scored.any():
        cause = "after Ctrl-C" if comparison.was_interrupted else "for lack of time (raise the budget)"
        notes.append(f"Not compared, {cause}: {listing(missed, 10)}.")
    if len(labels) < images:
        notes.append(f"The methods were compared on {len(labels):,} of the images.")
    if copies := len(labels) - len(comparison.groups.unique()):
        notes.append(f"Near-duplicates of other images: {copies:,}. Each group stayed in one fold, and counts once.")
    is_held = scoring.as_marks(labels, len(names))[comparison.is_scored].any(0)
    if lone := [name for name, held in zip(names, is_held, strict=True) if not held]:
        notes.append(f"No image could be held out, and so nothing is measured, of: {listing(lone)}.")
    if not compared:
        notes.append("The probabilities are not calibrated.")
    if off_topic:
        notes.append(f"Unlabelled images that look off-topic, and were not used: {off_topic:,}.")
    return notes
