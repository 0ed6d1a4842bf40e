"""What `m3pl.fit` found, as data and as text."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from tabulate import tabulate

from m3pl.support.logs import listing

WIDEST_USEFUL_INTERVAL = 0.2


@dataclass(frozen=True)
class Report:
    """Scores are shares from 0 to 1. Printing it gives the leaderboard."""

    method: str
    images: int = 0
    metric: str = "accuracy"  # or "mean average precision"; either is a mean over the classes
    score: float | None = None  # None if no image could be held out
    interval: list[float] | None = None  # meant to hold the score on new images nine times in ten
    test_score: float | None = None  # on the data's own test part, which nothing was fitted to
    test_images: int = 0
    leaderboard: list[dict[str, Any]] = field(default_factory=list)  # method, score, low, high, brier, repeats, seconds
    by_class: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    was_interrupted: bool = False
    # These two name the user's files, and so are in no saved model.
    suspects: list[dict[str, Any]] = field(default_factory=list)  # image, label, likelier, probability
    to_label: list[str] = field(default_factory=list)

    def shareable(self) -> Report:
        return replace(self, suspects=[], to_label=[])

    @property
    def headline(self) -> str:
        if self.score is None or self.interval is None:
            return f"{self.method}, from {self.images:,} images. Its {self.metric} is not known."
        return (
            f"{self.method}, from {self.images:,} images. Expected {self.metric} on new images like them: "
            f"{self.score:.1%} (90% interval {self.interval[0]:.1%} to {self.interval[1]:.1%})."
        )

    @property
    def warning(self) -> str:
        is_wide = self.interval is not None and self.interval[1] - self.interval[0] > WIDEST_USEFUL_INTERVAL
        if self.images and (is_wide or self.interval is None):
            return "There are too few different images to tell how good it is, or which method is best. Add some."
        return ""

    def table(self, form: str) -> str:
        rows = [
            (
                row["method"] + (" (chosen)" if row["method"] == self.method else ""),
                *(f"{row['score']:.1%}", f"{row['low']:.0%} to {row['high']:.0%}"),
                *(f"{row['brier']:.3f}", row["repeats"], f"{row['seconds']:.1f}"),
            )
            for row in self.leaderboard
        ]
        titles = ["Method", f"Held-out {self.metric}", "90% interval", "Brier score", "Repeats", "Seconds"]
        return tabulate(rows, titles, form, disable_numparse=True, colalign=("left", *["right"] * 5)) if rows else ""

    def findings(self) -> list[str]:
        lines = [self.headline]
        if self.test_score is not None:
            lines.append(f"On the {self.test_images:,} test images that you set aside: {self.test_score:.1%}.")
        weakest = sorted((score, name) for name, score in self.by_class.items() if score < 1)
        if weakest:
            lines.append(f"Weakest classes: {listing(f'{name} {score:.0%}' for score, name in weakest[:5])}.")
        return [*lines, *self.notes]

    def text(self) -> str:
        parts = [self.table("simple"), "\n".join(self.findings())]
        if self.suspects:
            lines = (
                "  {image}: labelled {label}, looks like {likelier} ({probability:.0%})".format(**each)
                for each in self.suspects
            )
            parts.append("\n".join(["Labels that look wrong:", *lines]))
        if self.to_label:
            parts.append("\n  ".join(["Most worth labelling next:", *self.to_label]))
        return "\n\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return self.text() + (f"\n\nWarning: {self.warning}" if self.warning else "")
