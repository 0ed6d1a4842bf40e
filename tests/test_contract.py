"""What every registered method promises."""

import json

import pytest
import torch
from torch.testing import assert_close

import m3pl
from benchmarks.workloads import Workload
from clip_patch.errors import InputError
from clip_patch.backbone import Backbone
from clip_patch.weights.sources import find_weights
from m3pl.registry import METHODS
from tests.helpers import FASHION, assert_identical, cli, refusal, results, train

ALL = list(METHODS.all())
ITERATIVE = [name for name in ALL if METHODS.get(name).iterative]
NAMES = ["cat", "great white shark", "apple_pie", "737-800", "river"]


@pytest.fixture(scope="module", params=ALL)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    trainer = train(
        f"--trainer {request.param} --dataset-config-file configs/datasets/pocket_digits.yaml",
        f"--seed 1 --output-dir {folder} DATASET.NUM_SHOTS 16 DATASET.SUBSAMPLE_CLASSES base",
        "OPTIM.MAX_EPOCH 8 TEST.SPLIT val",
    )
    return trainer, folder


def some_images(trainer):
    return [trainer.data.root / path for path in trainer.data.val.paths[::25]]


def test_it_learns(run):
    trainer, folder = run
    if not trainer.model.learns:
        assert results(folder)["accuracy"] > 40  # chance is 20
        return
    untrained = train("--config-file", folder / "config.yaml", "--output-dir untrained --no-train")
    assert trainer.test("train") > untrained.test("train") + 3


def test_clip_stays_frozen(run):
    clip = run[0].model.clip
    assert not any(tensor.requires_grad for tensor in [*clip.parameters(), *clip.buffers()])
    assert_identical(clip.state_dict(), Backbone(find_weights("pocket")).state_dict())


def test_saving_and_loading_keep_the_logits_and_the_accuracy(run):
    trainer, folder = run
    cli(f"export {folder} -o prompts.safetensors")
    for source in (folder, folder / trainer.model.folder, "prompts.safetensors"):
        classifier = m3pl.load(source)
        pixels = classifier.preprocess(some_images(trainer))
        assert_close(classifier.logits(pixels), trainer.model_inference(pixels), atol=1e-5, rtol=0)
    train("--eval-only --model-dir prompts.safetensors --output-dir again")
    assert results("again")["correct"] == results(folder)["correct"]
    assert results("again")["settings"] == results(folder)["settings"]  # or reports would keep them apart


def test_it_predicts_unseen_names_or_says_why_not(run):
    trainer, folder = run
    if reason := trainer.model.tied_to_classes(trainer.model.settings):
        with pytest.raises(InputError, match=reason):
            m3pl.load(folder, NAMES)
        return
    logits = m3pl.load(folder, NAMES).logits(some_images(trainer))
    reordered = m3pl.load(folder, NAMES[:0:-1]).logits(some_images(trainer))
    assert logits.std(1).min() > 0
    assert_close(reordered, logits[:, 1:].flip(1), atol=2e-4, rtol=0)


def test_the_run_folder_is_complete(run):
    trainer, folder = run
    names = {path.name for path in folder.iterdir()}
    assert {"log.txt", "config.yaml", "results.json", "predictions.csv", "tensorboard"} <= names
    assert len((folder / "predictions.csv").read_text().splitlines()) == 1 + results(folder)["total"]
    if trainer.model.learns:
        assert len(json.loads((folder / "shots.json").read_text())["train"]) == 5 * 16


@pytest.mark.parametrize("trainer", ITERATIVE)
def test_micro_batches_and_class_chunks_keep_the_gradients(trainer):
    clip, found = Backbone(find_weights("pocket")), []
    for micro_batch in (0, 1, 3):
        work = Workload(clip, trainer, 7, NAMES * 6, micro_batch=micro_batch)
        terms = work.stepper.gradients(work.images, work.labels, 0)
        found.append((terms, [parameter.grad for parameter in work.method.parameters()]))
    for terms, gradients in found[1:]:
        assert_close(terms, found[0][0], atol=1e-4, rtol=1e-5)
        for gradient, whole in zip(gradients, found[0][1], strict=True):
            assert_close(gradient, whole, atol=1e-4 * float(whole.abs().max()), rtol=0)


@pytest.mark.parametrize("trainer", ITERATIVE)
def test_a_step_stays_on_its_device_and_never_waits_for_it(trainer):
    """The meta device has no values, so any .item() or stray CPU tensor fails."""
    work = Workload(Backbone(find_weights("pocket")).to("meta"), trainer, 4, NAMES, micro_batch=3)
    work.step()
    assert all(parameter.grad.is_meta for parameter in work.method.parameters())
    assert work.evaluation()().shape[::2] == (4, len(NAMES))


@pytest.mark.parametrize("trainer", [name for name in ALL if METHODS.get(name).learns])
def test_evaluating_without_a_model_is_an_error(trainer):
    assert "--model-dir" in refusal(f"train --trainer {trainer} {FASHION} --eval-only")


def test_running_out_of_memory_backs_off_to_the_same_gradients(monkeypatch):
    clip = Backbone(find_weights("pocket"))
    whole, tight = (Workload(clip, "M3PL", 8, NAMES, {"N_PROMPTS": 2}) for _ in range(2))
    whole.step()
    stem = clip.vit.stem

    def small_device(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return stem(images)

    monkeypatch.setattr(clip.vit, "stem", small_device)
    tight.step()
    assert tight.stepper.micro_batch == 2
    assert_close(tight.method.text.grad, whole.method.text.grad, atol=1e-3, rtol=1e-4)
