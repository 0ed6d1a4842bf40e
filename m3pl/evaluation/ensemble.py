"""Other ways than the plain mean to combine pairs, calibrated on unlabelled images."""

from __future__ import annotations

import torch
from torch import Tensor

from clip_patch.edits import pair_count
from clip_patch.errors import InputError
from m3pl.evaluation.early_exit import EarlyExit
from m3pl.evaluation.predictor import Predictor, evaluating
from m3pl.methods import Method

FEWEST_IMAGES, MOST_IMAGES = 32, 512
WEIGHT_PER_NAT = 4.0


def calibration_rows(count: int) -> list[int]:
    """At most MOST_IMAGES of ``count``, the same each time."""
    return sorted(torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MOST_IMAGES].tolist())


def pair_weights(logits: Tensor) -> Tensor:
    """(N, M, C) -> (M,). A pair weighs more if it is sure of each image and spreads the images over the classes.

    That is the mutual information between image and predicted class, which view bias lowers.
    """
    probabilities = logits.softmax(2)
    information = torch.special.entr(probabilities.mean(0)).sum(1) - torch.special.entr(probabilities).sum(2).mean(0)
    weights: Tensor = (WEIGHT_PER_NAT * information).softmax(0)
    return weights


def check_several_pairs(method: Method) -> None:
    if pair_count(method.vision_edits()) < 2:
        raise InputError(
            "Early exit and weighing need pairs that each take a pass of their own, and this "
            f"{type(method).__name__} has none to choose among. Leave them off."
        )


def check_image_count(count: int) -> None:
    if count < FEWEST_IMAGES:
        raise InputError(
            f"Early exit and weighing need at least {FEWEST_IMAGES} different images to calibrate on, and there are "
            f"{count}. Give more, or leave them off."
        )


class Ensemble:
    """Wraps a predictor, and gives one row of logits for each image."""

    def __init__(self, predictor: Predictor, features: Tensor, *, early_exit: float, weigh_pairs: bool) -> None:
        """``features`` (N, M, E) are the predictor's, of images like those to classify."""
        check_several_pairs(predictor.method)
        check_image_count(len(features.unique(dim=0)))
        text, pairs = predictor.prepared.to(features.device), features.shape[1]
        self.weights = pair_weights(predictor.logits(features)) if weigh_pairs else text.new_ones(pairs) / pairs
        self._predictor, self._text = predictor, predictor.clip.logit_scale * self.weights[:, None, None] * text
        self._exit = EarlyExit(features, self._text, early_exit) if early_exit and len(predictor.classes) > 1 else None
        self.passes = 0  # of one image under one pair, so far

    def __call__(self, images: Tensor) -> Tensor:
        """Logits (B, C)."""
        predictor = self._predictor
        if self._exit is None:
            self.passes += len(images) * len(self._text)
            return torch.einsum("bme,mce->bc", predictor.features(images), self._text)
        with evaluating(predictor.method):
            logits, passes = self._exit(
                predictor.clip.vit, predictor.method.vision_edits(), predictor.normalise(images)
            )
        self.passes += passes
        return logits
