"""A trained run as a plain ``nn.Module``."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.config.defaults import BACKBONE, DEFAULT_TEMPLATE, Flat
from m3pl.config.layers import Layers
from m3pl.config.settings import Role
from m3pl.data.images import DOUBT, as_viewed, read_image
from m3pl.data.transforms import Normalise, evaluation_transform
from m3pl.evaluation.ensemble import Ensemble, calibration_rows, check_several_pairs
from m3pl.evaluation.predictor import Predictor, evaluating
from m3pl.methods import Classes, Method
from m3pl.methods.building import build_method, load_backbone
from m3pl.methods.registry import whole_schema
from m3pl.methods.wording import warn_of_lost_names
from m3pl.runs.checkpoint import Checkpoint
from m3pl.runs.restore import check_backbone, restore
from m3pl.runs.store import read_checkpoint
from m3pl.support.devices import choose_device, images_at_once
from m3pl.support.logs import warn

BATCH_SIZE = 32
FLAT_RANGE, MOST_NORMALISED = 0.1, 20
Picture = str | Path | Image.Image
Pictures = Picture | Iterable[Picture] | Tensor


class Classifier(nn.Module):
    """Pictures may be paths, PIL images, or a batch (N, 3, H, W) that `preprocess` made."""

    def __init__(self, method: Method, cfg: CfgNode, classes: Classes, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.predictor = Predictor(method, classes, Normalise(cfg.INPUT).to(method.clip.device))
        self.cfg, self.classes, self.checkpoint = cfg, classes, checkpoint
        self._transform = evaluation_transform(cfg.INPUT, squash=self.clip.spec.preprocessing.squash)
        self._ensemble: Ensemble | None = None
        self.requires_grad_(False).eval()

    @property
    def clip(self) -> Backbone:
        return self.predictor.clip

    @property
    def method(self) -> Method:
        return self.predictor.method

    @property
    def classnames(self) -> list[str]:
        return list(self.classes.names)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits (N, C) of a preprocessed batch. Gradients reach the pixels."""
        return self.predictor.forward(pixels).mean(1) if self._ensemble is None else self._ensemble(pixels)

    @torch.no_grad()
    def calibrate(self, images: Pictures, *, early_exit: float = 0, weigh_pairs: bool = False) -> None:
        """From unlabelled images like those to come, learn when to skip pairs, or how to weigh them.

        The arguments are TEST.EARLY_EXIT and TEST.WEIGH_PAIRS. Call it once the classifier is on its device.
        """
        if not early_exit >= 0:
            raise InputError(f"Early exit takes a number above 0, such as 2.5, and not {early_exit}.")
        check_several_pairs(self.method)
        if isinstance(images, Tensor):
            images = images[calibration_rows(len(images))]
        elif not isinstance(images, str | Path | Image.Image):
            listed = list(images)
            images = [listed[row] for row in calibration_rows(len(listed))]
        features = self.image_features(images)
        self._ensemble = Ensemble(self.predictor, features, early_exit=early_exit, weigh_pairs=weigh_pairs)

    def preprocess(self, images: Picture | Iterable[Picture]) -> Tensor:
        """(N, 3, H, W): resized, cropped and normalised, as `forward` and an ONNX export take them."""
        return torch.cat([self.predictor.normalise(pixels) for pixels in self._batches(images)])

    @torch.no_grad()
    def logits(self, images: Pictures) -> Tensor:
        """(N, C), scaled by the backbone's temperature; with several prompt pairs, their mean."""
        return torch.cat([self(pixels) for pixels in self._batches(images)])

    def predict(self, images: Pictures, top_k: int = 1) -> list[list[tuple[str, float]]]:
        """For each picture, its ``top_k`` likeliest (class name, probability), best first."""
        if top_k < 1:
            raise InputError(f"top_k must be at least 1, but is {top_k}.")
        return self.ranked(self.logits(images), top_k)

    def ranked(self, logits: Tensor, top_k: int) -> list[list[tuple[str, float]]]:
        best = logits.softmax(1).topk(min(top_k, len(self.classes)))
        return [
            [(self.classes.names[label], probability) for label, probability in zip(labels, probabilities, strict=True)]
            for labels, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    @torch.no_grad()
    def image_features(self, images: Pictures) -> Tensor:
        """(N, M, E), for M prompt pairs; M is 1 for a method without pairs."""
        return torch.cat([self.predictor.features(pixels) for pixels in self._batches(images)])

    @torch.no_grad()
    def text_features(self) -> Tensor:
        """(M, C, E)."""
        with evaluating(self.method):
            return self.method.text_features(self.classes)

    def _doubt_range(self, images: Tensor) -> None:
        """Floats are taken as normalised already. Those of a photograph then go below 0, and never far above 1."""
        if images.is_floating_point() and images.numel() and "normalize" in self.cfg.INPUT.TRANSFORMS:
            low, high = map(float, images.aminmax())
            if (low >= 0 and high <= 1 and high - low > FLAT_RANGE) or high > MOST_NORMALISED:
                warn(
                    f"The tensor's values lie between {low:.2g} and {high:.3g}, like plain pixels, and are taken as "
                    "normalised. Give uint8 pixels, or use preprocess()."
                )

    def _batches(self, images: Pictures) -> Iterator[Tensor]:
        size, count = tuple(self.cfg.INPUT.SIZE), min(images_at_once(self.clip) or BATCH_SIZE, BATCH_SIZE)
        if isinstance(images, Tensor):
            if images.shape[1:] != (3, *size):
                raise InputError(f"A tensor of images must have shape (N, 3, {size[0]}, {size[1]}); see preprocess().")
            self._doubt_range(images)
            yield from images.split(count)
            return
        pictures = iter([images] if isinstance(images, str | Path | Image.Image) else images)
        first = next(pictures, None)
        if first is None:
            raise InputError("No images were given. Pass paths or PIL images.")
        pictures = itertools.chain([first], pictures)
        while batch := [self._transform(_decode(picture)) for picture in itertools.islice(pictures, count)]:
            yield torch.stack(batch)


def _decode(picture: Picture) -> Image.Image:
    if not isinstance(picture, str | Path | Image.Image):
        raise InputError(f"An image must be a path or a PIL image, not {type(picture).__name__}.")
    image = as_viewed(picture) if isinstance(picture, Image.Image) else read_image(picture, upright=True)
    if image.info[DOUBT]:
        warn(f"{'Some images' if isinstance(picture, Image.Image) else f'Images like {picture}'} {image.info[DOUBT]}.")
    return image


def load(
    path: str | Path,
    classnames: Sequence[str] | None = None,
    backbone: str | Path | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
) -> Classifier:
    """Load a run folder, its checkpoint folder or a checkpoint file, ours or the lineage's.

    Args:
        classnames: the classes to predict; by default those it was trained on.
        backbone: where the backbone's weights are, if not where they were in training.
        device: by default the best one present.
        precision: a value of ``PREC``; by default the one it was trained with.
    """
    if classnames is not None:
        classnames = [] if isinstance(classnames, str) else list(classnames)
        if not classnames or not all(isinstance(name, str) and name.strip() for name in classnames):
            raise InputError("classnames must be a list of names, none blank, such as ['cat', 'dog'].")
    return read_classifier(path, classnames, backbone, device, precision)


def read_classifier(
    path: str | Path,
    classnames: Sequence[str] | None,
    backbone: str | Path | None,
    device: str | torch.device | None,
    precision: str | None,
    unnamed: Sequence[str] = (),
) -> Classifier:
    """``unnamed`` stands in for the classes of a file that stores none."""
    checkpoint = read_checkpoint(path)
    if checkpoint.unfinished:
        warn(f"{checkpoint.path} is from a run that stopped after epoch {checkpoint.epoch}.")
    given = {BACKBONE: str(backbone or "")} | dict.fromkeys(checkpoint.kind.keys_with(Role.PRECISION), precision)
    layers = _as_trained(checkpoint, {key: value for key, value in given.items() if value})
    flat = layers.flat()
    checkpoint.kind.check(flat)
    clip = load_backbone(
        flat[BACKBONE], checkpoint.kind.precision(flat), choose_device(device), sha256=checkpoint.backbone_sha256
    )
    classifier = rebuild(checkpoint, clip, classnames, layers, unnamed)
    warn_of_lost_names(classifier.classnames, clip.tokenizer)
    return classifier


def rebuild(
    checkpoint: Checkpoint,
    clip: Backbone,
    classnames: Sequence[str] | None,
    layers: Layers | None = None,
    unnamed: Sequence[str] = (),
) -> Classifier:
    """A saved model, on a backbone that is already loaded."""
    check_backbone(checkpoint, clip)  # before another backbone can make a setting look wrong
    layers = layers or _as_trained(checkpoint, {})
    layers.follow_backbone(clip.spec.preprocessing, checkpoint.kind.depth_limits(clip.spec))
    cfg = layers.node()
    method = build_method(cfg, clip, len(checkpoint.classnames or classnames or ()) or checkpoint.stored_class_count)
    checkpoint = restore(method, cfg, checkpoint, classnames)
    if not (names := classnames or checkpoint.classnames or unnamed):
        raise InputError(f"{checkpoint.path} stores no class names. Pass them as classnames, or with --classes.")
    classes = Classes(tuple(names), checkpoint.template or DEFAULT_TEMPLATE, checkpoint.ensemble_template)
    return Classifier(method, cfg, classes, checkpoint)


def _as_trained(checkpoint: Checkpoint, changes: Flat) -> Layers:
    layers = Layers(whole_schema(), [changes])
    layers.inherit(checkpoint.config, whole=True)
    return layers
