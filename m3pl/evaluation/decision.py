"""What a deployed classifier adds to a method's logits: calibration, classes known only by name, and "unknown"."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TEXT_WEIGHT = 1.0  # of the nearest class name, beside the nearest photo; 3 did worse on validation images
LEAST_DEVIATION = 0.02  # of those cosines, which a few photos would put too low
MOST_TAKEN = 0.05  # of the photos, by a class that is added by name
NEVER = -1e4  # in standard deviations; finite, so that every runtime takes it


class Decision(nn.Module):
    """C classes have a fitted model, A more have only their names, and K training images are kept."""

    scale: Tensor  # (C,)
    bias: Tensor  # (C,)
    thresholds: Tensor  # (C,) if an image may have several labels, else empty
    features: Tensor  # (K, E), the frozen backbone's
    labels: Tensor  # (K,), or marks (K, C)
    text: Tensor  # (C + A, E), of the fixed prompt, times the backbone's temperature
    offsets: Tensor  # (C + A,), for zero-shot's logits; 0 for the first C
    usual: Tensor  # (2, 2): the photos' mean and deviation, of `likeness` and of the cosine with their own name

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in Decision.__annotations__:
            self.register_buffer(name, tensors[name])

    @classmethod
    def of(
        cls,
        scale: Tensor,
        bias: Tensor,
        thresholds: Tensor,
        features: Tensor,
        labels: Tensor,
        text: Tensor,
        groups: Tensor,
    ) -> Decision:
        """Images of one group are near-duplicates, and do not vouch for one another."""
        usual, unit = torch.tensor([[0.0, 1.0]] * 2), F.normalize(features, dim=-1)
        if len(groups.unique()) > 1:
            by_name = unit @ F.normalize(text, dim=-1).T
            nearest = (unit @ unit.T).masked_fill(groups[:, None] == groups, -1).amax(1)
            own = by_name[labels.bool()] if labels.ndim == 2 else by_name.take_along_dim(labels[:, None], dim=1)
            both = nearest + TEXT_WEIGHT * by_name.amax(1), own
            usual = torch.tensor([(each.mean(), max(each.std(correction=0), LEAST_DEVIATION)) for each in both])
        tensors = {"scale": scale, "bias": bias, "thresholds": thresholds, "features": features.half()}
        return cls(tensors | {"labels": labels, "text": text, "offsets": torch.zeros(len(text)), "usual": usual})

    @property
    def several_labels(self) -> bool:
        return bool(len(self.thresholds))

    def forward(self, logits: Tensor, frozen: Tensor) -> Tensor:
        """(B, C) -> (B, C + A). Zero-shot gives each added class its share, and the model divides up the rest."""
        logits, count = logits * self.scale + self.bias, len(self.scale)
        if len(self.text) == count:
            return logits
        shares = (F.normalize(frozen, dim=-1) @ self.text.T + self.offsets).log_softmax(1)
        return torch.cat([shares[:, :count].logsumexp(1, keepdim=True) + logits.log_softmax(1), shares[:, count:]], 1)

    def familiarity(self, frozen: Tensor) -> Tensor:
        """(B,): 0 for a usual training image, in standard deviations. An off-topic image is far below."""
        unit, count = F.normalize(frozen, dim=-1), len(self.scale)
        if not len(self.features):
            return torch.zeros_like(unit[:, 0])
        by_name = unit @ F.normalize(self.text, dim=-1).T
        nearest = (unit @ F.normalize(self.features.float(), dim=-1).T).amax(1)
        like_photos = (nearest + TEXT_WEIGHT * by_name[:, :count].amax(1) - self.usual[0, 0]) / self.usual[0, 1]
        if len(self.text) == count:
            return like_photos
        # An added class has no photos to be near. Its name must fit, and better than the others do.
        added = by_name[:, count:].amax(1)
        like_name = torch.where(
            added > by_name[:, :count].amax(1), (added - self.usual[1, 0]) / self.usual[1, 1], NEVER
        )
        return torch.maximum(like_photos, like_name)

    def add(self, text: Tensor) -> None:
        """A class by name (E,). It is held back until it takes at most MOST_TAKEN of the kept photos."""
        unit, offset = F.normalize(self.features.float(), dim=-1), text.new_zeros(1)
        if len(unit):
            leads = unit @ text - (unit @ self.text[: len(self.scale)].T).logsumexp(1)
            offset -= leads.quantile(1 - MOST_TAKEN).clamp(min=0)
        self.text, self.offsets = torch.cat([self.text, text[None]]), torch.cat([self.offsets, offset])
