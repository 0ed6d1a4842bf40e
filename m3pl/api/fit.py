"""From a few labelled photos, or from names alone, to a classifier."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from clip_patch.spec import ResNetSpec
from clip_patch.weights.sources import SIGLIP
from m3pl.api.fitted import FittedClassifier
from m3pl.api.fitting import folds, scoring
from m3pl.api.fitting.photos import Encoded, Photo, encode
from m3pl.api.fitting.report import Report
from m3pl.api.fitting.selection import Selected, select, suited
from m3pl.api.fitting.workshop import Workshop, candidates, precision, read_settings
from m3pl.api.loading import checked_names
from m3pl.config.defaults import BACKBONE, DEFAULT_TEMPLATE
from m3pl.config.layers import Layers
from m3pl.data.examples import Example, read_examples, unlabelled_examples
from m3pl.data.own import check_class_names, class_names
from m3pl.evaluation.decision import Decision
from m3pl.methods import Classes
from m3pl.methods.building import load_backbone
from m3pl.methods.registry import METHODS, MethodKind
from m3pl.methods.wording import warn_of_lost_names
from m3pl.runs.files import CARD_FILE, MODEL_FILE, REPORT_FILE
from m3pl.support.devices import choose_device
from m3pl.support.logs import listing, warn
from m3pl.support.storage import write_atomically, write_json

AUTO, DEFAULT_MINUTES = "auto", 1
MOST_STEPPED = 200  # images. With more, steps would not end within the default budget on a CPU, so nothing is recorded
# `m3pl train` reads these. Here they would silently do nothing.
_NOT_READ = (
    "TEST.", "DISTILL.", "OUTPUT_DIR", "RESUME", "TRAINER.NAME", "MODEL.INIT_WEIGHTS", "TRAIN.LOGGERS", "DATASET.NAME",
    "DATASET.NUM_SHOTS", "DATASET.TEST_", "DATASET.VAL_", "DATASET.SUBSAMPLE", "DATASET.UNLABELLED", "DATASET.SHOTS",
)  # fmt: skip


def zero_shot(
    classnames: Sequence[str], backbone: str | Path = SIGLIP, template: str | None = None
) -> FittedClassifier:
    """A classifier from the class names alone. ``template`` is a prompt such as "a sketch of a {}."."""
    names = checked_names(classnames)
    check_class_names(names)
    layers = read_settings(os.fspath(backbone), 0, {"DATASET.TEMPLATE": template or ""})
    workshop, kind, count = _workshop(_backbone(layers), layers, names), candidates()[0], len(names)
    method, none = workshop.build(kind), torch.zeros(0, dtype=torch.int64)
    text = workshop.clip.logit_scale * method.text_features(workshop.classes)[0].cpu()
    decision = Decision.of(torch.ones(count), torch.zeros(count), torch.zeros(0), text[:0], none, text, none)
    return FittedClassifier.of(workshop, Selected(kind, method, decision, Report(kind.name)), [])


def fit(
    images: Any,
    labels: Any = None,
    *,
    method: str = AUTO,
    backbone: str | Path = SIGLIP,
    unlabelled: Any = None,
    budget: float | None = None,
    seed: int = 0,
    output_dir: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> FittedClassifier:
    """Compare methods on labelled images, and fit the best to all of them. `print(classifier.report)` says more.

    Args:
        images: a folder, a table, a data frame, a data set, or paths, PIL images, arrays or bytes.
        labels: for each of those a name, a list of names, or None; or the title of a table's column.
        method: a trainer's name, to fit that one alone.
        unlabelled: more images, in any of the same forms.
        budget: minutes for comparing. Encoding the images and the last fit come on top.
        output_dir: where to write the model, its card and the report. Without it, nothing is written.
        settings: by config key, such as ``{"DATASET.TEMPLATE": "a scan of a {}."}``.
    """
    minutes = DEFAULT_MINUTES if budget is None else budget
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes >= 0:
        raise InputError(f"The budget is a number of minutes, from 0 up, and not {budget!r}.")
    layers = read_settings(os.fspath(backbone), seed, settings or {})
    if idle := [key for key in layers.written[-1] if key.startswith(_NOT_READ)]:
        raise InputError(f"fit does not read {listing(idle)}. Leave it out, or use `m3pl train`.")
    if layers.flat()["SEED"] < 0:
        raise InputError(f"The seed must be 0 or more, and is {seed}.")
    named = None if method == AUTO else METHODS.get(METHODS.select(method, layers.flat()))
    folder = None if output_dir is None else _vacant(Path(output_dir).expanduser())

    examples = read_examples(images, labels, layers.node().DATASET)
    trained = [each for each in examples if each.labels is not None and not each.is_test]
    tested = [each for each in examples if each.labels is not None and each.is_test]
    others = [each for each in examples if each.labels is None and not each.is_test]
    others += _unlabelled(unlabelled)
    names = _names(trained, tested, layers)
    several = any(len(each.labels or ()) != 1 for each in (*trained, *tested))

    workshop = _workshop(_backbone(layers), layers, list(names.values()))
    kinds = _kinds(named, _labels(trained, names, several), workshop)
    is_out_of_reach = (
        not named and budget is None and workshop.clip.device.type == "cpu" and len(trained) > MOST_STEPPED
    )
    skipped = [kind.name for kind in kinds if kind.method.iterative and is_out_of_reach]
    kinds = [kind for kind in kinds if kind.name not in skipped]
    keeps, cfg = kinds[-1].method.iterative, workshop.config(kinds[-1])
    recorder = workshop.build(kinds[-1])
    encoded = encode(trained, recorder, cfg, keep_pixels=keeps)
    found = _labels([photo.example for photo in encoded.photos], names, several)
    if lost := set(names) - {label for photo in encoded.photos for label in photo.example.labels or ()}:
        raise InputError(f"No image can be read of the classes {listing(sorted(lost))}. Mend them, or remove them.")
    more = encode(others, recorder, cfg, keep_pixels=keeps and len(others) <= folds.MOST_COMPARED)
    test = encode(tested, recorder, cfg, keep_pixels=keeps)
    marks = [photo.fingerprint for photo in encoded.photos]

    unseen = _without(more, [*encoded.photos, *test.photos])
    selected = select(workshop, kinds, encoded, found, unseen, 60 * minutes, cfg.SEED, skipped)
    if len(fresh := _without(test, encoded.photos)) < len(test):
        warn(f"{len(test) - len(fresh):,} test images are also training images, and are left out of the test.")
    if len(fresh):
        truth = _labels([photo.example for photo in fresh.photos], names, several)
        score = scoring.Scorer(workshop.logits(selected.method, fresh)[None], truth)(torch.ones(len(fresh)))
        selected = selected._replace(report=replace(selected.report, test_score=score, test_images=len(fresh)))
    classifier = FittedClassifier.of(workshop, selected, marks)
    if classifier.report.was_interrupted:
        warn(f"Stopped early. The best so far is kept: {classifier.report.method}.")
    if classifier.report.warning:
        warn(classifier.report.warning)
    if folder is not None:
        classifier.save(folder / MODEL_FILE)
        write_atomically(folder / CARD_FILE, classifier.model_card())
        write_json(folder / REPORT_FILE, asdict(classifier.report))
    return classifier


def _vacant(folder: Path) -> Path:
    if taken := [name for name in (MODEL_FILE, CARD_FILE, REPORT_FILE) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists. Remove it, or choose another --output-dir.")
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write in {nearest}. Choose another --output-dir.")
    return folder


def _unlabelled(images: Any) -> list[Example]:
    if isinstance(images, str | os.PathLike) and not Path(images).expanduser().exists():
        raise InputError(f"The unlabelled images' folder {images} does not exist. Correct the path.")
    return [] if images is None else unlabelled_examples(images, "unlabelled item")


def _names(trained: Sequence[Example], tested: Sequence[Example], layers: Layers) -> dict[str, str]:
    """The class name of each label."""
    known, asked = ({label for each in some for label in each.labels or ()} for some in (trained, tested))
    if not known:
        raise InputError("No image has a label. Give a folder with one subfolder a class, a table, or labels.")
    if asked - known:
        raise InputError(f"These classes are in test but not in train: {listing(sorted(asked - known))}. Add images.")
    return class_names(list(known), layers.node().DATASET)


def _labels(examples: Sequence[Example], names: Mapping[str, str], several: bool) -> Tensor:
    """(N,), or marks (N, C)."""
    index = {label: place for place, label in enumerate(names)}
    pairs = [(row, index[label]) for row, each in enumerate(examples) for label in each.labels or ()]
    rows, labels = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    marks = torch.zeros(len(examples) if several else 0, len(names), dtype=torch.uint8)
    return marks.index_put((rows, labels), marks.new_ones(())) if several else labels.contiguous()


def _backbone(layers: Layers) -> Backbone:
    flat = layers.flat()
    return load_backbone(flat[BACKBONE], precision(layers), choose_device(flat["DEVICE"], use_gpu=flat["USE_CUDA"]))


def _workshop(clip: Backbone, layers: Layers, names: Sequence[str]) -> Workshop:
    classes = Classes(tuple(names), layers.flat()["DATASET.TEMPLATE"] or DEFAULT_TEMPLATE)
    workshop = Workshop(clip, layers, classes)
    workshop.text_cache.frozen_features(classes.template, classes.names)  # refuses an overlong name before any image
    warn_of_lost_names(names, clip.tokenizer)
    return workshop


def _kinds(named: MethodKind | None, labels: Tensor, workshop: Workshop) -> list[MethodKind]:
    fitting = suited(candidates(), labels, len(workshop.classes))
    if named is None:
        is_resnet = isinstance(workshop.clip.spec.vision, ResNetSpec)
        return [kind for kind in fitting if not (is_resnet and kind.method.prompts_vision(kind.method.defaults))]
    if (labels.ndim == 2 or len(workshop.classes) == 1) and named not in fitting:
        case = "several labels an image" if labels.ndim == 2 else "one class"
        raise InputError(f"{named.name} cannot learn from {case}. Use {listing(kind.name for kind in fitting)}.")
    return [named]


def _without(images: Encoded, others: Sequence[Photo]) -> Encoded:
    marks = {photo.fingerprint for photo in others}
    kept = [row for row, photo in enumerate(images.photos) if photo.fingerprint not in marks]
    return images.take(torch.tensor(kept, dtype=torch.int64))
