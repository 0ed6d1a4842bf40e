"""Score the shipped EuroSAT prompts on the user's images, against the logits that were recorded with them."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from clip_patch.errors import InputError
from m3pl.api.loading import load
from m3pl.data.dataset import dataset_by_config
from m3pl.heads.folds import rows_by_value
from m3pl.runs.files import LOGITS_FILE, PREDICTIONS_FILE
from m3pl.support.installation import HOME
from m3pl.verification.checks import FAIL, PASS, SKIP, Outcome

SHIPPED_RUN = HOME / "results/vit-b-16/eurosat/m3pl/seed1"
DATASET = "eurosat"
IMAGES_PER_CLASS = 4
TOLERANCE = 0.1  # of a logit, with both sides in float32


def shipped_prompts(root: str | None, backbone: str | None, device: torch.device) -> Iterator[Outcome]:
    dataset = dataset_by_config(DATASET)(root or "")
    for half, test in {"base": SHIPPED_RUN, "new": SHIPPED_RUN / "new"}.items():
        name = f"the trained M³PL on {DATASET}, {half} classes"
        with (test / PREDICTIONS_FILE).open(encoding="utf-8", newline="") as file:
            records = list(csv.DictReader(file))
        labels = torch.tensor([int(record["truth_label"]) for record in records])
        rows = torch.cat([of_class[:IMAGES_PER_CLASS] for of_class in rows_by_value(labels)]).tolist()
        classnames = {int(record["truth_label"]): record["truth"] for record in records}
        try:
            paths: list[Path] = [dataset.needed(dataset.image_root / records[row]["path"]) for row in rows]
            classifier = load(SHIPPED_RUN, [classnames[key] for key in sorted(classnames)], backbone, device, "fp32")
            logits = classifier.logits(paths).cpu()
        except InputError as error:
            yield Outcome(SKIP, name, str(error))
            return
        recorded = load_file(test / LOGITS_FILE)["logits"][rows].mean(1)
        right, recorded_right = (int((each.argmax(1) == labels[rows]).sum()) for each in (logits, recorded))
        gap = float((logits - recorded).abs().max())
        compared = f"{right} of {len(rows)} right, against {recorded_right} in the record; logits within {gap:.2f}"
        if gap <= TOLERANCE:
            yield Outcome(PASS, name, compared)
        else:
            cause = "the images were resized or saved again. Get them with `m3pl data prepare eurosat`"
            yield Outcome(FAIL, name, f"{compared}, and {TOLERANCE} is allowed. Likely cause: {cause}.")
