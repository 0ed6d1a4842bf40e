"""`m3pl.fit`: how it compares and chooses, and what it says."""

import json
import logging
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score, balanced_accuracy_score

import m3pl
from benchmarks import fit as fit_benchmark
from clip_patch.text import TextTransformer
from clip_patch.vision import VisionTransformer
from m3pl.fitting import choice as choosing
from m3pl.fitting import folds, scoring
from m3pl.fitting.learners import Learner
from m3pl.heads import layer_probe
from m3pl.heads.ridge import affine, ridge_weights
from m3pl.methods import Candidate, Method
from m3pl.methods.registry import METHODS, MethodKind
from tests.helpers import assert_identical, cli, refusal
from tests.photos import NAMES, accuracy, answered, assert_learnt, fit, in_folders, misnamed, off_topic, photos

pytestmark = pytest.mark.usefixtures("shared_backbones")

ALL = set("ZeroshotCLIP LayerProbe RidgeProbe LinearProbe GDA TipAdapter TipAdapterF LPPlusPlus M3PLLite".split())
SHORT = {"TRAINER.M3PLLITE.STEPS": 6, "TRAINER.LPPLUSPLUS.TRAIN_EPOCH": 20, "TRAINER.TIPADAPTERF.TRAIN_EPOCH": 2}
HARD = ["coat", "pullover", "shirt"]


def choose(logits, labels, groups, untrained=0):
    return choosing.Choice(
        logits, labels, groups, [torch.zeros(len(labels), dtype=torch.bool)] * len(logits), untrained
    )


def compared(classifier):
    return {row["method"] for row in classifier.report.leaderboard}


def test_it_compares_every_candidate_from_one_pass_and_leaves_no_trace(monkeypatch, capfd):
    embedded, embed = [], VisionTransformer.embed
    monkeypatch.setattr(
        VisionTransformer, "embed", lambda tower, some: embedded.append(len(some)) or embed(tower, some)
    )

    def surroundings():
        states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        loggers = logging.getLogger("m3pl").level, len(logging.getLogger().handlers)
        return states, loggers, torch.get_num_threads(), torch.is_grad_enabled(), list(warnings.filters)

    fit(*photos(2))  # imports may change those
    before, embedded[:] = surroundings(), []
    classifier = fit(*misnamed(4), budget=10, settings=SHORT)
    assert compared(classifier) == ALL
    assert sum(embedded) == 12
    assert surroundings() == before and not list(Path().iterdir()) and capfd.readouterr().out == ""
    assert_learnt(classifier)
    assert all(name in repr(classifier.report) for name in ALL) and "(chosen)" in str(classifier.report)


def test_it_beats_zero_shot_where_names_are_not_enough_and_its_interval_holds():
    classes = [*HARD, "dress"]
    paths, labels = photos(48, classes, "val")
    test = photos(30, classes, "test")
    zero_shot = accuracy(m3pl.zero_shot(classes, "pocket"), *test)
    scores, held, overconfidence = [], [], []
    for draw in range(6):  # they share no photo
        classifier = fit(paths[draw::6], labels[draw::6])
        probabilities = classifier.probabilities(test[0])
        scores.append(np.mean(np.array(classifier.classnames)[probabilities.argmax(1)] == test[1]))
        held.append(classifier.report.interval[0] < scores[-1] < classifier.report.interval[1])
        overconfidence.append(float(probabilities.amax(1).mean()) - scores[-1])
    assert np.mean(scores) > zero_shot + 0.05
    assert sum(held) >= 5  # a 90% interval may miss one of six
    assert abs(np.mean(overconfidence)) < 0.1
    assert "lack of time" in str(classifier.report)


def test_the_simpler_method_wins_a_tie_and_choosing_does_not_flatter(monkeypatch):
    generator, labels, groups = torch.Generator().manual_seed(0), torch.arange(40) % 2, torch.arange(40)
    signal = 2.0 * torch.nn.functional.one_hot(labels)
    noisy = signal + torch.randn(1, 40, 2, generator=generator)
    assert choose([noisy, noisy + 0.01 * signal], labels, groups).winner == 0
    assert choose([noisy, noisy + signal], labels, groups).winner == 1
    other = 1.15 * signal + torch.randn(1, 40, 2, generator=torch.Generator().manual_seed(2))
    assert [choose([noisy, other], labels, groups, untrained).winner for untrained in (0, 1)] == [0, 1]
    assert [choose([first, noisy], labels, groups, 1).winner for first in (other, signal[None])] == [1, 0]
    for allowance in ("TIE", "NEGLIGIBLE"):  # with them, the first nearly always wins
        monkeypatch.setattr(choosing, allowance, 0)
    plain, corrected = [], []
    for _ in range(5):  # every method guesses, and so deserves a half
        choice = choose(list(torch.randn(30, 1, 40, 2, generator=generator)), labels, groups)
        plain.append(choice.held_out_score(choice.winner).score)
        corrected.append(choice.expected_score(choice.selection_bias(generator), 1).score)
    assert np.mean(plain) > 0.58 > 0.55 > np.mean(corrected)


def test_the_checks_of_learning_fail_when_fitting_is_switched_off(monkeypatch):
    assert_learnt(fit(*misnamed(2)))
    with pytest.raises(AssertionError, match="has not learnt"):
        assert_learnt(fit(*misnamed(2), method="ZeroshotCLIP"), at_least=0.2)
    monkeypatch.setattr(layer_probe, "ridge_weights", lambda *inputs: 0 * ridge_weights(*inputs))
    with pytest.raises(AssertionError, match="has not learnt"):
        assert_learnt(fit(*misnamed(2)), at_least=0.4)


def test_the_model_depends_on_neither_the_order_nor_the_form_of_the_images():
    paths, labels = photos(5, HARD)
    arrays = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    first = fit(paths, labels)
    second = fit(arrays[::-1], labels[::-1])
    torch.testing.assert_close(first.probabilities(paths), second.probabilities(paths), atol=1e-4, rtol=0)
    assert first.report.score == pytest.approx(second.report.score)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 15)), min_size=1, max_size=60))
def test_folds_keep_groups_whole_and_every_class_in_training(pairs):
    labels, groups = torch.tensor(pairs).T
    fold_of = folds.deal(labels, groups, torch.Generator().manual_seed(0))
    assert all(len(fold_of[groups == group].unique()) == 1 for group in groups.unique())
    assert all(labels[fold_of != fold].unique().equal(labels.unique()) for fold in range(folds.FOLDS))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 80))
def test_a_sample_spares_the_small_classes(sizes, most):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    counts = labels[folds.sample(labels, torch.Generator().manual_seed(0), most)].bincount()
    assert counts.sum() == min(sum(sizes), max(most, sum(min(size, 2) for size in sizes)))
    assert all(count == size or count >= counts.max() - 1 for count, size in zip(counts, sizes, strict=True))


@given(st.integers(0, 1000))
def test_scores_equal_scikit_learns(seed):
    generator = torch.Generator().manual_seed(seed)
    logits, weights = torch.randn(1, 30, 3, generator=generator), torch.rand(30, generator=generator)
    labels, multi_hot = (torch.arange(30) ** 2 // 7) % 3, torch.rand(30, 3, generator=generator) < 0.5
    answered_all = torch.zeros(30, dtype=torch.bool)
    expected = balanced_accuracy_score(labels, logits[0].argmax(1), sample_weight=weights)
    assert scoring.Scorer(logits, labels, answered_all)(weights) == pytest.approx(expected, abs=1e-5)
    expected = average_precision_score(multi_hot, logits[0], sample_weight=weights)
    assert scoring.Scorer(logits, multi_hot, answered_all)(weights) == pytest.approx(expected, abs=1e-5)


def test_calibration_finds_the_true_temperature():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert scoring.calibrate(4 * logits[None], labels).scale[0] == pytest.approx(0.25, rel=0.08)
    multi_hot = torch.bernoulli((logits - 1).sigmoid(), generator=generator)
    torch.testing.assert_close(scoring.calibrate(4 * logits[None], multi_hot)(4 * logits), logits - 1, atol=0.9, rtol=0)


@given(st.integers(0, 1000), st.sampled_from([6, 40]))
def test_the_ridge_head_without_names_is_ridge_regression(seed, count):
    from sklearn.linear_model import Ridge

    features, labels = torch.randn(count, 12, generator=torch.Generator().manual_seed(seed)), torch.arange(count) % 2
    plain = Ridge(0.4 * float(features.var(0, correction=0).sum())).fit(features, torch.eye(2)[labels])
    ours = affine(features, ridge_weights(features, labels, torch.zeros(2, 12), 0.4)) / 15
    np.testing.assert_allclose(ours, plain.predict(features), atol=1e-4)


def test_a_wrong_label_is_named_and_stays_out_of_the_saved_file():
    paths, labels = photos(12)
    classifier = fit(paths, ["trouser", *labels[1:]], output_dir="out")
    first = classifier.report.suspects[0]
    assert (first["image"], first["likelier"]) == (str(paths[0]), "bag")
    assert re.search(r"Weakest classes: bag \d+%, trouser \d+%\.", str(classifier.report))
    assert json.loads(Path("out/report.json").read_text())["suspects"] == classifier.report.suspects
    assert all(
        str(paths[0].parent).encode() not in Path("out", name).read_bytes()
        for name in ("model.safetensors", "README.md")
    )


def test_unlabelled_images_get_a_row_of_their_own_and_the_doubtful_are_listed():
    (paths, labels), (more, _) = photos(4, HARD), photos(15, HARD, "val")
    in_folders("loose", more, [""] * len(more))
    options = {"method": "RidgeProbe"}
    by_folder, by_blanks = (
        fit(paths, labels, unlabelled="loose", **options),
        fit(paths + more, labels + [None, ""] * 22 + [float("nan")], **options),
    )
    assert compared(by_folder) == {"RidgeProbe", "RidgeProbe with the unlabelled"}
    assert_identical(by_folder.logits(more), by_blanks.logits(more))
    best = by_blanks.probabilities(more).topk(2).values
    margins = dict(zip(map(str, more), best[:, 0] - best[:, 1], strict=True))
    assert len(set(by_blanks.report.to_label)) == 10
    assert max(margins[path] for path in by_blanks.report.to_label) <= np.median(list(margins.values()))


@pytest.mark.parametrize("stopped", ["GDA", "LayerProbe"])
def test_ctrl_c_keeps_the_best_so_far(stopped, monkeypatch):
    fit_one, pressed = Learner.fit, []

    def pressing(learner, *others):
        if learner.name == stopped and not pressed:
            pressed.append(True)
            raise KeyboardInterrupt
        return fit_one(learner, *others)

    monkeypatch.setattr(Learner, "fit", pressing)
    with pytest.raises(SystemExit, match="130"):
        cli("fit --backbone pocket", in_folders("photos", *misnamed(6)))
    kept = m3pl.load("fitted")
    assert kept.report.was_interrupted and "GDA" not in compared(kept) and "after Ctrl-C" in str(kept.report)
    assert kept.report.method == "LayerProbe"
    assert_learnt(kept)


def test_the_benchmark_records_no_fit_that_was_interrupted(monkeypatch):
    in_folders("clothes", *photos(4))
    in_folders("icons", off_topic(2), ["icon"] * 2)
    Path("sets.yaml").write_text("Clothes: {folder: clothes}\nIcons: {folder: icons}\n")
    words = "sets.yaml --root . --backbone pocket --only Clothes --shots 2 --budget 0 -o runs.csv --seeds".split()
    fit_benchmark.main([*words, "1"])
    finished = Path("runs.csv").read_text()
    assert len(finished.splitlines()) == 2

    def pressing(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("m3pl.fitting.comparison.Comparison._repeat", pressing)
    with pytest.raises(KeyboardInterrupt):
        fit_benchmark.main([*words, "2"])
    assert Path("runs.csv").read_text() == finished


def test_one_image_a_class_gives_a_model_and_no_figure(caplog):
    classifier = fit(*misnamed(1))
    assert classifier.report.score is None and "too few different images" in caplog.text
    assert_learnt(classifier, at_least=0.7)


def test_one_class_is_told_from_unknown_by_its_photos():
    classifier = fit(photos(10, ["trouser"])[0], ["part"] * 10)
    assert answered(classifier, photos(10, ["trouser"], "test")[0]).count("part") >= 9
    assert answered(classifier, photos(10, ["sandal"], "test")[0]).count(m3pl.UNKNOWN) >= 7
    assert set(answered(classifier, off_topic(10))) == {m3pl.UNKNOWN}


def test_a_rare_class_is_not_drowned():
    paths, labels = misnamed(30)
    classifier = fit(paths[:33] + paths[60:61], labels[:33] + labels[60:61])
    paths, labels = misnamed(10, "test")
    assert accuracy(classifier, paths[10:], labels[10:]) > 0.7
    assert "nothing is measured, of: bag" in str(classifier.report)


def test_many_images_are_compared_on_a_sample_and_the_winner_is_measured_on_all(monkeypatch):
    sizes = []
    learn = Learner.fit
    monkeypatch.setattr(Learner, "fit", lambda learner, *data: sizes.append(len(data[0])) or learn(learner, *data))
    monkeypatch.setattr(folds, "MAX_COMPARED", 12)
    classifier = fit(*misnamed(10), budget=5, settings=SHORT)
    assert compared(classifier) == ALL - {"TipAdapter", "TipAdapterF", "M3PLLite"}
    assert (classifier.report.images, len(classifier.decision.features)) == (30, 12)
    assert set(sizes) == {9, 30, 24}
    assert_learnt(classifier)


def test_any_trainer_can_be_named():
    classifier = fit(
        *misnamed(4), method="CoOp", settings={"OPTIM.MAX_EPOCH": 30, "OPTIM.LR": 0.02, "TRAINER.COOP.CSC": True}
    )
    assert (classifier.report.method, classifier.report.score) == ("CoOp", None)
    assert_learnt(classifier)


@pytest.mark.parametrize(("rank", "iterative"), [(-1, False), (10, False), (-1, True)])
def test_a_plug_ins_rank_changes_nothing_but_its_turn(rank, iterative, monkeypatch):
    class Means(Method):
        candidate = Candidate(rank)

        def __init__(self, clip, settings, class_count):
            super().__init__(clip, settings, class_count)
            self.means = torch.nn.Parameter(torch.zeros(class_count, clip.embed_size))

        def fit(self, classes, train, val):
            features, labels = train()
            self.means.data.index_add_(0, labels, features / features.norm(dim=1, keepdim=True) / len(labels))

        def text_features(self, classes):
            return torch.nn.functional.normalize(self.means, dim=-1)[None]

    Means.iterative = iterative
    kinds = ("ZeroshotCLIP", "RidgeProbe", "M3PLLite", "Means")
    monkeypatch.setattr(METHODS, "_items", METHODS.all() | {"Means": MethodKind("Means", Means)})
    ranked = [kind for kind in METHODS.candidates() if kind.name in kinds]
    monkeypatch.setattr(METHODS, "candidates", lambda: ranked)
    assert m3pl.zero_shot(NAMES, "pocket").report.method == "ZeroshotCLIP"
    classifier = fit(*misnamed(2), budget=5, settings={"TRAINER.M3PLLITE.STEPS": 1, "OPTIM.MAX_EPOCH": 1})
    assert compared(classifier) == set(kinds)
    assert_learnt(classifier)


def test_a_setting_that_no_method_reads_is_named_and_numpys_numbers_are_numbers(caplog):
    settings = {"TRAINER.COOP.N_CTX": np.int64(4), "TRAINER.RIDGEPROBE.PENALTY": np.float64(0.5), "OPTIM.LR": 0.1}
    classifier = fit(*photos(2), method="RidgeProbe", settings=settings, seed=np.int64(1), budget=np.float32(0))
    assert "reads TRAINER.COOP.N_CTX, OPTIM.LR." in caplog.text
    assert (classifier.cfg.SEED, classifier.method.settings.PENALTY) == (1, 0.5)


def test_a_second_fit_encodes_nothing_and_gives_the_same_model(monkeypatch):
    monkeypatch.setenv("M3PL_CACHE", str(Path("cache").absolute()))
    command = f"fit {in_folders('photos', *photos(3))} --backbone pocket --budget 0 --output-dir"
    cli(command, "uncached --no-cache")
    assert not Path("cache/features").exists()
    cli(command, "cold")
    with monkeypatch.context() as patch:
        patch.delattr(VisionTransformer, "embed")
        patch.delattr(TextTransformer, "embed")
        cli(command, "warm")
    logits = [m3pl.load(folder).logits("photos") for folder in ("uncached", "cold", "warm")]
    assert_identical(logits[1:], logits[:1] * 2)


def test_too_many_classes_are_refused_before_any_is_encoded():
    with pytest.raises(m3pl.InputError, match="100,001 classes"):
        m3pl.zero_shot([f"kind {number}" for number in range(100_001)], "pocket")


@pytest.mark.parametrize("missing", [None, float("nan"), "N/A", "unlabelled"])
def test_the_estimator_refuses_a_missing_label(missing):
    paths, labels = photos(1)
    with pytest.raises(m3pl.InputError, match="one label for every image"):
        m3pl.FewShotClassifier(backbone="pocket").fit(paths, [missing, *labels[1:]])


def test_the_command(caplog):
    in_folders("photos", *photos(5))
    Path("photos/bag/broken.jpg").write_text("no image")
    command = "fit photos --backbone pocket --budget 0"
    assert "1 of 16 images cannot be read" in refusal(command) and not Path("fitted").exists()
    said = cli(command, "--skip-unreadable --opts DATASET.TEMPLATE", ["a scan of a {}."])
    assert "90% interval" in said and m3pl.load("fitted").classes.template == "a scan of a {}."
    assert cli("predict fitted photos/sandal --format csv").count(",sandal,") == 5
    assert "model.safetensors exists" in refusal(command)
    assert "were trained on" in cli("train --eval-only --model-dir fitted --data photos --skip-unreadable").replace(
        "the model was", "were"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": NAMES}, "6 images and 3 labels"),
        ({"labels": None}, "have no labels"),
        ({"labels": [None] * 6}, "No image has a label"),
        ({"labels": np.eye(6)}, "rows of 0 and 1"),
        ({"labels": ["a_b", "A b"] * 3}, "read the same"),
        ({"labels": ["word " * 90, "b"] * 3}, "too long|tokens"),
        ({"labels": [["a", "b"], ["a"]] * 3, "method": "GDA"}, "cannot learn from several labels"),
        ({"method": "Ridge"}, "RidgeProbe"),
        ({"budget": "2"}, "number of minutes"),
        ({"train_on": "all"}, "train_on must list"),
        ({"train_on": ["test"]}, "pass --train-on train"),
        ({"groups": [1, 2]}, "6 images and 2 groups"),
        ({"cache": True}, "folder's path or None"),
        ({"seed": -1}, "0 or more"),
        ({"unlabelled": "nowhere"}, "does not exist"),
        ({"settings": {"DATASET.NUM_SHOTS": 1}}, "does not read DATASET.NUM_SHOTS"),
        ({"settings": {"DATASET.TEMPLATE": "a photo"}}, "{}"),
        ({"settings": {"TRAINER.GDA.AUGMENT_EPOCH": 2}, "method": "GDA"}, "encodes each image once"),
        ({"output_dir": __file__ + "/below"}, "Cannot write"),
    ],
)
def test_bad_input(options, message):
    paths, labels = photos(2)
    with pytest.raises(m3pl.InputError, match=message):
        fit(paths, **{"labels": labels} | options)
