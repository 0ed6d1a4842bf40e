"""Write a trained model as one file: portable prompts, the lineage's checkpoint, or ONNX."""

from __future__ import annotations

import json
import logging
import tempfile
import warnings
from pathlib import Path

import torch

from clip_patch.errors import InputError
from m3pl.api.classifier import Classifier
from m3pl.api.fitted import FittedClassifier
from m3pl.runs.lineage_checkpoints import write_lineage
from m3pl.support.logs import say
from m3pl.support.storage import write_atomically

ONNX_TOLERANCE = 1e-2  # on logits of up to 100
ONNX_FILE_LIMIT = 1536 << 20  # from there on, PyTorch moves the weights to a second file


class _Outputs(torch.nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.eval()

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.classifier.outputs(pixels).values())


def export_prompts(classifier: Classifier, path: Path) -> None:
    classifier.save(path)


def export_lineage(classifier: Classifier, path: Path) -> None:
    write_lineage(classifier.portable(), classifier.method, path)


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
    with torch.no_grad():
        expected = classifier.outputs(other)
    names = list(expected)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Outputs(classifier), (example,), input_names=["pixels"], output_names=names, dynamo=True, verbose=False,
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
    if isinstance(classifier, FittedClassifier):
        limits = {"unknown_threshold": classifier.unknown_threshold, "thresholds": classifier.thresholds}
        program.model.metadata_props.update({name: json.dumps(value) for name, value in limits.items()})
    with tempfile.TemporaryDirectory() as scratch:
        program.save(Path(scratch, "model.onnx"), external_data=False)
        content = Path(scratch, "model.onnx").read_bytes()
    outputs = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(
        None, {"pixels": other.numpy()}
    )
    difference = float(
        torch.cat(
            [(torch.from_numpy(own) - expected[name]).flatten() for name, own in zip(names, outputs, strict=True)]
        )
        .abs()
        .max()
    )
    if not difference <= ONNX_TOLERANCE:
        raise InputError(
            f"The ONNX model's logits differ from PyTorch's by {difference:.2g}. Upgrade onnxscript and onnxruntime."
        )
    write_atomically(path, content)
    say(f"onnxruntime's logits are within {difference:.1g} of PyTorch's")
