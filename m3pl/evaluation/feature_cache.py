"""The frozen backbone's image features, kept for the methods and runs that follow."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

from torch import Tensor

from clip_patch.backbone import Backbone

MOST_BYTES = 1 << 30
Batches = list[tuple[Tensor, Tensor]]  # rows, and their features on the CPU


class FeatureCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Batches, float]] = {}

    def get(self, clip: Backbone, images: str, encode: Callable[[], Batches]) -> tuple[Batches, float]:
        """The features, and the seconds that the cache saved. ``images`` is a fingerprint of all else that counts."""
        if not clip.is_as_loaded:
            return encode(), 0.0
        key = clip.digest, clip.spec, clip.dtype, clip.device, images
        if key in self._entries:
            return self._entries[key]
        if sum(features.nbytes for kept, _ in self._entries.values() for _, features in kept) > MOST_BYTES:
            self._entries.clear()
        started, batches = time.monotonic(), encode()
        self._entries[key] = batches, time.monotonic() - started
        return batches, 0.0
