"""Write a trained model as one file: portable prompts, the lineage's checkpoint, or ONNX."""

from __future__ import annotations

import json
import logging
import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from clip_patch.errors import InputError
from m3pl.api.classifier import Classifier
from m3pl.config.defaults import BACKBONE, PATHS, UNLABELLED, Flat
from m3pl.config.settings import Role
from m3pl.runs.checkpoint import Checkpoint, write_safetensors
from m3pl.runs.lineage_checkpoints import write_lineage
from m3pl.runs.restore import snapshot
from m3pl.support.logs import say
from m3pl.support.storage import write_atomically

_OF_THIS_MACHINE = ("OUTPUT_DIR", "RESUME", "DATASET.ROOT")
ONNX_TOLERANCE = 1e-2  # on logits of up to 100
ONNX_FILE_LIMIT = 1536 << 20  # from there on, PyTorch moves the weights to a second file


def export_prompts(classifier: Classifier, path: Path) -> None:
    write_safetensors(_checkpoint(classifier), path)


def export_lineage(classifier: Classifier, path: Path) -> None:
    write_lineage(_checkpoint(classifier), classifier.method, path)


def export_onnx(classifier: Classifier, path: Path) -> None:
    """The vision tower with the prompts and class features built in. It is written only if it agrees with PyTorch."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError("ONNX export needs more packages: pip install onnx onnxscript onnxruntime") from None
    if not isinstance(classifier.predictor.prepared, torch.Tensor | None):
        raise InputError(
            f"{classifier.checkpoint.trainer} has no fixed class features to build in. Use --format prompts."
        )
    if sum(tensor.nbytes for tensor in classifier.clip.vision.state_dict().values()) >= ONNX_FILE_LIMIT:
        raise InputError("This backbone is over the 1.5 GB that one ONNX file can hold. Use --format prompts.")

    generator, settings = torch.Generator().manual_seed(0), classifier.cfg.INPUT
    example, other = (torch.randn(count, 3, *settings.SIZE, generator=generator) for count in (2, 3))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            classifier, (example,), input_names=["pixels"], output_names=["logits"], dynamo=True, verbose=False,
            dynamic_shapes=({0: torch.export.Dim("images")},),
        )  # fmt: skip
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    normalise = classifier.predictor.normalise
    preprocessing = {"size": settings.SIZE[0], "interpolation": settings.INTERPOLATION}
    preprocessing |= {"mean": normalise.mean.flatten().tolist(), "std": normalise.std.flatten().tolist()}
    preprocessing["resize"] = "squash" if classifier.clip.spec.preprocessing.squash else "shortest side, centre crop"
    program.model.metadata_props.update(
        classnames=json.dumps(classifier.classnames), preprocessing=json.dumps(preprocessing)
    )
    with tempfile.TemporaryDirectory() as scratch:
        program.save(Path(scratch, "model.onnx"), external_data=False)
        content = Path(scratch, "model.onnx").read_bytes()
    (logits,) = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(
        None, {"pixels": other.numpy()}
    )
    difference = float((torch.from_numpy(logits) - classifier.logits(other)).abs().max())
    if not difference <= ONNX_TOLERANCE:
        raise InputError(
            f"The ONNX model's logits differ from PyTorch's by {difference:.2g}. Upgrade onnxscript and onnxruntime."
        )
    write_atomically(path, content)
    say(f"onnxruntime's logits are within {difference:.1g} of PyTorch's")


def _checkpoint(classifier: Classifier) -> Checkpoint:
    loaded = classifier.checkpoint
    fresh = snapshot(classifier.method, classifier.cfg, classifier.classes, loaded.epoch)
    # Only what the source recorded: a lineage file's unknown settings must not turn into our defaults.
    known = {
        key: value
        for key, value in fresh.config.items()
        if key in loaded.config or key.startswith(("TRAINER.", "MODEL.BACKBONE."))
    }
    as_trained = ("RECIPE", *loaded.kind.keys_with(Role.PRECISION))
    known |= {key: value for key, value in loaded.config.items() if key in as_trained}
    kept: dict[str, Any] = {
        "val_result": loaded.val_result,
        "is_best": loaded.is_best,
        "seen": loaded.seen,
        "history": loaded.history,
    }
    return replace(fresh, config=_without_local_paths(known), **kept)


def _without_local_paths(config: Flat) -> Flat:
    """The file is for passing on. Data is named from the current folder, and a backbone from the home folder."""

    def portable(key: str, value: Any) -> Any:
        if key not in (*PATHS, UNLABELLED, BACKBONE) or not os.path.isabs(value):
            return value
        path, start = Path(value), Path.home() if key == BACKBONE else Path.cwd()
        if path.is_relative_to(start):
            return str(Path("~" if key == BACKBONE else "") / path.relative_to(start))
        return value if key == BACKBONE else path.name

    return {key: portable(key, value) for key, value in config.items() if key not in _OF_THIS_MACHINE}
