"""Repeat what the authors' own trainers computed on the tiny CLIP. tests/parity/README.md describes the cases."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clip_patch.backbone import Backbone
from clip_patch.weights.open_clip_format import spec_from_tensors
from clip_patch.weights.store import Weights
from m3pl.config.defaults import TRAINER, Flat
from m3pl.config.layers import Layers
from m3pl.data.transforms import Normalise
from m3pl.evaluation.predictor import Predictor
from m3pl.methods import Classes, Features, Method
from m3pl.methods.registry import METHODS, whole_schema
from m3pl.runs.lineage_checkpoints import lineage_views
from m3pl.support.processes import Processes
from m3pl.training.stepper import Stepper
from m3pl.verification import tiny_clip

FOLDER = Path(__file__).with_name("references")
CASES = sorted(path.stem for path in FOLDER.glob("*.npz"))
NAMES = {"seen": tiny_clip.CLASS_NAMES, "unseen": tiny_clip.UNSEEN_CLASS_NAMES}
# The greatest differences allowed. A gradient's is relative to its tensor's largest entry.
EXACT = {"logits": 3e-4, "losses": 1e-4, "gradients": 1e-4, "prompts": 1e-5}
# Half precision cannot repeat digits. It must keep the first gradient's direction (1 - cosine), and the logits.
HALF = {"logits": 0.5, "direction": 1e-3}
EPOCHS, BATCH = 3, 8


class Case:
    def __init__(self, name: str, folder: Path = FOLDER) -> None:
        self.arrays = np.load(folder / f"{name}.npz", allow_pickle=False)
        self.config, self.meta = (json.loads(str(self.arrays[key])) for key in ("config", "meta"))

    def __getitem__(self, key: str) -> Tensor:
        return torch.from_numpy(self.arrays[key])

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): self[key] for key in self.arrays if key.startswith(prefix)}

    def settings(self) -> Flat:
        """CRAFT's trainers have other names here, and follow the paper unless told to follow the code."""
        base, _, suffix = self.config[TRAINER].partition("_")
        if "caption_template" not in self.meta and not suffix:
            return dict(self.config)
        return dict(self.config) | {TRAINER: f"{base}+CRAFT", "TRAINER.CRAFT.FOLLOW": "code"}


def tiny_weights() -> Weights:
    state = {key: torch.from_numpy(value) for key, value in tiny_clip.state_dict(0).items()}
    return Weights(state, spec_from_tensors("the tiny CLIP", state), "the tiny CLIP")


@torch.no_grad()
def under_lineage_keys(method: Method, values: Iterable[Tensor | None]) -> dict[str, Tensor]:
    """Lay out one value for each parameter as the lineage's checkpoints do."""
    kept = copy.deepcopy(method.state_dict())
    for parameter, value in zip(method.parameters(), list(values), strict=True):
        parameter.copy_(0 if value is None else value)  # type: ignore[arg-type]
    laid_out = {key: view.clone() for key, view in lineage_views(method).items()}
    method.load_state_dict(kept)
    return laid_out


def differences(case: Case, clip: Backbone) -> dict[str, float]:
    """Train as the authors did, and return how far each quantity ends up from theirs."""
    layers = Layers.read(whole_schema(), "", "", {}, case.settings() | {"SEED": 1})
    layers.follow_backbone(clip.spec.preprocessing, {})
    cfg, template = layers.node(), case.meta.get("caption_template", Classes(()).template)
    method = METHODS.get(cfg.TRAINER.NAME).build(cfg, clip, len(tiny_clip.CLASS_NAMES))
    found, logits = {}, []
    if method.learns:
        classes = Classes(tiny_clip.CLASS_NAMES, template)
        found = _train(case, method, Stepper(method, cfg, classes, Processes(), method.train_step))
    for part, names in NAMES.items():
        if (key := f"eval/{'final' if method.learns else 'init'}/{part}/logits") in case.arrays:
            predictor = Predictor(method, Classes(names), Normalise(cfg.INPUT).to(clip.device))
            with torch.no_grad():
                logits.append(_distance(predictor(_images(27, 10, clip)).mean(1), case[key]))
    return found | {"logits": _worst(logits)}


def _train(case: Case, method: Method, stepper: Stepper) -> dict[str, float]:
    with torch.no_grad():
        for key, view in lineage_views(method).items():
            view.copy_(case[f"init/{key}"])
    if "pair_index" in case.arrays:
        draws = iter(case["pair_index"])
        vars(method)["draw"] = lambda *_: next(draws)
    images, labels = _images(1, 2 * BATCH, method.clip), case["labels"]
    targets = _images(3, 2 * BATCH, method.clip).split(BATCH) if "loss/mmd" in case.arrays else (None, None)
    for objective in method.objectives:
        objective.fit(stepper.classes, lambda: Features(method.clip.vision(images), labels.to(images.device)))

    losses, gradients, prompts = [], dict[str, Tensor](), {}
    for epoch in range(EPOCHS):
        for index, batch in enumerate(zip(images.split(BATCH), labels.split(BATCH), strict=True)):
            terms = stepper.step(*batch, 2 * epoch + index, 2, targets[index])
            losses.append(torch.stack([term.sum() for term in terms.values()]).sum())
            gradients = gradients or under_lineage_keys(method, (each.grad for each in method.parameters()))
        prompts = {key: view.detach().clone() for key, view in lineage_views(method).items()}
        method.end_epoch(epoch + 1, EPOCHS)

    theirs = case.under("grad/")
    own, expected = (torch.cat([each[key].flatten().cpu().double() for key in theirs]) for each in (gradients, theirs))
    return {
        "losses": _distance(torch.stack(losses), case["loss/total"]),
        "gradients": _worst(_distance(gradients[key], each) / float(each.abs().max()) for key, each in theirs.items()),
        "direction": 1 - float(torch.cosine_similarity(own, expected, dim=0)),
        "prompts": _worst(_distance(prompts[key], each) for key, each in case.under("final/").items()),
    }


def _images(seed: int, count: int, clip: Backbone) -> Tensor:
    return torch.from_numpy(tiny_clip.normalize(tiny_clip.images(seed, count))).to(clip.device)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.cpu().double() - theirs.double()).abs().max())


def _worst(distances: Iterable[float]) -> float:
    return float(np.max(list(distances)))  # unlike Python's max, it keeps a NaN
