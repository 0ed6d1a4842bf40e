"""The frozen backbone's image features, kept for the methods and runs that follow."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from torch import Tensor

from clip_patch.backbone import Backbone

MOST_BYTES = 1 << 30
Batches = list[tuple[Tensor, Tensor]]  # rows, and their features on the CPU


class FeatureCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, Batches] = {}

    def get(self, clip: Backbone, images: str, encode: Callable[[], Batches]) -> Batches:
        """``images`` is a fingerprint of all that the features depend on, beside the backbone."""
        if not clip.is_as_loaded:
            return encode()
        key = clip.digest, clip.spec, clip.dtype, clip.device, images
        if key not in self._entries:
            if sum(features.nbytes for kept in self._entries.values() for _, features in kept) > MOST_BYTES:
                self._entries.clear()
            self._entries[key] = encode()
        return self._entries[key]
