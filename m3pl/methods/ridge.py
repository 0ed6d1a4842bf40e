"""A linear head in closed form: as much of zero-shot as the images bear out, and ridge regression for the rest."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from m3pl.methods.folds import balancing_weights

PENALTY = 0.4  # in units of the features' variance; chosen on validation images
SHARPNESS = 15  # from scores that estimate 0 or 1 to logits
TINY = 1e-12


def ridge_head(features: Tensor, labels: Tensor, text: Tensor, penalty: float = PENALTY) -> Tensor:
    """Unit features (N, E), labels (N,) or marks (N, C), and unit text features (C, E) -> (C, E + 1), the bias last."""
    device, (x, labels, text) = text.device, (features.cpu().double(), labels.cpu(), text.cpu().double())
    if labels.ndim == 1:
        y, weights, text = F.one_hot(labels, len(text)).double(), balancing_weights(labels), text - text.mean(0)
    else:
        y, weights = labels.double(), torch.ones(len(labels))
    weights = weights.double()[:, None]
    centre, shares = (weights * x).mean(0), (weights * y).mean(0)
    x, y = weights.sqrt() * (x - centre), weights.sqrt() * (y - shares)

    zero_shot = x @ text.T
    trust = ((zero_shot * y).sum() / zero_shot.square().sum().clamp(min=TINY)).clamp(min=0)  # by least squares
    rest, ridge = y - trust * zero_shot, penalty * x.square().sum(1).mean().clamp(min=TINY) * torch.eye(min(x.shape))
    is_wide = len(x) < x.shape[1]
    learnt = (
        x.T @ torch.linalg.solve(x @ x.T + ridge, rest) if is_wide else torch.linalg.solve(x.T @ x + ridge, x.T @ rest)
    )
    weight = trust * text + learnt.T
    head: Tensor = SHARPNESS * torch.cat([weight, (shares - weight @ centre)[:, None]], dim=1)
    return head.float().to(device)


def head_logits(features: Tensor, head: Tensor) -> Tensor:
    return F.linear(features, head[:, :-1], head[:, -1])
