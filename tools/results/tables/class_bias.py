"""How much of the error on new classes is a constant bias for or against a class, from the stored logits."""

from __future__ import annotations

from statistics import fmean

from tools.results.experiments import NEW, PAPERS_BACKBONE, SIGLIP
from tools.results.tables.base_to_new import (
    accuracy,
    experiments_on,
    finished_runs,
    markdown,
    mean_and_spread,
    read_hits,
)
from tools.results.tables.pairs import PairLogits

LEAST_STABLE_CLASS = "Sea or Lake"


def by_seed() -> str:
    """A row for each experiment that has finished several seeds."""
    rows = []
    for experiment in (*experiments_on(PAPERS_BACKBONE), *experiments_on(SIGLIP)):
        tests = [run / NEW for run in finished_runs(experiment) if experiment.test_script]
        if len(tests) < 2:
            continue
        hits = [read_hits(test) for test in tests]
        overall = ", ".join(f"{accuracy(of_seed):.1f}" for of_seed in hits)
        of_class = ", ".join(f"{100 * fmean(of_seed[LEAST_STABLE_CLASS]):.1f}" for of_seed in hits)
        centred = mean_and_spread([centred_accuracy(PairLogits(test)) for test in tests])
        rows.append([experiment.backbone, experiment.title, overall, of_class, centred])
    header = ["Backbone", "Method", "New, by seed", f'"{LEAST_STABLE_CLASS}", by seed', "New, with centred logits"]
    return markdown(header, rows)


def centred_accuracy(test: PairLogits) -> float:
    """Return the accuracy after each class's mean logit over the test images is subtracted."""
    logits = test.logits.mean(1)  # (N, C)
    return test.accuracy_of(logits - logits.mean(0))
