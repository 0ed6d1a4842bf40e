"""The figures that the lineage's papers report."""

from __future__ import annotations

import math

# Below this gain in points, ρ's denominator is within the noise between seeds, or is a loss.
LEAST_GAIN = 0.5


def harmonic_mean(base: float, new: float) -> float:
    return 2 * base * new / (base + new) if base + new else 0.0


def sampling_error(accuracy: float, images: int) -> float:
    """The standard error, in points, of an accuracy in percent that was measured on this many images.

    Two right and two wrong answers are added (Agresti and Coull), so that 100% on a few images does not look exact.
    """
    share = (accuracy / 100 * images + 2) / (images + 4)
    return 100 * math.sqrt(share * (1 - share) / (images + 4))


def robustness_ratio(in_distribution_gain: float, shifted_gain: float) -> float | None:
    """ρ of Eq. 14 in percent, from gains over zero-shot CLIP. None where it is undefined."""
    return 100 * shifted_gain / in_distribution_gain if in_distribution_gain >= LEAST_GAIN else None
