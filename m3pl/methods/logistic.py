"""A linear head by logistic regression."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor


def logistic_head(features: Tensor, labels: Tensor, weights: Tensor, count: int, strength: float) -> Tensor:
    """(C, E + 1), the bias last. ``strength`` is the inverse of the L2 weight, and ``weights`` are the images'."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    head = features.new_zeros(count, features.shape[1] + 1)
    if count == 1:
        return head
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # expected at extreme strengths
        warnings.filterwarnings("ignore", "The number of unique classes")  # it suspects that few shots are no classes
        model = LogisticRegression(C=strength, max_iter=1000).fit(features.cpu(), labels.cpu(), weights.cpu())
    # With two classes scikit-learn keeps one row: the second class's logit less the first's.
    rows = torch.from_numpy(model.classes_[-len(model.coef_) :])
    head[rows] = torch.cat([torch.from_numpy(model.coef_), torch.from_numpy(model.intercept_)[:, None]], 1).to(head)
    return head
