"""Deep feature reweighting (Kirichenko et al., 2023): a linear probe on which every group weighs the same.

No group label is read. Within each class, the images that zero-shot CLIP gets wrong stand for the minority.
"""

from __future__ import annotations

from torch import Tensor

from m3pl.methods import Classes, Features, Method, register

from .linear_probe import LinearProbe


def inferred_groups(method: Method, classes: Classes, images: Features) -> Tensor:
    """(N,): twice the label, plus 1 where zero-shot CLIP is wrong."""
    text = method.frozen_text_features(classes.template, classes.names)
    return 2 * images.labels + ((images.features @ text.T).argmax(1) != images.labels)


@register
class DFR(LinearProbe):
    def sample_weights(self, classes: Classes, images: Features) -> Tensor:
        inferred = inferred_groups(self, classes, images)
        weights = 1 / inferred.bincount()[inferred]
        return weights / weights.mean()
