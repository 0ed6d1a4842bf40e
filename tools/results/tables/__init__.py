"""The manual's accuracy tables. A page holds each between ``<!-- table: NAME -->`` and ``<!-- end of table -->``."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from tools.results.experiments import REPOSITORY, SIGLIP, SMALL_BACKBONE
from tools.results.tables import base_to_new, class_bias, fit, labelling, lite, pairs, precision, variants

PAGES = (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))
MARKED_TABLE = re.compile(r"<!-- table: (\S+) -->\n(.*?)<!-- end of table -->", re.DOTALL)
TABLES: dict[str, Callable[[], str]] = {
    "eurosat-headline": base_to_new.headline,
    "eurosat": base_to_new.all_methods,
    "eurosat-by-class": base_to_new.by_class,
    "eurosat-pair-counts": pairs.by_count,
    "eurosat-pairs": pairs.each_alone,
    "eurosat-precision": precision.losses,
    "eurosat-open-world": base_to_new.open_world,
    "eurosat-class-bias": class_bias.by_seed,
    "eurosat-small": partial(base_to_new.all_methods, SMALL_BACKBONE),
    "eurosat-siglip": partial(base_to_new.all_methods, SIGLIP),
    "variants": variants.accuracy_and_cost,
    "fit-accuracy": fit.accuracy,
    "fit-fast": fit.fast,
    "predict-speed": fit.predict_speed,
    "fit-coverage": fit.coverage,
    "fit-speed": fit.speed,
    "lite-accuracy": lite.accuracy,
    "labelling-by-labels": labelling.by_labels,
    "labelling-by-set": labelling.by_set,
    "labelling-coverage": labelling.coverage,
    "labelling-speed": labelling.speed,
}


def with_current_tables(page: str) -> str:
    """Return the text of a page with each marked table printed afresh."""
    return MARKED_TABLE.sub(
        lambda table: f"<!-- table: {table[1]} -->\n\n{TABLES[table[1]]()}\n\n<!-- end of table -->", page
    )
