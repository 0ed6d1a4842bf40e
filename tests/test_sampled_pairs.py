"""PAIRS_PER_IMAGE, and PromptSRC's constraints on each pair."""

import itertools
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.bench import META, Bench
from benchmarks.measure import flops
from benchmarks.speed import ONE_PAIR, SUN397
from benchmarks.workloads import Workload
from clip_patch.backbone import Backbone
from clip_patch.weights.sources import find_weights
from m3pl.support.seeds import STEP_DRAWS, derived_seed
from tests.helpers import FASHION, refusal, train

NAMES = ["cat", "great white shark", "river"]
pocket = cache(lambda: Backbone(find_weights("pocket")))
pairs_and_passes = st.integers(2, 4).flatmap(lambda pairs: st.tuples(st.just(pairs), st.integers(1, pairs - 1)))


def gradient(work, drawn, number=0):
    work.method.draw = lambda *_: drawn
    work.stepper.gradients(work.images, work.labels, number)
    return torch.cat([parameter.grad.flatten() for parameter in work.method.parameters()])


def both(trainer, pairs, passes, micro_batch):
    return (
        Workload(pocket(), trainer, 5, NAMES, {"N_PROMPTS": pairs, "PAIRS_PER_IMAGE": count}, micro_batch)
        for count in (0, passes)
    )


def assert_mean_only(samples, exact):
    tolerance = 1e-4 * float(exact.abs().max())
    assert_close(torch.stack(samples).mean(0), exact, atol=tolerance, rtol=0)
    assert (samples[0] - exact).abs().max() > 100 * tolerance


@settings(max_examples=6)
@given(pairs_and_passes, st.sampled_from([0, 2]), st.integers(0, 99))
def test_the_expected_gradient_is_the_exact_one(sizes, micro_batch, seed):
    """Turning all draws by one step is as likely as not turning them, so a full turn gives the expectation."""
    exact, sampled = both("M3PL", *sizes, micro_batch)
    drawn = exact.method.draw(exact.labels, torch.Generator().manual_seed(seed))
    turns = [(drawn + turn) % sizes[0] for turn in range(sizes[0])]
    expected = torch.stack([gradient(exact, turn) for turn in turns]).mean(0)
    assert_mean_only([gradient(sampled, turn) for turn in turns], expected)


@pytest.mark.parametrize(("trainer", "passes"), [("M3PLSRC", 1), ("M3PL+CRAFT", 2)])
def test_so_it_is_with_a_plug_in(trainer, passes):
    def first_pair(number):
        return int(torch.randint(3, (), generator=torch.Generator().manual_seed(derived_seed(0, STEP_DRAWS, number))))

    (exact, sampled), drawn = both(trainer, 3, passes, 0), torch.tensor([0, 2, 1, 1, 0])
    numbers = [next(number for number in itertools.count() if first_pair(number) == pair) for pair in range(3)]
    assert_mean_only([gradient(sampled, drawn, number) for number in numbers], gradient(exact, drawn))


def test_one_pair_an_image_needs_a_tenth_of_the_authors_flops():
    assert flops(SUN397.plain(Bench(META))) >= 10 * flops(
        SUN397._replace(options=(ONE_PAIR,)).ours(Bench(META), micro_batch=448)
    )


def test_more_passes_than_pairs_are_refused():
    assert "at most N_PROMPTS" in refusal(f"train {FASHION} TRAINER.M3PL.PAIRS_PER_IMAGE 9")


def test_each_pair_bears_promptsrcs_constraints():
    work = Workload(pocket(), "M3PLSRC", 5, NAMES, {"N_PROMPTS": 3, "TEXT_LOSS_WEIGHT": 7, "IMAGE_LOSS_WEIGHT": 3})
    terms, method = work.stepper.gradients(work.images, work.labels, 0), work.method
    text = method.text_features(work.classes) - F.normalize(method.objectives[0].teacher_text(work.classes), dim=-1)
    images = method.image_features(work.images) - F.normalize(pocket().vision(work.images), dim=-1)[:, None]
    assert_close(terms["text_l1"], 3 * 7 * text.abs().mean())
    assert_close(terms["image_l1"], 3 * 3 * images.abs().mean())
    assert terms["kl"] > 0 and terms["contrast"] > 0


def test_constrained_pairs_start_from_the_phrase_and_have_no_lineage_form():
    run = train(f"--trainer M3PLSRC {FASHION} --output-dir run --no-train")
    assert run.method.wording.describe(run.method.clip.tokenizer).startswith("X X of a <name>.")
    assert_close(run.method.text[0, 0], run.method.text[7, 0])
    assert not run.method.text[0, 1].equal(run.method.text[7, 1])
    run.save(19, "run")
    assert "--format prompts" in refusal("export run --format lineage")
