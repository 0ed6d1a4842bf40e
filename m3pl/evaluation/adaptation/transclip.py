"""TransCLIP (Zanella, Gérin and Ben Ayed, 2024): classify many images together, as Gaussians on a graph."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

NEIGHBOURS, FIRST_MEMBERS, ROUNDS, SWEEPS = 3, 8, 11, 5
LIKELIHOOD_WEIGHT = 1 / 50
ROWS_AT_ONCE = 512  # of the matrix of all cosines, which is never held whole
LEAST_VARIANCE = 1e-12


def assignments(features: Tensor, logits: Tensor, rounds: int = ROUNDS) -> Tensor:
    """Unit features (Q, E) and a model's logits (Q, C) -> probabilities (Q, C)."""
    log_prior, (cosines, nearest) = logits.log_softmax(1), _neighbours(features)
    shares = log_prior.exp()
    surest = shares.topk(min(FIRST_MEMBERS, len(features)), dim=0)
    means = F.normalize((surest.values[..., None] * features[surest.indices]).sum(0), dim=-1)
    variance = torch.full_like(features[0], 1 / features.shape[1])
    for _ in range(rounds):
        # The part of the log-likelihood that is the same for every class cancels in the softmax.
        likelihood = features @ (means / variance).T - (means.square() / variance).sum(1) / 2
        for _ in range(SWEEPS):
            pull = torch.zeros_like(shares)
            for weight, other in zip(cosines.T[..., None], nearest.T, strict=True):  # (A + Aᵀ)·Z
                pull.addcmul_(weight, shares[other]).index_add_(0, other, weight * shares)
            shares = (log_prior + LIKELIHOOD_WEIGHT * likelihood + pull / (2 * NEIGHBOURS)).softmax(1)
        sums = shares.T @ features
        means = F.normalize(sums, dim=-1)
        spread = features.square().sum(0) - 2 * (means * sums).sum(0) + shares.sum(0) @ means.square()
        variance = (spread / len(features)).clamp(min=LEAST_VARIANCE)
    return shares


def _neighbours(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's cosines (Q, NEIGHBOURS) with the nearest others, and their rows."""
    found = []
    for rows in torch.arange(len(features), device=features.device).split(ROWS_AT_ONCE):
        cosines = (features[rows] @ features.T).scatter_(1, rows[:, None], -torch.inf)
        found.append(cosines.topk(min(NEIGHBOURS, len(features) - 1)))
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])
