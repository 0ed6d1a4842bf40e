"""Image features and scores for a whole part of a data set."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from yacs.config import CfgNode

from clip_patch.errors import InputError
from clip_patch.backbone import Backbone
from m3pl.console import progress
from m3pl.data.dataset import Images, Splits
from m3pl.data.loaders import Batch, EvaluationLoader
from m3pl.data.transforms import Normalise
from m3pl.evaluation.ensemble import Ensemble, calibration_rows
from m3pl.evaluation.scores import Scores
from m3pl.methods import Classes, Features, Method
from m3pl.world import World

MOST_CACHED_BYTES = 1 << 30
_frozen_features: WeakKeyDictionary[Backbone, dict[str, list[tuple[Tensor, Tensor]]]] = WeakKeyDictionary()


class Inference:
    def __init__(self, method: Method, cfg: CfgNode, data: Splits, world: World) -> None:
        self.method, self.cfg, self.data, self.world = method, cfg, data, world
        self.normalise = Normalise(cfg.INPUT).to(method.clip.device)

    @torch.no_grad()
    def scores(
        self, part: str, classes: Classes, loader: Iterable[Batch] | None = None, ensemble: Ensemble | None = None
    ) -> Scores:
        if ensemble is None:
            prepared = self.method.prepare(classes)
            batches = ((rows, self.method.logits(features, prepared)) for rows, features in self.batches(part, loader))
        else:
            batches = ((rows, logits[:, None]) for rows, logits in self._encode(part, loader, ensemble))
        return Scores.gather(batches, self.data.part(part).labels, self.method.clip.logit_scale, self.world)

    @torch.no_grad()
    def ensemble(self, part: str, classes: Classes) -> Ensemble | None:
        """What TEST.EARLY_EXIT and TEST.WEIGH_PAIRS ask for, to evaluate ``part``. Each process makes the same."""
        settings = self.cfg.TEST
        if not (settings.EARLY_EXIT or settings.WEIGH_PAIRS):
            return None
        paths = self.data.paths_beside(part) or self.data.part(part).paths
        images = Images.of((paths[row], 0) for row in calibration_rows(len(paths)))
        batches = self._encode("calibration", self.loader(images, World()), self.method.image_features)
        features = torch.cat([features for _, features in batches])
        return Ensemble(
            self.method, classes, features, early_exit=settings.EARLY_EXIT, weigh_pairs=settings.WEIGH_PAIRS
        )

    @torch.no_grad()
    def frozen_features(self, part: str) -> Features:
        batches = (batch for some in self.world.collect(self._frozen(part)) for batch in some)
        rows_of, features_of = zip(*batches, strict=True)
        device = self.method.clip.device
        labels = torch.from_numpy(self.data.part(part).labels)
        return Features(torch.cat(features_of)[torch.cat(rows_of).argsort()].to(device), labels.to(device))

    def batches(self, part: str, loader: Iterable[Batch] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's rows, a batch at a time, and the method's features (B, M, E) of them."""
        method = self.method
        if loader is None and type(method).image_features is Method.image_features and not method.vision_edits():
            return ((rows, method.adapt(frozen.to(method.clip.device))) for rows, frozen in self._frozen(part))
        return self._encode(part, loader, method.image_features)

    def _frozen(self, part: str) -> list[tuple[Tensor, Tensor]]:
        """CLIP's own features, on the CPU. They are computed once a process, for all methods."""
        cache, key = _frozen_features.setdefault(self.method.clip, {}), self._fingerprint(part)
        if key not in cache:
            if sum(features.nbytes for kept in cache.values() for _, features in kept) > MOST_CACHED_BYTES:
                cache.clear()
            cache[key] = [
                (rows, features.cpu()) for rows, features in self._encode(part, None, self.method.clip.vision)
            ]
        return cache[key]

    def _encode(
        self, part: str, loader: Iterable[Batch] | None, encode: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if loader is None:
            loader = self.loader(self.data.part(part), self.world)
        for batch in progress(loader, f"Encoding the {part} images"):
            images = self.normalise(batch["img"])
            try:
                parts = images.split(self.cfg.TRAIN.MICRO_BATCH or len(images))
                yield batch["index"], torch.cat([encode(some) for some in parts])
            except torch.OutOfMemoryError:
                raise InputError("Out of memory while evaluating. Lower DATALOADER.TEST.BATCH_SIZE.") from None

    def loader(self, images: Images, world: World) -> EvaluationLoader:
        clip = self.method.clip
        squash = clip.spec.preprocessing.squash
        return EvaluationLoader(self.cfg, self.data, images, clip.device, world, squash=squash)

    def _fingerprint(self, part: str) -> str:
        """Of all that the features depend on, the files' sizes and times included."""
        how = self.cfg.INPUT, self.cfg.DATALOADER.TEST, self.data.upright, self.world
        digest = hashlib.sha256(repr(how).encode())
        for path in self.data.part(part).paths:
            status = os.stat(file := os.path.join(self.data.root, path))
            digest.update(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns}\0"))
        return digest.hexdigest()
