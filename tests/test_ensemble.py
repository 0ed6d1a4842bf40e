"""Early exit and weighed pairs."""

import csv
import io
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import scipy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import m3pl
from m3pl.data.dataset import dataset_by_config
from m3pl.evaluation.early_exit import EarlyExit
from m3pl.evaluation.ensemble import pair_weights
from tests.helpers import FASHION, cli, picture, refusal, results, train


@pytest.fixture(scope="module")
def images():
    data = dataset_by_config("pocket_fashion")("").read()
    return [data.root / path for path in data.train.paths[::2]], [data.root / path for path in data.val.paths[::3]]


def evaluate(run, folder, *options):
    train(f"--eval-only --model-dir {run} {FASHION} --output-dir {folder}", *options)
    with Path(folder, "predictions.csv").open() as file:
        return [row["prediction"] for row in csv.DictReader(file)]


@given(st.integers(2, 6), st.integers(0, 99))
def test_a_pair_that_sends_all_images_to_one_class_weighs_least(classes, seed):
    telling = 50 * torch.eye(classes)  # log C nats
    biased = 50 * torch.eye(classes)[seed % classes].expand(classes, -1)  # as sure, and 0 nats
    weights = pair_weights(torch.stack([telling, biased, torch.zeros_like(biased)], dim=1))
    assert_close(weights, torch.tensor([classes**4, 1, 1]) / (classes**4 + 2))  # e^4 for each nat


@given(st.integers(2, 4), st.integers(2, 5), st.integers(0, 99))
def test_the_exit_rule_knows_its_own_error(pairs, classes, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(1300, 1, 6, generator=generator) + torch.randn(1300, pairs, 6, generator=generator)
    text = torch.randn(pairs, classes, 6, generator=generator)
    rule, fresh = EarlyExit(features[:300], text, 1.0), features[300:]
    for count, margin in enumerate(rule.least_margins, 1):
        errors = rule.estimate(fresh[:, :count]) - torch.einsum("bme,mce->bc", fresh, text)
        differences = errors[:, :, None] - errors[:, None]
        assert margin == pytest.approx(math.sqrt(differences.square().mean() * classes / (classes - 1)), rel=0.2)


def test_early_exit_skips_passes_and_keeps_the_classes(ensemble_run, images, monkeypatch):
    classifier, (known, fresh) = m3pl.load(ensemble_run), images
    exact, encoded, encode = classifier.logits(fresh), [], classifier.clip.vit.encode
    classifier.calibrate(known, early_exit=1e9)
    assert_close(classifier.logits(fresh), exact, atol=1e-4, rtol=0)
    classifier.calibrate(known, early_exit=2.5)

    def counted(hidden, edits):
        encoded.append(len(hidden.states))
        return encode(hidden, edits)

    monkeypatch.setattr(classifier.clip.vit, "encode", counted)
    quick = classifier.logits(fresh)
    assert sum(encoded) < 0.7 * 4 * len(fresh)
    assert (quick.argmax(1) == exact.argmax(1)).float().mean() >= 0.98
    assert_close(classifier.logits(fresh[5:8]), quick[5:8], atol=1e-4, rtol=0)  # whatever else is in the batch


def plain_weights(logits):
    """softmax(4 · I), with the mutual information I as the mean divergence of each image's answer from the mean one."""
    each = logits.double().softmax(2).numpy()
    information = scipy.stats.entropy(each, each.mean(0, keepdims=True), axis=2).mean(0)
    return torch.from_numpy(scipy.special.softmax(4 * information)).float()


def test_weighed_logits_are_the_weighted_mean(ensemble_run, images):
    classifier, (known, fresh) = m3pl.load(ensemble_run), images
    before, after = (
        classifier.method.logits(classifier.image_features(some), classifier.text_features()) for some in images
    )
    classifier.calibrate(known, weigh_pairs=True)
    assert_close(classifier.logits(fresh), torch.einsum("m,bmc->bc", plain_weights(before), after), atol=1e-4, rtol=0)
    classifier.calibrate(known, weigh_pairs=True, early_exit=1e9)
    assert_close(classifier.logits(fresh), torch.einsum("m,bmc->bc", plain_weights(before), after), atol=1e-4, rtol=0)


def test_results_and_reports_say_how_the_pairs_were_combined(ensemble_run, capsys):
    base = "DATASET.SUBSAMPLE_CLASSES base TEST.SPLIT val"
    exact = evaluate(ensemble_run, "out/exact", base)
    quick = evaluate(ensemble_run, "out/quick", base, "TEST.EARLY_EXIT 2.5")
    evaluate(ensemble_run, "out/weighed", base, "TEST.WEIGH_PAIRS True")
    assert sum(map(str.__eq__, exact, quick)) >= 0.98 * len(exact)
    assert 1 < results("out/quick")["pairs_per_image"] < 3 and results("out/weighed")["pairs_per_image"] == 4
    assert sum(results("out/weighed")["pair_weights"]) == pytest.approx(1)
    marks = [(found["adapted"], found["transductive"]) for found in map(results, sorted(Path("out").iterdir()))]
    assert marks == [(False, False), (False, False), (True, False)]
    report = cli("report out")
    assert report.count("(n=1)") == 3 and re.search(r"WEIGH_PAIRS True.*adapted\) .*n=1", report)
    said = cli("analyze out/weighed --only calibration") + capsys.readouterr().err
    assert "tested with TEST.WEIGH_PAIRS" in said


def test_calibrating_on_the_test_images_is_marked(ensemble_run, monkeypatch):
    monkeypatch.setattr("m3pl.data.dataset.Splits.paths_beside", lambda *_: [])  # as on ImageNet-Sketch
    evaluate(ensemble_run, "run", "TEST.SPLIT val DATASET.SUBSAMPLE_CLASSES base TEST.WEIGH_PAIRS True")
    assert results("run")["transductive"]


def test_predict_calibrates_on_a_folder(ensemble_run, images):
    Path("known").mkdir()
    known = [shutil.copy(path, f"known/{index:03}.png") for index, path in enumerate(images[0][:40])]
    Path("known/broken.png").write_text("no image")
    classifier = m3pl.load(ensemble_run)
    classifier.calibrate(known, early_exit=2, weigh_pairs=True)
    said = cli(f"predict {ensemble_run} {images[1][0]} --calibrate known --early-exit 2 --weigh-pairs --format json")
    (best,) = json.load(io.StringIO(said))[0]["predictions"]
    assert tuple(best.values()) == pytest.approx(classifier.predict(images[1][0])[0][0], abs=1e-4)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"train --trainer IVLP {FASHION} TEST.EARLY_EXIT 2", "pairs that each take a pass"),
        (f"train {FASHION} TEST.EARLY_EXIT -1", "at least 0"),
        ("train --data shapes --backbone pocket TEST.WEIGH_PAIRS True", "at least 32"),
        ("predict {run} shapes --early-exit 2", "at least 32"),
        ("predict {run} alike --early-exit 2", "32 different images"),
        ("predict {run} alike --early-exit nan", "above 0"),
        ("predict {run} shapes --calibrate shapes", "goes with"),
        ("predict {run} shapes --weigh-pairs --calibrate nowhere", "does not exist"),
    ],
)
def test_refusals(command, cause, ensemble_run, shapes):
    for index in range(40):
        picture(f"alike/{index}.png")
    assert cause in refusal(command.format(run=ensemble_run))
    assert not list(Path().glob("output/*/model*"))
