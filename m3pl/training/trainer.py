"""The one trainer. `train` is its own loop; Dassl's loop calls the pieces that follow it."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clip_patch.errors import InputError
from m3pl.data.loaders import Batch, TrainLoader, unlabelled_batches
from m3pl.evaluation import results
from m3pl.evaluation.adaptation import adapted_scores, check_adaptable
from m3pl.evaluation.ensemble import Ensemble, check_image_count, check_several_pairs
from m3pl.evaluation.evaluator import Evaluator
from m3pl.evaluation.predictor import Predictor
from m3pl.methods import Classes, LabelledFeatures, Teacher
from m3pl.methods.building import build_method
from m3pl.methods.output_checks import blaming_wrong_shapes
from m3pl.methods.protocols import RecordsFrozenPass
from m3pl.methods.wording import warn_of_lost_names
from m3pl.runs import store
from m3pl.runs.checkpoint import Checkpoint, read_safetensors
from m3pl.runs.history import History
from m3pl.runs.identity import choosing_on_val
from m3pl.runs.restore import restore, snapshot
from m3pl.support.logs import listing, progress, say, warn
from m3pl.support.seeds import FITTING, seeded
from m3pl.support.stopping import watching_for_stop
from m3pl.training.callbacks import Callback, TensorBoard
from m3pl.training.distillation import Distillation
from m3pl.training.periodic import SaveTimer
from m3pl.training.plan import RunPlan
from m3pl.training.progress import Meter, ProgressReport
from m3pl.training.stepper import Stepper
from m3pl.training.teachers import lacking_teacher

DIVERGED = "The loss became non-finite"
NO_LABEL = -1


class Trainer:
    def __init__(self, plan: RunPlan, callbacks: Sequence[Callback] = ()) -> None:
        assert plan.backbone is not None
        cfg, data, clip = plan.cfg, plan.data, plan.backbone
        self.cfg, self.data, self.processes, self._started = cfg, data, plan.processes, time.monotonic()
        self.evaluator = Evaluator(clip, cfg, data, self.processes, plan.features)
        self.classes = self.evaluator.classes
        self.method = build_method(cfg, clip, len(self.classes))
        if isinstance(self.method, RecordsFrozenPass):
            self.method.recordings.limit(cfg.TRAIN.CACHE_GB, self.processes.size)
        self.history, self.callbacks = plan.history, list(callbacks)
        # These two cover all the times that the run was resumed.
        self.seconds = 0.0  # of training
        self.steps_by_precision: Counter[str] = Counter()
        self.precision = str(clip.dtype).removeprefix("torch.")
        self._resumed_at = (0, 0)  # whole epochs, and steps of the next
        self._clock_read = 0.0
        self.loaded: Checkpoint | None = None  # what is evaluated, if it is not this run's last step
        if plan.checkpoint is not None and plan.eval_only:
            self.load(plan.checkpoint)
        elif plan.checkpoint is not None:  # training starts afresh from these prompts
            self._restore(plan.checkpoint, buffers=False)
        self.training_data = data.unlabelled if self.method.trains_without_labels and data.unlabelled else data
        self.training_classes = trained_on = self._training_classes(has_teacher=plan.teacher is not None)
        if self.training_data is not data and cfg.TEST.FINAL_MODEL == "best_val" and not self._has_val:
            raise InputError(
                f"The data set has no validation images apart from its test images, and {cfg.TRAINER.NAME} chooses no "
                "epoch on those. Set TEST.FINAL_MODEL last_step, or DATASET.HOLD_OUT_VAL True."
            )
        self.teacher_source = plan.teacher
        self.teacher: Teacher | None = None
        self.distillation: Distillation | None = None
        if plan.teacher is not None and self.method.uses_teacher:
            labelled = None if plan.eval_only else self.classes.names
            self.teacher = self.method.teacher = plan.teacher.load(trained_on, cfg.INPUT, labelled)
        elif plan.teacher is not None:
            self.teacher = plan.teacher.load(trained_on, cfg.INPUT)
            self.distillation = Distillation(self.method, self.teacher)
        if self.method.wording is not None:
            self.method.text_cache.sentences(trained_on, self.method.wording)  # refuses an overlong name at once
        warn_of_lost_names(trained_on.names, clip.tokenizer)
        if cfg.TEST.EARLY_EXIT or cfg.TEST.WEIGH_PAIRS:  # refused now, and not after training
            check_several_pairs(self.method)
            check_image_count(len(data.paths_beside(cfg.TEST.SPLIT) or data.part(cfg.TEST.SPLIT)))
        if cfg.TEST.ADAPT:
            check_adaptable(self.evaluator, self.method)
        self.stepper: Stepper | None = None
        if self.method.iterative:
            train_step = (self.distillation or self.method).train_step
            self.stepper = Stepper(self.method, cfg, trained_on, self.processes, train_step)
        self.loader = TrainLoader(
            cfg,
            self.training_data,
            clip.device,
            self.processes,
            self.method.batches,
            self.method.views,
            squash=clip.spec.preprocessing.squash,
            stacks_views=self.method.compared_views > 0,
        )
        self._planned_steps = self._plan_steps()
        self.epochs: int = math.ceil(self._planned_steps / len(self.loader)) or cfg.OPTIM.MAX_EPOCH
        self.epochs = self.epochs if self.method.iterative else 1
        self.method.step_count = self._planned_steps or self.epochs * len(self.loader)
        self.best_result = -math.inf
        self._unlabelled: Iterator[Batch] | None = None
        learnt = sum(parameter.numel() for parameter in self.method.parameters())
        say(f"Backbone: {clip.origin}")
        say(f"{cfg.TRAINER.NAME} learns {learnt:,} values, on {clip.device} in {self.precision}")

    def train(self, on_report: Callable[[ProgressReport], None] | None = None) -> None:
        cfg, keeps_best = self.cfg, self.cfg.TEST.FINAL_MODEL == "best_val"
        done = self.resume(cfg.RESUME or cfg.OUTPUT_DIR)
        with ExitStack() as stack:
            if self.processes.writes:
                self.callbacks.append(stack.enter_context(closing(TensorBoard(Path(cfg.OUTPUT_DIR)))))
                stack.callback(self.callbacks.pop)
            with closing(self.loader):
                for epoch in progress(range(done, self.epochs), "Epochs"):
                    self.run_epoch(epoch, partial(self._take_steps, epoch, on_report))
                    if keeps_best and (result := self.test("val", epoch=epoch)) > self.best_result:
                        self.best_result = result
                        self.save(epoch, best_result=result)
                    self.save(epoch)
            say("Finish training\nFinished training")  # the lineage's parsers disagree on which line to expect
            if not cfg.TEST.NO_TEST:
                say("Deploy the model with the best val performance" if keeps_best else "Deploy the last-epoch model")
                if keeps_best:
                    self.load(store.read_checkpoint(cfg.OUTPUT_DIR))
                    self.loaded = self.loaded and replace(self.loaded, history=self.history)
                self.test(epoch=self.epochs - 1)
        say(f"Elapsed: {timedelta(seconds=round(time.monotonic() - self._started))}")

    def run_epoch(self, epoch: int, take_steps: Callable[[], None]) -> None:
        """``take_steps`` calls `step` for each batch."""
        if self.method.uses_teacher and self.teacher is None:
            raise lacking_teacher(self.cfg.TRAINER.NAME)
        self.method.train()
        self._clock_read = self.evaluator.clock()
        try:
            with blaming_wrong_shapes(self.method, self.training_classes):
                if epoch == 0 and self._resumed_at == (0, 0):
                    self._fit()
                if self.stepper is not None:
                    take_steps()
                    self.method.end_epoch(epoch + 1, self.epochs)
        except (OverflowError, RuntimeError) as error:
            if isinstance(error, OverflowError) or "without overflow" in str(error):
                raise InputError(
                    "A learning rate or a loss weight is too large for float32. Lower it in the settings."
                ) from None
            raise
        self._stop_if_diverged(epoch)
        self._count_seconds()

    def step(self, batch: Batch, number: int, steps_per_epoch: int) -> dict[str, Tensor]:
        """Take step ``number`` of the run, from 0. Returns the loss, and its terms if there are several."""
        assert self.stepper is not None
        self.method.step_count = min(self._planned_steps or sys.maxsize, self.epochs * steps_per_epoch)
        is_taken = divmod(number, steps_per_epoch) < self._resumed_at
        if is_taken or number >= self.method.step_count:  # Dassl's loop takes whole epochs
            return {}
        normalise, unlabelled = self.evaluator.normalise, None
        labels = batch["label"]
        if self.method.trains_without_labels:
            labels = torch.full_like(labels, NO_LABEL)
        elif self.data.unlabelled is not None:
            steps, size = range(number, self.epochs * steps_per_epoch), len(batch["label"])
            self._unlabelled = self._unlabelled or unlabelled_batches(
                self.cfg, self.data.unlabelled, steps, size, self.method.clip.device, self.processes
            )
            unlabelled = normalise(next(self._unlabelled)["img"])
        images = normalise(batch["img"])
        terms = self.stepper.step(images, labels, number, steps_per_epoch, unlabelled, batch.get("keys"))
        self.steps_by_precision[self.precision] += 1
        summary = {name: term.sum() for name, term in terms.items()}
        total = {"loss": torch.stack(list(summary.values())).sum()} if summary else {}
        return total | summary if len(summary) > 1 else total

    def test(self, split: str | None = None, loader: Iterable[Batch] | None = None, epoch: int = 0) -> float:
        """Return the accuracy. Without ``split`` this is the run's final test, and it is recorded."""
        part, evaluator = split or self.cfg.TEST.SPLIT, self.evaluator
        if not len(self.data.part(part)):
            raise InputError(f"The data set has no {part} images. Set TEST.SPLIT test and TEST.FINAL_MODEL last_step.")
        say(f"Evaluate on the *{part}* set")
        with blaming_wrong_shapes(self.method, self.classes):
            predictor = evaluator.combined(evaluator.predictor(self.method), part)
            started = evaluator.clock()
            if self.cfg.TEST.ADAPT and isinstance(predictor, Predictor) and split is None:
                scores = adapted_scores(evaluator, predictor, part)
            else:
                scores = evaluator.scores(predictor, part, loader)
        test_seconds = evaluator.clock() - started
        results.print_scores(scores, self.data, self.cfg, part)
        self._tell({f"{part}/accuracy": scores.accuracy()}, min((epoch + 1) * len(self.loader), self.method.step_count))
        if split is not None:
            return scores.accuracy()

        extra: dict[str, Any] = {"checkpoint": self.loaded and str(self.loaded.path)}
        model = self.loaded or self._snapshot(self.epochs)
        if model.unfinished:
            extra["unfinished_epoch"] = model.epoch
        if self.method.trains_without_labels:
            extra["adapted"] = True
        if isinstance(predictor, Ensemble):
            passes = sum(self.processes.collect(predictor.passes)) / len(scores.labels)
            extra |= {"pairs_per_image": passes, "pair_weights": predictor.weights.tolist()}
            say(f"An image took {passes:.2f} of {len(predictor.weights)} pairs")
            if not self.data.paths_beside(part):
                warn(f"With no other images, calibration took {part} images. The results are marked as transductive.")
                extra["transductive"] = True
        if self.data.is_own and self.method.learns:
            zero_shot = evaluator.scores(evaluator.predictor(), part)
            results.print_comparison(scores, zero_shot, self.data, self.cfg.TRAINER.NAME)
            extra["zero_shot_accuracy"] = zero_shot.accuracy()
        if self.processes.writes:
            extra |= {"model_sha256": model.sha256, "stage": model.stage, "seconds": time.monotonic() - self._started}
            extra["precision"] = {"training_steps": model.steps_by_precision, "test": self.precision}
            extra |= {"training_seconds": model.seconds or None, "test_seconds": test_seconds}
            extra["learnt_values"] = sum(parameter.numel() for parameter in self.method.parameters())
            training, digest = self.loaded.config if self.loaded else None, self.method.clip.digest
            history = model.history if self.method.learns else History(chosen_on=(model.history or History()).chosen_on)
            results.write_results(scores, self.data, self.cfg, training, history, digest, **extra)
        return scores.accuracy()

    def save(self, epoch: int, directory: str = "", best_result: float | None = None) -> None:
        """Save after ``epoch``, counted from 0: to resume from, or with ``best_result`` as the best model."""
        if self.processes.writes:
            checkpoint = self._snapshot(epoch + 1)
            self._write(replace(checkpoint, is_best=best_result is not None, val_result=best_result), directory)
        self.processes.collect(None)  # the others may load it next

    def _save_within_epoch(self, epoch: int, steps: int) -> None:
        """This waits for no other process, since each goes by its own clock. A diverged state is never saved."""
        if self.processes.writes and self.stepper is not None and self.stepper.is_finite_here():
            self._count_seconds()
            self._write(replace(self._snapshot(epoch), step=steps))

    def _write(self, checkpoint: Checkpoint, directory: str = "") -> None:
        if self.stepper is not None and not checkpoint.is_best:
            checkpoint.resume |= self.stepper.state()
        store.save_checkpoint(checkpoint, self.checkpoint_folder(directory), self.cfg.TRAIN.CHECKPOINT_FREQ)

    def _count_seconds(self) -> None:
        now = self.evaluator.clock()
        self.seconds += now - self._clock_read
        self._clock_read = now

    def _snapshot(self, epoch: int) -> Checkpoint:
        checkpoint = snapshot(self.method, self.cfg, self.classes, epoch)
        return replace(
            checkpoint,
            epochs=self.epochs,
            seconds=self.seconds,
            steps_by_precision=dict(self.steps_by_precision),
            seen=sorted(self.data.seen),
            history=self.history,
        )

    def load(self, checkpoint: Checkpoint) -> None:
        self.loaded = self._restore(checkpoint, buffers=True)

    def resume(self, directory: str) -> int:
        """Return the number of epochs already done."""
        files = store.saved_files(self.checkpoint_folder(directory), lineage=False)
        if (path := store.latest(files)) is None:
            if self.cfg.RESUME:
                raise InputError(
                    f"{directory} holds no m3pl checkpoint to resume. "
                    "To start from other prompts, set MODEL.INIT_WEIGHTS."
                )
            return 0
        advice = "Restore it from a copy, or delete it to resume from an earlier checkpoint or the start."
        checkpoint = self._restore(read_safetensors(path, advice), buffers=True)
        store.check_best_is_kept(checkpoint)
        self.history = checkpoint.history or self.history  # `fit` may have added to it
        self.seconds = checkpoint.seconds
        self._resumed_at = (checkpoint.epoch, checkpoint.step)
        if self.stepper is not None:
            self.stepper.load_state(checkpoint.resume)
            self._continue_counting_steps(checkpoint)
        if store.BEST in files:
            best = read_safetensors(files[store.BEST])
            self.best_result = best.val_result or 0.0
            if self.processes.writes and Path(directory).resolve() != Path(self.cfg.OUTPUT_DIR).resolve():
                store.save_checkpoint(best, self.checkpoint_folder(), 0)
        say(f"Resuming after {checkpoint.position_in_words} of {self.epochs}")
        return checkpoint.epoch

    def _continue_counting_steps(self, checkpoint: Checkpoint) -> None:
        earlier = checkpoint.steps_by_precision
        taken = min(checkpoint.epoch * len(self.loader) + checkpoint.step, self.method.step_count)
        self.steps_by_precision = Counter(earlier or {"unrecorded": taken})  # formats 1 and 2 did not record it
        if checkpoint.unfinished and earlier and self.precision not in earlier:
            warn(f"The run was in {listing(earlier)} so far, and goes on in {self.precision}. Its results will say so.")

    @property
    def _has_val(self) -> bool:
        return len(self.data.val) > 0 and not self.data.val_is_test

    def _training_classes(self, *, has_teacher: bool) -> Classes:
        """A teacher may also be asked about further names, which follow those that have labels."""
        names = self.training_data.classnames
        extra = [name for name in self.cfg.DISTILL.CLASSES if has_teacher and name not in names]
        return replace(self.classes, names=(*names, *extra))

    def _plan_steps(self) -> int:
        """0 where the run goes by epochs."""
        cfg, labels = self.cfg, torch.from_numpy(self.training_data.train.labels)
        if cfg.OPTIM.MAX_EPOCH or not self.method.iterative:
            return 0
        steps = self.method.planned_steps(labels, cfg.DATALOADER.TRAIN_X.BATCH_SIZE) if len(labels) else 1
        if not steps:
            raise InputError(f"OPTIM.MAX_EPOCH must be at least 1 for {cfg.TRAINER.NAME}, but is 0.")
        return steps

    def _fit(self) -> None:
        def val() -> LabelledFeatures:
            self.history = self.history and choosing_on_val(self.history, self.data)
            return self.evaluator.frozen_features("val")

        train = partial(self.evaluator.frozen_features, "train", recorder=self.method)
        with seeded(self.cfg.SEED, FITTING, device=self.method.clip.device):
            classes = self.classes if self.distillation else self.training_classes
            self.method.fit(classes, train, val if self._has_val else None)
            for objective in self.method.objectives:
                objective.fit(self.classes, train)
        if self.stepper is not None:
            self.stepper.make_optimizer()  # `fit` may have replaced parameters
        if self.distillation is not None and not self.cfg.MODEL.INIT_WEIGHTS:
            self.distillation.start_from_first_pair()

    def _take_steps(self, epoch: int, on_report: Callable[[ProgressReport], None] | None) -> None:
        count = len(self.loader)
        first = self._resumed_at[1] if epoch == self._resumed_at[0] else 0
        last = min(count, self.method.step_count - epoch * count)
        batches = itertools.islice(self.loader.epoch(epoch, self.epochs, first), last - first)
        meter = Meter(self.processes)
        timer = SaveTimer()
        with watching_for_stop() as stop:
            for taken, batch in enumerate(progress(batches, "Batches", last - first), start=first + 1):
                meter.add(time.monotonic(), self.step(batch, epoch * count + taken - 1, count))
                # A signal waits only while there are unsaved steps, which are then short ones. Several processes
                # cannot wait, because the signal may reach them in different steps.
                stop.postpones = self.processes.size == 1
                if timer.is_due or stop.is_waiting:
                    with timer.saving():
                        self._save_within_epoch(epoch, taken)
                    stop.postpones = False
                    stop.raise_if_waiting()
                if taken % self.cfg.TRAIN.PRINT_FREQ == 0 or taken == last:
                    self._report(epoch, taken, meter, on_report)

    def _report(self, epoch: int, taken: int, meter: Meter, on_report: Callable[[ProgressReport], None] | None) -> None:
        assert self.stepper is not None
        self._stop_if_diverged(epoch)
        report = ProgressReport(epoch + 1, self.epochs, taken, len(self.loader), *meter.read(), self.stepper.rate)
        say(str(report))
        values = report.means | {"lr": report.rate}
        self._tell({f"train/{name}": value for name, value in values.items()}, report.step)
        if on_report is not None:
            on_report(report)

    def _stop_if_diverged(self, epoch: int) -> None:
        if self.stepper is not None and not self.stepper.is_finite():
            kept = store.latest(store.saved_files(self.checkpoint_folder(), lineage=False))
            raise FloatingPointError(
                f"{DIVERGED} in epoch {epoch + 1}. "
                + (f"The last good checkpoint is {kept}. " if kept else "No checkpoint was saved. ")
                + "Train again in a new folder with a lower OPTIM.LR, or with PREC fp32."
            )

    def _restore(self, checkpoint: Checkpoint, *, buffers: bool) -> Checkpoint:
        checkpoint = restore(self.method, self.cfg, checkpoint, self.classes.names, buffers=buffers)
        say(f"Loaded {checkpoint.path} ({checkpoint.position_in_words})")
        return checkpoint

    def checkpoint_folder(self, directory: str = "") -> Path:
        return Path(directory or self.cfg.OUTPUT_DIR, self.method.folder)

    def _tell(self, metrics: dict[str, float], step: int) -> None:
        for callback in self.callbacks:
            callback.on_metrics(metrics, step)
