"""TEST.ADAPT in whole runs. tests/test_parity_more.py has the authors' numbers."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks.bench import Bench
from benchmarks.costs import tuned_images
from m3pl.evaluation.adaptation import transclip, zero
from tests.helpers import FASHION, assert_identical, learnt, refusal, results, train

SMALL = "TEST.VIEWS 10 DATASET.TEST_SHOTS 3 DATALOADER.NUM_WORKERS 0"


def predictions(folder):
    return Path(folder, "predictions.csv").read_text().splitlines()


@pytest.mark.parametrize("how", ["tpt", "zero", "transclip"])
def test_a_trained_run_is_adapted_repeatably_and_marked(how, ensemble_run):
    before, command = learnt(ensemble_run), f"--eval-only --model-dir {ensemble_run} --output-dir"
    train(command, "plain", SMALL)
    for folder in ("first", "second"):
        train(command, folder, SMALL, "TEST.ADAPT", how)
    own = results("first")
    assert (own["adapted"], own["transductive"], own["total"]) == (True, how == "transclip", 15)
    assert own["test_seconds"] > 0 and own["correct"] >= results("plain")["correct"] - 4
    assert predictions("first") == predictions("second") != predictions("plain")
    assert_identical(learnt(ensemble_run), before)


def test_tpt_starts_afresh_for_each_image():
    for shots in (1, 2):
        options = f"{SMALL} DATASET.SUBSAMPLE_CLASSES new DATASET.TEST_SHOTS {shots} TEST.ADAPT tpt"
        train(f"--trainer ZeroshotCLIP {FASHION} --seed 1 --output-dir {shots}", options)
    assert set(predictions("1")) < set(predictions("2"))


def test_the_benchmark_counts_the_same_tpt_on_both_sides():
    ours, plain = tuned_images(Bench(torch.device("cpu"), rehearsal=True), 20, 5)
    torch.testing.assert_close(ours(), plain(), atol=3e-4, rtol=0)


@pytest.mark.parametrize("trainer", ["LinearProbe", "MMRL", "CoCoOp", "TipAdapter"])
def test_tpt_is_refused_before_training_where_it_has_no_context_to_tune(trainer):
    assert "zero or transclip" in refusal(f"train --trainer {trainer} {FASHION} TEST.ADAPT tpt")
    assert not list(Path().rglob("*.safetensors"))


@given(st.integers(0, 999), st.integers(2, 40), st.integers(2, 6))
def test_zero_always_has_one_winner(seed, views, classes):
    tally = zero.votes(torch.randn(views, classes, generator=torch.Generator().manual_seed(seed)))
    assert (tally == tally.max()).sum() == 1 and tally.sum() - max(1, int(0.3 * views)) in (0, 1)


def test_transclip_mends_a_noisy_guess_in_any_number_of_rows_at_once(monkeypatch):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(90) % 3
    features = F.normalize(F.one_hot(labels, 32) + 0.1 * torch.randn(90, 32, generator=generator))
    logits = F.one_hot(labels) + 0.7 * torch.randn(90, 3, generator=generator)
    whole = transclip.assignments(features, logits)
    assert (whole.argmax(1) == labels).sum() > (logits.argmax(1) == labels).sum() + 10
    monkeypatch.setattr(transclip, "ROWS_AT_ONCE", 7)
    torch.testing.assert_close(transclip.assignments(features, logits), whole)
