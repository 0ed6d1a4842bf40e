"""Draw docs/accuracy-and-time.png from the first table of docs/results.md."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib.figure import Figure

from m3pl.reports.plots import MARKERS

DOCS = Path(__file__).parents[1] / "docs"
TIME, PANELS = "Training, s", ("Base", "HM")


def first_table(page: str) -> list[dict[str, str]]:
    lines = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]


def number(cell: str) -> float | None:
    found = re.search(r"\d[\d,.]*", cell)
    return float(found[0].replace(",", "")) if found else None


def main() -> None:
    rows = first_table((DOCS / "results.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots(1, len(PANELS), sharex=True)
    for axis, column in zip(axes, PANELS, strict=True):
        for index, row in enumerate(rows):
            accuracy, seconds = number(row[column]), number(row[TIME])
            if accuracy and seconds:
                style = MARKERS[index % len(MARKERS)] + f"C{index % 9}"
                axis.plot(seconds, accuracy, style, markersize=8, label=row["Method"])
        axis.set(xscale="log", xlabel="Training time on one core, s", ylabel=f"{column} accuracy, %")
        axis.set_title(f"Zero-shot has {rows[0][column]}", loc="left", fontsize="medium")
        axis.grid(alpha=0.3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(DOCS / "accuracy-and-time.png", dpi=100)


if __name__ == "__main__":
    main()
