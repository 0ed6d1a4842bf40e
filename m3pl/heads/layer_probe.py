"""Ridge regression on the tower's output and its pooled middle blocks, which learns how far to trust each.

Each of those G vectors gives one linear kernel. Their weights maximise a Gaussian process's evidence, or with one
image a class follow from zero-shot's accuracy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m3pl.config.settings import Role, setting
from m3pl.features import Features
from m3pl.heads.base import Head, Shots, Validation
from m3pl.heads.folds import rows_by_value, thinned
from m3pl.heads.ridge import TINY, affine, ridge_weights

# These four were chosen on validation images.
PENALTY = 0.1  # in units of the features' variance. It is also the Gaussian process's noise
EVIDENCE_STEPS = 15
UNIFORM_SHARE = 0.3  # of the kernels' weights, since few images would otherwise put all on one kernel
NAMES_SHARE = 0.8  # of those weights, which the output gets beforehand if zero-shot is always right

MAX_EVIDENCE_IMAGES = 384  # each step takes the cube of this
MIN_EVIDENCE_SHOTS = 4
MIN_VARIANCE = 1e-10  # of vectors of unit length. Anything less is the rounding error of equal images


class LayerProbeHead(Head):
    """It needs no search, and also takes a multi-hot matrix (N, C) as labels."""

    class Settings(Head.Settings):
        PENALTY: float = setting(PENALTY, least=1e-6)
        DEPTH: int = setting(0, least=0, role=Role.VISION_DEPTH)  # the blocks to run; 0 is the whole tower
        ZERO_SHOT: float = setting(0.0, least=0)  # this many times zero-shot's logits are added

    scores_with_text = False

    def __init__(self, settings: Settings, class_count: int, width: int, logit_scale: float) -> None:
        super().__init__(settings, class_count, width, logit_scale)
        self.head = nn.Parameter(torch.zeros(class_count, 0))  # (C, the joined vectors' width + 1), once it is fitted

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        return "a probe has one row of weights for each training class"

    @torch.no_grad()
    def learn(self, train: Shots, text: Tensor, val: Validation) -> None:
        images = train()
        vectors = unit_vectors(Features((), images.features, images.blocks), self.settings.DEPTH)
        if self.settings.DEPTH:  # the blocks share no space with text
            text = torch.zeros_like(text[:, :0])
        weights = layer_weights(vectors, images.labels, text, self.settings.PENALTY)
        weights[:, : text.shape[1]] += self.settings.ZERO_SHOT * self.logit_scale * text
        self.head = nn.Parameter(weights)

    @torch.no_grad()
    def forward(self, features: Features) -> Tensor:
        return affine(self.embed_pooled(features.to(self.head.device)), self.head)

    def embed_pooled(self, features: Features) -> Tensor:
        """Return what `logits` takes: all the vectors that it reads, side by side."""
        return torch.cat(unit_vectors(features, self.settings.DEPTH), dim=1)

    def logits(self, embedded: Tensor, prepared: Tensor) -> Tensor:
        return affine(embedded, self.head)


def unit_vectors(features: Features, depth: int = 0) -> list[Tensor]:
    """Return G matrices (N, ·): the output and every block's statistics, or those of the first ``depth`` blocks."""
    output = [] if depth else [F.normalize(features.output, dim=-1)]
    blocks = (values for block, values in features.pooled().items() if not depth or block <= depth)
    return [*output, *(statistic for values in blocks for statistic in values.unbind(1))]


def layer_weights(vectors: Sequence[Tensor], labels: Tensor, text: Tensor, penalty: float = PENALTY) -> Tensor:
    """Return weights (C, the vectors' widths + 1), with the bias last.

    ``text`` (C, E) is in the space of the first vector, or has a width of 0.
    """
    device = text.device
    vectors = [vector.cpu() for vector in vectors]
    labels = labels.cpu()
    text = text.cpu()
    variances = torch.stack([(vector - vector.mean(0)).square().sum(1).mean() for vector in vectors])
    precisions = torch.where(variances > MIN_VARIANCE, 1 / variances, 0)

    rows = _evidence_rows(labels)
    centred = [vector[rows] - vector[rows].mean(0) for vector in vectors]
    kernels = torch.stack([vector @ vector.T for vector in centred]) * precisions[:, None, None]
    trust = kernel_weights(kernels, _residuals(centred[0], labels[rows], text))
    if labels.ndim == 1:
        # The evidence compares images of one class. Without such pairs it prefers whichever kernel is most like noise.
        share_with_a_pair = min(1.0, len(labels) / len(labels.unique()) - 1)
        trust = _prior_weights(vectors, labels, text).lerp(trust, share_with_a_pair)

    scales = (trust * precisions).sqrt().repeat_interleave(torch.tensor([vector.shape[1] for vector in vectors]))
    padded_text = F.pad(text, (0, len(scales) - text.shape[1]))
    weights = ridge_weights(torch.cat(vectors, dim=1).mul_(scales), labels, padded_text, penalty)
    weights[:, :-1] *= scales
    return weights.to(device)


def kernel_weights(kernels: Tensor, targets: Tensor) -> Tensor:
    """Return weights (G,) that sum to 1, for kernels (G, N, N) of unit variance and centred targets (N, C).

    A weight is multiplied by the ratio of the two terms of the log evidence's gradient: fit over complexity.
    """
    uniform = torch.full((len(kernels),), 1 / len(kernels))
    noise = PENALTY * torch.eye(len(targets))
    flat = kernels.flatten(1)
    weights = uniform
    for _ in range(EVIDENCE_STEPS):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky((weights @ flat).view_as(noise) + noise))
        dual = inverse @ targets
        fit = (flat @ (dual @ dual.T).flatten()).clamp(min=0)
        complexity = (flat @ inverse.flatten()).clamp(min=TINY)
        weights = F.normalize(weights * fit / complexity + TINY, p=1, dim=0)
    return weights.lerp(uniform, UNIFORM_SHARE)


def _prior_weights(vectors: Sequence[Tensor], labels: Tensor, text: Tensor) -> Tensor:
    """Return weights (G,) that sum to 1. The output gains where zero-shot is right, since the photos then suit it."""
    uniform = torch.full((len(vectors),), 1 / len(vectors))
    if not text.shape[1] or len(text) == 1:
        return uniform
    rows = thinned(torch.arange(len(labels)))
    accuracy = float(((vectors[0][rows] @ text.T).argmax(1) == labels[rows]).float().mean())
    chance = 1 / len(text)
    beyond_chance = max(0.0, (accuracy - chance) / (1 - chance))
    return uniform.lerp(torch.eye(len(vectors))[0], NAMES_SHARE * beyond_chance**2)


def _residuals(centred_output: Tensor, labels: Tensor, text: Tensor) -> Tensor:
    """Return (N, classes present): the centred targets, less zero-shot's scores as scaled by least squares."""
    if labels.ndim == 1:
        present, places = labels.unique(return_inverse=True)
        targets = F.one_hot(places).float()
        text = text[present] - text[present].mean(0)
    else:
        targets = labels.float()
    targets = targets - targets.mean(0)
    zero_shot = centred_output[:, : text.shape[1]] @ text.T
    scale = (zero_shot * targets).sum() / zero_shot.square().sum().clamp(min=TINY)
    return targets - scale.clamp(min=0) * zero_shot


def _evidence_rows(labels: Tensor) -> Tensor:
    """Return the rows that the kernels are weighed on. Of many classes, they are several images each of a few."""
    if labels.ndim == 2 or len(labels) <= MAX_EVIDENCE_IMAGES:
        return torch.arange(len(labels))[:: 1 + (len(labels) - 1) // MAX_EVIDENCE_IMAGES]
    by_class = sorted(rows_by_value(labels), key=lambda rows: int(rows[0]))  # whatever the classes' order
    shots = max(MIN_EVIDENCE_SHOTS, MAX_EVIDENCE_IMAGES // len(by_class))
    return torch.cat([rows[:: max(1, len(rows) // shots)][:shots] for rows in by_class])[:MAX_EVIDENCE_IMAGES]
