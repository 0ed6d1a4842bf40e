"""Which images are compared on, and how they are dealt into folds."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_COMPARED = 2000  # so that comparing costs the same however many images there are
FOLDS = 5
ALWAYS_TRAINED = -1
# Near-duplicates are closer than this share of a usual cosine distance within a class, kept within these bounds.
NEAR_SHARE, NEAR_BOUNDS = 0.15, (0.002, 0.04)


def strata(labels: Tensor) -> Tensor:
    """(N,). Of marks (N, C), each image's rarest class, or C if it has none."""
    if labels.ndim == 1:
        return labels
    rarest = (labels / labels.sum(0).clamp(min=1)).max(1)
    return torch.where(rarest.values > 0, rarest.indices, labels.shape[1])


def sample(labels: Tensor, generator: torch.Generator, most: int) -> Tensor:
    """The rows of about ``most`` images. The largest classes give way first, and each keeps two."""
    classes = strata(labels)
    order = torch.randperm(len(classes), generator=generator)
    order = order[classes[order].argsort(stable=True)]
    sizes = classes.bincount()
    place_in_class = torch.arange(len(classes)) - (sizes.cumsum(0) - sizes)[classes[order]]
    count = max(most, int(sizes.clamp(max=2).sum()))
    return order[place_in_class.argsort(stable=True)[:count]].sort().values


def near_duplicates(features: Tensor, labels: Tensor) -> Tensor:
    """(N,): a number for each group of images that are copies or near-copies of one another."""
    from scipy.sparse.csgraph import connected_components

    unit, classes = F.normalize(features, dim=-1), strata(labels)
    distances = 1 - unit @ unit.T
    within = distances[(classes[:, None] == classes).triu(1)]
    usual = float(within.quantile(0.75)) if len(within) else 0.0
    is_near = distances < min(max(NEAR_SHARE * usual, NEAR_BOUNDS[0]), NEAR_BOUNDS[1])
    return torch.from_numpy(connected_components(is_near.numpy(), directed=False)[1]).long()


def deal(labels: Tensor, groups: Tensor, generator: torch.Generator) -> Tensor:
    """Each image's fold. A group stays whole, and is ALWAYS_TRAINED if a class has no other."""
    classes, fold_of = strata(labels), torch.full((int(groups.max()) + 1,), FOLDS)
    members = [groups[classes == label].unique() for label in classes.unique()]
    count, dealt = min(FOLDS, max(map(len, members))), 0
    for own in members:
        if len(own) == 1:
            fold_of[own] = ALWAYS_TRAINED
    for own in members:
        free = own[fold_of[own] == FOLDS]
        fold_of[free[torch.randperm(len(free), generator=generator)]] = (dealt + torch.arange(len(free))) % count
        dealt += len(free)
    for own in members:  # groups that span classes can put all of one in the same fold
        if len(fold_of[own].unique()) == 1:
            fold_of[own[0]] = ALWAYS_TRAINED
    return fold_of[groups]
