"""The table of M³PL's variants, from what the benchmark `tradeoffs` wrote."""

from __future__ import annotations

from benchmarks import tradeoff_report
from m3pl.support.storage import read_json
from tools.results.experiments import RESULTS

FIGURES = RESULTS / "variants/pocket.json"


def accuracy_and_cost() -> str:
    return tradeoff_report.table(read_json(FIGURES, "results file")["variants"])
