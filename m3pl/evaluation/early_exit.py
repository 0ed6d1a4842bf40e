"""Stop running pairs on an image once the rest are unlikely to change its class."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_patch.edits import Edits, of_pairs
from clip_patch.vision import VisionTransformer

RIDGE = 0.3  # times the features' total variance


class EarlyExit:
    """Estimates the sum of all pairs' logits from the first pairs' features, and knows how far off that tends to be.

    The pairs that have not run are guessed to stray from their mean feature as the others did. Ridge regression
    on the calibration images corrects that guess, and its leave-one-out errors give the spread.
    """

    def __init__(self, features: Tensor, text: Tensor, deviations: float) -> None:
        """``features`` (N, M, E) are of calibration images. An image's logits are Σ_m features[m] · text[m]."""
        self.text, self.centres = text, features.mean(0)
        self.known = features - self.centres
        self.corrections: list[Tensor] = []  # (N, C) after each pair but the last
        self.least_margins: list[float] = []
        final = torch.einsum("nme,mce->nc", features, text)
        for count in range(1, len(text)):
            kernel = self._kernel(features[:, :count]).cpu().double()
            inverse = (kernel + RIDGE * (kernel.diagonal().mean() - 1) * torch.eye(len(kernel))).inverse()
            correction = inverse @ (final - self._guess(features[:, :count])).cpu().double()
            errors = correction / inverse.diagonal()[:, None]
            self.corrections.append(correction.to(text))
            self.least_margins.append(deviations * float((2 * errors.var(1).mean()).sqrt()))  # of a difference of two

    def __call__(self, tower: VisionTransformer, edits: Edits, images: Tensor) -> tuple[Tensor, int]:
        """Logits (B, C), estimated for the images that left early, and how many passes all took together."""
        hidden, rows = tower.shared(images, edits), torch.arange(len(images), device=images.device)
        logits, passes = self.text.new_empty(len(images), self.text.shape[1]), 0
        features = self.text.new_empty(len(images), 0, self.text.shape[2])
        for pair in range(len(self.text)):
            passes += len(rows)
            own = tower.encode(hidden, of_pairs(edits, slice(pair, pair + 1))).features
            features = torch.cat([features, F.normalize(own, dim=-1)[:, None]], dim=1)
            logits[rows] = estimate = self.estimate(features)
            if pair == len(self.least_margins):
                break
            best, second = estimate.topk(2).values.unbind(1)
            unsure = (best - second <= self.least_margins[pair]).nonzero()[:, 0]
            if not len(unsure):
                break
            hidden, rows, features = hidden.take(unsure), rows[unsure], features[unsure]
        return logits, passes

    def estimate(self, features: Tensor) -> Tensor:
        """The first m pairs' features (B, m, E) -> (B, C). With all M it is exact."""
        if features.shape[1] == len(self.text):
            return self._guess(features)
        return self._guess(features) + self._kernel(features) @ self.corrections[features.shape[1] - 1]

    def _guess(self, features: Tensor) -> Tensor:
        count = features.shape[1]
        guessed = self.centres[count:] + (features - self.centres[:count]).mean(1, keepdim=True)
        return torch.einsum("bme,mce->bc", torch.cat([features, guessed], dim=1), self.text)

    def _kernel(self, features: Tensor) -> Tensor:
        """(B, N). The 1 stands for an intercept."""
        count = features.shape[1]
        return torch.einsum("bme,nme->bn", features - self.centres[:count], self.known[:, :count]) + 1
