"""Any method as the hooks of a Dassl trainer. The built-in host and Dassl's own both run these."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from clip_patch.errors import InputError
from m3pl.checkpoints import store
from m3pl.checkpoints.checkpoint import Checkpoint, read_safetensors
from m3pl.checkpoints.restore import restore, snapshot
from m3pl.config.checks import check_config
from m3pl.console import say, warn
from m3pl.data.dataset import Splits
from m3pl.data.loaders import FITTING, Batch, seeded, unlabelled_batches
from m3pl.engine.build import build_method, shared_clip
from m3pl.engine.distillation import Distillation
from m3pl.engine.inference import Inference
from m3pl.engine.stepper import Stepper
from m3pl.evaluation import results
from m3pl.evaluation.ensemble import check_image_count, check_several_pairs
from m3pl.methods import Classes, Method
from m3pl.methods.wording import warn_of_lost_names
from m3pl.world import World


class PromptHooks:
    # From the host:
    cfg: CfgNode
    device: torch.device
    data: Splits
    epoch: int
    max_epoch: int
    batch_idx: int
    num_batches: int
    best_result: float
    register_model: Callable[..., None]
    write_scalar: Callable[[str, float, int], None]

    def check_cfg(self, cfg: CfgNode) -> None:
        check_config(cfg)

    def build_model(self) -> None:
        cfg, data = self.cfg, self.data
        self.started, self.world = time.monotonic(), self.processes()
        self.classes = Classes(data.classnames, data.template, data.ensemble_template)
        clip = shared_clip(cfg, self.device)
        self.model = build_method(cfg, clip, len(self.classes))
        self.loaded: Checkpoint | None = None
        if cfg.MODEL.INIT_WEIGHTS:
            self._restore(store.read_checkpoint(cfg.MODEL.INIT_WEIGHTS, trainer=cfg.TRAINER.NAME))
        self.distillation = Distillation(self.model, cfg, self.classes) if cfg.DISTILL.TEACHER else None
        trained_on = (self.distillation or self).classes
        if self.model.wording is not None:
            self.model.sentences(trained_on, self.model.wording)  # refuses an overlong name at once
        warn_of_lost_names(trained_on.names, clip.tokenizer)
        if cfg.TEST.EARLY_EXIT or cfg.TEST.WEIGH_PAIRS:  # refused now, and not after training
            check_several_pairs(self.model)
            check_image_count(len(data.paths_beside(cfg.TEST.SPLIT) or data.part(cfg.TEST.SPLIT)))
        self._unlabelled: Iterator[Batch] | None = None
        self.inference = Inference(self.model, cfg, data, self.world)
        train_step = (self.distillation or self.model).train_step
        self.stepper = Stepper(self.model, cfg, trained_on, self.world, train_step) if self.model.iterative else None
        if self.stepper is None:
            self.max_epoch = 1
        self.register_model(self.model.folder, self.model, self.stepper and self.stepper.optimizer, None)
        learnt = sum(parameter.numel() for parameter in self.model.parameters())
        say(f"Backbone: {clip.origin}")
        precision = str(clip.dtype).removeprefix("torch.")
        say(f"{cfg.TRAINER.NAME} learns {learnt:,} values, on {self.device} in {precision}")

    def processes(self) -> World:
        return World()

    def run_epoch(self) -> None:
        if self.epoch == 0:
            has_val = len(self.data.val) and not self.data.val_is_test
            features = self.inference.frozen_features
            with seeded(self.cfg.SEED, FITTING):
                self.model.fit(self.classes, partial(features, "train"), partial(features, "val") if has_val else None)
            if self.distillation is not None and not self.cfg.MODEL.INIT_WEIGHTS:
                self.distillation.start_from_first_pair()
        if self.stepper is not None:
            super().run_epoch()  # type: ignore[misc]
            self.model.end_epoch(self.epoch + 1, self.max_epoch)
            self.stop_if_diverged()

    def parse_batch_train(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.inference.normalise(batch["img"]), batch["label"]

    def forward_backward(self, batch: Batch) -> dict[str, Tensor]:
        assert self.stepper is not None
        number = self.epoch * self.num_batches + self.batch_idx
        unlabelled = None
        if self.data.unlabelled is not None:
            steps, size = range(number, self.max_epoch * self.num_batches), len(batch["label"])
            self._unlabelled = self._unlabelled or unlabelled_batches(
                self.cfg, self.data.unlabelled, steps, size, self.device, self.world
            )
            unlabelled = self.inference.normalise(next(self._unlabelled)["img"])
        terms = self.stepper.step(*self.parse_batch_train(batch), number, self.num_batches, unlabelled)
        summary = {name: term.sum() for name, term in terms.items()}
        total = {"loss": torch.stack(list(summary.values())).sum()} if summary else {}
        return total | summary if len(summary) > 1 else total

    def stop_if_diverged(self) -> None:
        if self.stepper is not None and not self.stepper.is_finite():
            kept = store.latest(store.saved_files(Path(self.cfg.OUTPUT_DIR, self.model.folder), lineage=False))
            raise FloatingPointError(
                f"The loss became non-finite in epoch {self.epoch + 1}. "
                + (f"The last good checkpoint is {kept}. " if kept else "No checkpoint was saved. ")
                + "Train again in a new folder with a lower OPTIM.LR, or with PREC fp32."
            )

    @torch.no_grad()
    def model_inference(self, images: Tensor) -> Tensor:
        """Logits (B, C). `test` does not go through this, so that it encodes the classes only once."""
        features = self.model.image_features(self.inference.normalise(images))
        return self.model.logits(features, self.model.prepare(self.classes)).mean(1)

    def evaluation_loader(self, split: str) -> Iterable[Batch] | None:
        """The host's own batches, if it has them."""
        return None

    def test(self, split: str | None = None) -> float:
        """Return the accuracy. Without ``split`` this is the run's final test, and it is recorded."""
        part = split or self.cfg.TEST.SPLIT
        if not len(self.data.part(part)):
            raise InputError(f"The data set has no {part} images. Set TEST.SPLIT test and TEST.FINAL_MODEL last_step.")
        say(f"Evaluate on the *{part}* set")
        ensemble = self.inference.ensemble(part, self.classes)
        scores = self.inference.scores(part, self.classes, self.evaluation_loader(part), ensemble)
        results.print_scores(scores, self.data, self.cfg, part)
        self.write_scalar(f"{part}/accuracy", scores.accuracy(), self.epoch)
        if split is not None:
            return scores.accuracy()

        extra: dict[str, Any] = {"checkpoint": self.loaded and str(self.loaded.path)}
        if self.loaded and self.loaded.unfinished:
            extra["unfinished_epoch"] = self.loaded.epoch
        if ensemble is not None:
            passes = sum(self.world.collect(ensemble.passes)) / len(scores.labels)
            extra |= {"pairs_per_image": passes, "pair_weights": ensemble.weights.tolist()}
            say(f"An image took {passes:.2f} of {len(ensemble.weights)} pairs")
            if not self.data.paths_beside(part):
                warn(f"With no other images, calibration took {part} images. The results are marked as transductive.")
                extra["transductive"] = True
        if self.cfg.DATASET.PATH and self.model.learns:
            unprompted = Method(self.model.clip, CfgNode(), len(self.classes))
            zero_shot = Inference(unprompted, self.cfg, self.data, self.world).scores(part, self.classes)
            results.print_comparison(scores, zero_shot, self.data, self.cfg.TRAINER.NAME)
            extra["zero_shot_accuracy"] = zero_shot.accuracy()
        if self.world.writes:
            training, digest = self.loaded.config if self.loaded else None, self.model.clip.digest
            seconds = time.monotonic() - self.started
            results.write_results(
                scores, self.data, self.cfg, training=training, digest=digest, seconds=seconds, **extra
            )
        return scores.accuracy()

    def save_model(
        self, epoch: int, directory: str, is_best: bool = False, val_result: float | None = None, model_name: str = ""
    ) -> None:
        """``epoch`` counts from 0. Dassl asks for the best model by ``model_name``."""
        if self.world.writes:
            checkpoint = snapshot(self.model, self.cfg, self.classes, epoch + 1)
            checkpoint.config["OPTIM.MAX_EPOCH"], checkpoint.seen = self.max_epoch, sorted(self.data.seen)
            checkpoint.is_best, checkpoint.val_result = is_best or bool(model_name), val_result
            checkpoint.resume = self.stepper.state() if self.stepper and not checkpoint.is_best else {}
            store.save_checkpoint(checkpoint, Path(directory, self.model.folder), self.cfg.TRAIN.CHECKPOINT_FREQ)
        self.world.collect(None)  # the others may load it next

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        if directory:
            self.use_checkpoint(store.read_checkpoint(directory, epoch, self.cfg.TRAINER.NAME))
        elif self.model.learns and not self.cfg.MODEL.INIT_WEIGHTS:
            raise InputError(f"{self.cfg.TRAINER.NAME} has nothing to evaluate untrained. Pass --model-dir RUN.")

    def use_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.loaded = self._restore(checkpoint)

    def resume_model_if_exist(self, directory: str) -> int:
        """Return the number of epochs already done."""
        files = store.saved_files(Path(directory, self.model.folder), lineage=False)
        path = store.latest(files)
        if path is None:
            if self.cfg.RESUME:
                raise InputError(
                    f"{directory} holds no m3pl checkpoint to resume. "
                    "To start from other prompts, set MODEL.INIT_WEIGHTS."
                )
            return 0
        checkpoint = self._restore(read_safetensors(path))
        if self.stepper is not None:
            self.stepper.load_state(checkpoint.resume)
        if store.BEST in files:
            best = read_safetensors(files[store.BEST])
            self.best_result = best.val_result or 0.0
            if self.world.writes and Path(directory).resolve() != Path(self.cfg.OUTPUT_DIR).resolve():
                store.save_checkpoint(best, Path(self.cfg.OUTPUT_DIR, self.model.folder), 0)
        say(f"Resuming after epoch {checkpoint.epoch} of {self.max_epoch}")
        return checkpoint.epoch

    def _restore(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = restore(self.model, checkpoint, self.classes.names)
        say(f"Loaded {checkpoint.path} (epoch {checkpoint.epoch})")
        return checkpoint
