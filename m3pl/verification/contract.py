"""What every method promises. Each check takes a short trained run, and raises if the promise is broken."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.testing import assert_close

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from clip_patch.text import DEFAULT_CHUNK_TOKENS
from clip_patch.weights.sources import POCKET, find_weights
from m3pl.api.export import export_prompts
from m3pl.api.loading import load
from m3pl.api.request import RunRequest
from m3pl.api.train import train
from m3pl.config.defaults import BACKBONE, TRAINER
from m3pl.methods import Classes
from m3pl.methods.registry import METHODS
from m3pl.runs import files
from m3pl.runs.restore import restore, snapshot
from m3pl.support.installation import CONFIGS
from m3pl.support.processes import Processes
from m3pl.training.plan import Resources
from m3pl.training.stepper import Stepper
from m3pl.training.trainer import Trainer

UNSEEN = ("cat", "great white shark", "apple_pie", "737-800", "river")
SHOTS, SMALL_STEP = 16, 1e-3
_SHORT_RUN = {
    "DEVICE": "cpu",
    "DATASET.NUM_SHOTS": SHOTS,
    "DATASET.SUBSAMPLE_CLASSES": "base",
    "DATASET.TEST_SHOTS": 10,
    "DATALOADER.NUM_WORKERS": 0,
    "OPTIM.MAX_EPOCH": 8,
    "TEST.SPLIT": "val",
}


class Trial:
    """A method, trained on five digits."""

    def __init__(
        self, name: str, backbone: str, scratch: Path, resources: Resources, overrides: Mapping[str, Any] = {}
    ) -> None:
        recipe = CONFIGS / METHODS.get(name).recipe_file(POCKET)
        settings = {TRAINER: name, BACKBONE: backbone, "SEED": 1}
        self.request = RunRequest(
            "configs/datasets/pocket_digits.yaml",
            str(recipe) if recipe.exists() else "",
            settings,
            {**_SHORT_RUN, **overrides},
        )
        self.scratch, self.folder, self.resources = scratch, scratch / "run", resources
        self.trainer = self.run("run")
        self.method = self.trainer.method
        batch = next(iter(self.trainer.evaluator.loader(self.trainer.data.val.take(range(0, 49, 7)), Processes())))
        self.images, self.labels = self.trainer.evaluator.normalise(batch["img"]), batch["label"]

    def run(self, folder: str, **changes: Any) -> Trainer:
        request = replace(self.request, **changes).overridden({"OUTPUT_DIR": str(self.scratch / folder)})
        trainer = train(request, resources=self.resources).trainer
        assert trainer is not None
        return trainer

    @torch.no_grad()
    def logits(self, trainer: Trainer | None = None) -> Tensor:
        trainer = trainer or self.trainer
        return trainer.evaluator.predictor(trainer.method).forward(self.images).mean(1)

    def stepper(self, micro_batch: int = 0, clip: Backbone | None = None) -> Stepper:
        """For a copy of the trained method."""
        cfg, classes = self.trainer.cfg.clone(), self.trainer.classes
        cfg.TRAIN.update(MICRO_BATCH=micro_batch)
        method = METHODS.get(cfg.TRAINER.NAME).build(cfg, clip or self.method.clip, len(classes))
        saved = snapshot(self.method, cfg, classes, 1)
        restore(method, cfg, replace(saved, backbone_sha256=""), classes.names)
        method.step_count = self.method.step_count
        return Stepper(method, cfg, classes, Processes(), method.train_step)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def it_learns(trial: Trial) -> None:
    def training_loss(trainer: Trainer) -> float:
        predictor = trainer.evaluator.predictor(trainer.method)
        with torch.no_grad():
            logits = [predictor.logits(features) for _, features in trainer.evaluator.batches(predictor, "train")]
        return float(F.cross_entropy(torch.cat(logits).mean(1), torch.from_numpy(trainer.data.train.labels)))

    after, before = training_loss(trial.trainer), training_loss(trial.run("untrained", no_train=True))
    require(after < before, f"the training images' cross-entropy went from {before:.3f} to {after:.3f}")


def the_backbone_stays_as_it_was(trial: Trial) -> None:
    clip = trial.method.clip
    require(clip.is_as_loaded, "the backbone was changed; return edits from vision_edits() or text_edits() instead")
    fresh = Backbone(find_weights(trial.trainer.cfg.MODEL.BACKBONE.NAME))
    assert_close(clip.state_dict(), fresh.state_dict(), atol=0, rtol=0)


def it_is_evaluated_in_eval_mode(trial: Trial) -> None:
    method, modes, logits = trial.method.train(), [], trial.method.logits

    def watched(*inputs: Any) -> Tensor:
        modes.append(any(module.training for module in method.modules()))
        return logits(*inputs)

    vars(method)["logits"] = watched
    try:
        first, second = trial.logits(), trial.logits()
    finally:
        del vars(method)["logits"]
    require(modes and not any(modes), "a submodule stays in training mode after eval()")
    require(first.equal(second), "two predictions of the same images differ; draw at random only if self.training")
    require(method.training, "evaluating did not put it back in training mode")


def saving_and_loading_keep_its_predictions(trial: Trial) -> None:
    exported, expected = trial.scratch / "exported.safetensors", trial.logits()
    export_prompts(load(trial.folder, device="cpu"), exported)
    for source in (trial.folder / trial.method.folder, exported):
        loaded = load(source, device="cpu")
        assert_close(dict(loaded.method.named_buffers()), dict(trial.method.named_buffers()), atol=0, rtol=0)
        difference = float((loaded.logits(trial.images) - expected).abs().max())
        require(difference <= 1e-5, f"its logits move by {difference:.2g}; keep all state in parameters and buffers")
    again = trial.run("again", eval_only=True, model=str(exported))
    first, second = (
        json.loads(Path(each.cfg.OUTPUT_DIR, files.RESULTS_FILE).read_bytes()) for each in (trial.trainer, again)
    )
    require(first["correct"] == second["correct"], "--eval-only gives another accuracy")
    require(
        first["settings"] == second["settings"], "--eval-only records other settings, which reports would keep apart"
    )


def cached_features_are_its_own(trial: Trial) -> None:
    evaluator = trial.trainer.evaluator
    predictor, loader = evaluator.predictor(trial.method), evaluator.loader(trial.trainer.data.val, Processes())
    with torch.no_grad():
        cached, computed = (
            torch.cat([features for _, features in evaluator.batches(predictor, "val", own)]) for own in (None, loader)
        )
    assert_close(cached, computed, atol=1e-6, rtol=0)


def it_predicts_unseen_names_or_says_why_not(trial: Trial) -> None:
    if reason := trial.method.tied_to_classes(trial.method.settings):
        try:
            load(trial.folder, UNSEEN, device="cpu")
        except InputError as error:
            require(reason in str(error), f"the refusal does not give the reason: {error}")
            return
        raise AssertionError("it is tied to its classes, and yet took others")
    others = UNSEEN[::-1] if trial.method.judges_classes_together else UNSEEN[:0:-1]
    logits, reordered = (load(trial.folder, names, device="cpu").logits(trial.images) for names in (UNSEEN, others))
    require(logits.std(1).min() > 0, "all the names get the same logit")
    require(
        reordered.shape[1] == len(others) and reordered.allclose(logits.flip(1)[:, : len(others)], atol=2e-4, rtol=0),
        "a class's logit depends on its place or on the other classes; if it must, define tied_to_classes()",
    )


def its_run_folder_is_complete(trial: Trial) -> None:
    folder, data = trial.folder, trial.trainer.data
    wanted = {files.LOG_FILE, files.CONFIG_FILE, files.RESULTS_FILE, files.PREDICTIONS_FILE, files.TENSORBOARD_FOLDER}
    require(wanted <= {path.name for path in folder.iterdir()}, f"it lacks one of {', '.join(sorted(wanted))}")
    require(
        len((folder / files.PREDICTIONS_FILE).read_bytes().splitlines()) == 1 + len(data.val), "predictions are missing"
    )
    if trial.method.learns:
        shots = json.loads((folder / files.SHOTS_FILE).read_bytes())["train"]
        require(len(shots) == SHOTS * len(data.classnames), "shots are missing")


def micro_batches_keep_its_gradients(trial: Trial) -> None:
    found = []
    for micro_batch in (0, 1, 3):
        stepper = trial.stepper(micro_batch)
        stepper.method.eval()  # dropout would draw other masks for other parts
        if not stepper.method.tied_to_classes(stepper.method.settings) and not stepper.method.objectives:
            stepper.classes = Classes(
                UNSEEN * (6 if trial.method.clip.spec.causal else 1)
            )  # enough to be encoded in chunks
        terms = stepper.gradients(trial.images, trial.labels, 0)
        found.append(
            (terms, [parameter.grad for parameter in stepper.method.parameters() if parameter.grad is not None])
        )
    for terms, gradients in found[1:]:
        assert_close(terms, found[0][0], atol=1e-4, rtol=1e-5)
        for gradient, whole in zip(gradients, found[0][1], strict=True):
            assert_close(gradient, whole, atol=1e-4 * float(whole.abs().max()) + 1e-7, rtol=0)


def its_gradient_lowers_its_loss(trial: Trial) -> None:
    stepper = trial.stepper()
    stepper.method.eval()

    def loss() -> float:
        return sum(float(term.sum()) for term in stepper.gradients(trial.images, trial.labels, 0).values())

    before, moved = loss(), [(each, each.grad) for each in stepper.method.parameters() if each.grad is not None]
    length = torch.cat([gradient.flatten() for _, gradient in moved]).norm()
    with torch.no_grad():
        for parameter, gradient in moved:
            parameter.sub_(SMALL_STEP * gradient / length)
    after = loss()
    require(after < before, f"a small step against the gradient took the loss from {before:.6f} to {after:.6f}")


def each_group_keeps_its_own_rate(trial: Trial) -> None:
    stepper = trial.stepper()
    own = [group["lr"] for group in stepper.optimizer.param_groups]
    stepper.step(trial.images, trial.labels, 11, 5)
    factor = stepper.method.rate(stepper.cfg, 11, 5) / stepper.cfg.OPTIM.LR
    assert_close(
        [group["lr"] for group in stepper.optimizer.param_groups], [factor * rate for rate in own], atol=0, rtol=1e-9
    )


def a_step_stays_on_its_device_and_never_waits_for_it(trial: Trial) -> None:
    """The meta device has no values, so any .item() or stray CPU tensor fails."""
    stepper = trial.stepper(4, Backbone(find_weights(trial.trainer.cfg.MODEL.BACKBONE.NAME)).to("meta"))
    images, method = trial.images.to("meta"), stepper.method
    method.text_cache.chunk_tokens = DEFAULT_CHUNK_TOKENS  # each operation on that device is slow
    stepper.step(images, trial.labels, 0, 5)
    learnt = [parameter for parameter in method.parameters() if parameter.requires_grad]
    require(all(each.grad is not None and each.grad.is_meta for each in learnt), "a learnt tensor got no gradient")
    logits = method.logits(method.image_features(images), method.prepare(stepper.classes))
    require(logits.shape[::2] == (len(images), len(stepper.classes)), "logits() must give (images, pairs, classes)")


def checks_for(trial: Trial) -> list[Callable[[Trial], None]]:
    checks: list[Callable[[Trial], None]] = [
        the_backbone_stays_as_it_was,
        it_is_evaluated_in_eval_mode,
        saving_and_loading_keep_its_predictions,
        cached_features_are_its_own,
        it_predicts_unseen_names_or_says_why_not,
        its_run_folder_is_complete,
    ]
    if trial.method.learns and trial.trainer.cfg.MODEL.BACKBONE.NAME == POCKET:  # random weights see too little
        checks.append(it_learns)
    if trial.method.iterative:
        checks += [its_gradient_lowers_its_loss, micro_batches_keep_its_gradients, each_group_keeps_its_own_rate]
        checks.append(a_step_stays_on_its_device_and_never_waits_for_it)
    return checks
