"""Move learnt tensors between a method and a checkpoint, and refuse any that do not belong."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from yacs.config import CfgNode

from clip_patch.errors import InputError
from m3pl.checkpoints.checkpoint import Checkpoint
from m3pl.checkpoints.lineage import with_sentences
from m3pl.config.defaults import BACKBONE, own_keys
from m3pl.console import warn
from m3pl.methods import Classes, Method
from m3pl.methods.wording import readable


def snapshot(method: Method, cfg: CfgNode, classes: Classes, epoch: int) -> Checkpoint:
    return Checkpoint(
        own_keys(cfg),
        dict(method.named_parameters()),
        classnames=list(classes.names),
        template=classes.template,
        ensemble_template=classes.ensemble_template,
        wording=method.wording,
        backbone_sha256=method.clip.digest,
        epoch=epoch,
    )


def check_trainer(checkpoint: Checkpoint, trainer: str) -> None:
    if checkpoint.trainer != trainer:
        raise InputError(
            f"{checkpoint.path} was trained with {checkpoint.trainer}, and this run uses {trainer}. "
            f"Pass --trainer {checkpoint.trainer}."
        )


@torch.no_grad()
def restore(method: Method, checkpoint: Checkpoint, classnames: Sequence[str] | None) -> Checkpoint:
    """Load the tensors, to predict ``classnames``. Returns the checkpoint with all that is now known of it."""
    check_trainer(checkpoint, type(method).__name__)
    if checkpoint.backbone_sha256 not in ("", method.clip.digest):
        raise InputError(
            f"{checkpoint.path} was trained on the backbone {checkpoint.config.get(BACKBONE)}, and the weights of "
            f"{method.clip.origin} differ from those. Name the right ones with --backbone."
        )
    if checkpoint.from_lineage:
        checkpoint = with_sentences(checkpoint, method)
    if classnames is not None:
        check_classes(method, checkpoint.classnames, classnames)

    targets = method.lineage_tensors() if checkpoint.from_lineage else dict(method.named_parameters())
    _check_shapes(method, checkpoint, {key: tensor.shape for key, tensor in targets.items()})
    for key, target in targets.items():
        if not checkpoint.learnt[key].isfinite().all():
            raise InputError(f"{checkpoint.path} holds non-finite values in {key}. Use an earlier epoch.")
        target.copy_(checkpoint.learnt[key])
    if checkpoint.wording and method.wording and checkpoint.wording != method.wording:
        learnt, asked = (wording.describe(method.clip.tokenizer) for wording in (checkpoint.wording, method.wording))
        warn(f"The prompts were learnt in '{learnt}', which is used instead of '{asked}'.")
        method.wording = checkpoint.wording
    return checkpoint


def check_classes(method: Method, trained: Sequence[str], wanted: Sequence[str]) -> None:
    reason = method.tied_to_classes(method.settings)
    if reason and trained and _tokens(method, trained) != _tokens(method, wanted):
        raise InputError(
            f"This {type(method).__name__} can predict only the classes it was trained on, in their order: "
            f"{reason}. Use those classes, or train on these."
        )


def _tokens(method: Method, names: Sequence[str]) -> list[list[int]]:
    return [method.clip.tokenizer.encode(readable(name)) for name in names]


def _check_shapes(method: Method, checkpoint: Checkpoint, shapes: dict[str, torch.Size]) -> None:
    saved = {key: tensor.shape for key, tensor in checkpoint.learnt.items()}
    node = f"TRAINER.{method.node()}."
    differing = {
        key: value
        for key, value in checkpoint.config.items()
        if key.startswith((f"{node}N_", f"{node}PROMPT_DEPTH"))
        and method.settings.get(key.removeprefix(node), value) != value
    }
    if checkpoint.from_lineage:  # its state dict holds frozen tensors too, so only a depth reveals extra prompts
        deeper = any("DEPTH" in key for key in differing)
        saved = {key: shape for key, shape in saved.items() if key in shapes or deeper}
    if saved == shapes:
        return
    faults = [
        f"{key} is {value} there and {method.settings[key.removeprefix(node)]} here" for key, value in differing.items()
    ]
    if not faults:
        key = next(key for key in (*shapes, *saved) if saved.get(key) != shapes.get(key))
        faults = [f"'{key}' has shape {tuple(saved.get(key, ()))} there and {tuple(shapes.get(key, ()))} here"]
    raise InputError(
        f"{checkpoint.path} does not fit this run: {'; '.join(faults)}. "
        "Use the config and backbone that it was trained with, or leave those settings out."
    )
