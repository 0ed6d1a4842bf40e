"""From the words of one `train.py` command to a finished run."""

from __future__ import annotations

import argparse
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from clip_patch.errors import InputError
from m3pl import dassl
from m3pl.checkpoints.checkpoint import Checkpoint
from m3pl.checkpoints.restore import check_trainer
from m3pl.checkpoints.store import read_checkpoint
from m3pl.cli.train import flag_settings
from m3pl.config.checks import check_builtin_engine, check_config
from m3pl.config.defaults import COMBINING, TRAINER, all_defaults, own_keys
from m3pl.config.resolve import Layers
from m3pl.console import listing, logged, say
from m3pl.data.load import load_data
from m3pl.data.transforms import check_transforms
from m3pl.engine import plugins, run_folder
from m3pl.engine.build import shared_clip
from m3pl.engine.device import choose_device, keep_freed_memory
from m3pl.engine.distillation import TEACHER, follow_teacher
from m3pl.engine.host import PromptTrainer
from m3pl.experiments.layout import LOG_FILE, RESULTS_FILE
from m3pl.experiments.lineage_logs import CONFIG_MARK
from m3pl.methods import Method
from m3pl.registry import METHODS
from m3pl.world import World, joined, launched_rank


def launch(arguments: argparse.Namespace, *, skip_finished: bool = False) -> Any:
    """Train, or evaluate, as the arguments say. Returns the trainer, or None for a run that was skipped."""
    with logged(echo=launched_rank() == 0) as log, ExitStack() as stack:
        layers, method, checkpoint, seen = _settings(arguments)
        on_dassl = method is None or arguments.engine == "dassl"
        cfg = layers.node()
        check_config(cfg)
        check_transforms(cfg.INPUT.TRANSFORMS, builtin=not on_dassl)
        device = choose_device(cfg.DEVICE, use_gpu=cfg.USE_CUDA)
        world = stack.enter_context(joined(device))
        if on_dassl:
            dassl.check_usable(world)
        else:
            check_builtin_engine(cfg)
        _say_devices(device, world)
        keep_freed_memory()

        trains = not arguments.eval_only and (method is None or method.learns)
        _choose_seed(layers, world)
        data = load_data(layers.node(), trains=trains, seen=seen)
        if method is not None:
            shape = shared_clip(cfg, device).spec
            layers.follow_backbone(shape, method)
            if cfg.DATASET.PATH and method.iterative and trains and not arguments.config_file:
                layers.fit_to_data(method, len(data.train))
        cfg = layers.node()

        if world.writes:
            stack.enter_context(run_folder.claimed(Path(cfg.OUTPUT_DIR)))
        run_folder.check_same_run(cfg, data, trains=trains)
        if skip_finished and Path(cfg.OUTPUT_DIR, RESULTS_FILE).exists():
            say(f"Skipping {cfg.OUTPUT_DIR}, which has finished")
            return None
        trainer = (
            dassl.build_trainer(cfg, data, ours=method is not None) if on_dassl else PromptTrainer(cfg, data, device)
        )
        if arguments.eval_only and checkpoint is not None:
            trainer.use_checkpoint(checkpoint)
        elif arguments.eval_only:
            trainer.load_model(arguments.model_dir, arguments.load_epoch)

        # Nothing in the folder changes until the run has passed every check.
        world.collect(None)
        if world.writes:
            log.append_to(Path(cfg.OUTPUT_DIR, LOG_FILE))
            log.write_to_file(f"{CONFIG_MARK}\n{run_folder.as_yaml(own_keys(cfg))}")
            run_folder.describe_run(cfg, data, trains=trains)
        if arguments.eval_only:
            trainer.test()
        elif not arguments.no_train:
            trainer.train()
        say(f"Saved in {cfg.OUTPUT_DIR}")
        return trainer


def _settings(arguments: argparse.Namespace) -> tuple[Layers, type[Method] | None, Checkpoint | None, list[str]]:
    """The layers of settings; the method, unless a third party's; the model to load; the unlabelled images seen."""
    modules = plugins.import_modules(arguments.imports)
    defaults = plugins.extended(all_defaults(), modules)
    if arguments.engine == "dassl" or dassl.is_imported():
        defaults = dassl.default_keys() | defaults
    files = arguments.dataset_config_file, arguments.config_file
    layers = Layers.read(defaults, *files, flag_settings(arguments), arguments.opts)
    if not arguments.eval_only and (arguments.model_dir or arguments.load_epoch is not None):
        raise InputError(
            "--model-dir and --load-epoch go with --eval-only. To train on from saved prompts, set MODEL.INIT_WEIGHTS."
        )

    distils = bool(layers.flat()[TEACHER]) and not arguments.eval_only
    teacher = follow_teacher(layers) if distils else None
    name = layers.flat()[TRAINER]
    if modules and dassl.is_third_party(name):
        if used := [key for key in COMBINING if layers.flat()[key]]:
            raise InputError(f"{used[0]} needs one of m3pl's own trainers. Leave it out.")
        if not arguments.config_file:
            layers.use_own_recipe(Method)
        return layers, None, None, []
    name = name.removeprefix(dassl.PREFIX)
    selector = METHODS.selectors.get(name)
    name = name and METHODS.select(name, layers.flat())

    checkpoint = None
    if source := arguments.model_dir or layers.flat()["MODEL.INIT_WEIGHTS"]:
        checkpoint = read_checkpoint(source, arguments.load_epoch, name)
        if arguments.model_dir and Path(source).is_dir() and arguments.load_epoch is None and checkpoint.unfinished:
            raise InputError(
                f"The run in {source} stopped after epoch {checkpoint.epoch}. Run its training command again to "
                f"finish it, or evaluate it as it is with --load-epoch {checkpoint.epoch}."
            )
        left_open = selector and not layers.strength(selector.key) and checkpoint.trainer in selector.choices.values()
        name = checkpoint.trainer if left_open or not name else name
        check_trainer(checkpoint, name)
        layers.inherit(checkpoint.config, whole=arguments.eval_only)
    name = layers.adjusted[TRAINER] = name or _default_trainer()
    method = METHODS.get(name)
    if arguments.eval_only and checkpoint is None and method.learns:
        raise InputError(f"--eval-only needs a trained model for {name}. Pass --model-dir RUN.")
    if not arguments.config_file:
        layers.use_own_recipe(method)
    layers.warn_of_idle_keys(method)
    if not method.iterative:
        layers.adjusted["OPTIM.MAX_EPOCH"] = 1
    if layers.flat()["DATASET.UNLABELLED"] and not (arguments.eval_only or distils or method.uses_unlabelled):
        able = [other for other, kind in METHODS.all().items() if kind.uses_unlabelled]
        raise InputError(f"{name} cannot use DATASET.UNLABELLED. Leave it out, or use {listing(able)}.")
    seen = [mark for source in (checkpoint, teacher) if source for mark in source.seen]
    return layers, method, checkpoint, seen


def _default_trainer() -> str:
    return next(name for name, method in METHODS.all().items() if vars(method).get("is_default"))


def _choose_seed(layers: Layers, world: World) -> None:
    """An unseeded run draws a seed and records it, so that it too can be resumed and repeated."""
    flat = layers.flat()
    if flat["SEED"] < 0:
        earlier = run_folder.earlier_config(Path(flat["RESUME"] or flat["OUTPUT_DIR"]))
        layers.adjusted["SEED"] = world.collect(earlier.get("SEED", secrets.randbelow(2**31)))[0]
        say(f"No --seed was given, so this run uses {layers.adjusted['SEED']}")


def _say_devices(device: torch.device, world: World) -> None:
    if world.size > 1:
        say(f"{world.size} processes share each batch")
    elif device.type == "cuda" and (count := torch.cuda.device_count()) > 1:
        say(f"{count} GPUs are visible and one is used. To use all: torchrun --nproc-per-node {count} train.py ...")
