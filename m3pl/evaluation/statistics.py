"""The figures that the lineage's papers report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Below this gain in points, ρ's denominator is within the noise between seeds, or is a loss.
LEAST_GAIN = 0.5
COVERAGE = 0.95


class Difference(NamedTuple):
    mean: float
    seeds: int
    error: float | None = None  # the standard one
    low: float | None = None
    high: float | None = None


def harmonic_mean(base: float, new: float) -> float:
    return 2 * base * new / (base + new) if base + new else 0.0


def harmonic_slopes(base: float, new: float) -> tuple[float, float]:
    """How far the harmonic mean moves with each."""
    return (2 * (new / (base + new)) ** 2, 2 * (base / (base + new)) ** 2) if base + new else (0.5, 0.5)


def paired_difference(mean: float, by_seed: Sequence[float], by_image: Sequence[NDArray[np.float64]]) -> Difference:
    """From each seed's difference, and for each test set each image's, which is a mean over the seeds.

    All seeds share the images, so the two variances add. The degrees of freedom are Satterthwaite's.
    """
    from scipy.stats import t

    samples = [sample for sample in (np.array(by_seed), *by_image) if len(sample) > 1]
    variances = [float(sample.var(ddof=1)) / len(sample) for sample in samples]
    if not (total := sum(variances)):
        return Difference(mean, len(by_seed), 0.0, mean, mean)
    freedom = 1 / sum((own / total) ** 2 / (len(sample) - 1) for own, sample in zip(variances, samples, strict=True))
    reach = float(t.ppf((1 + COVERAGE) / 2, freedom)) * math.sqrt(total)
    return Difference(mean, len(by_seed), math.sqrt(total), mean - reach, mean + reach)


def sampling_error(accuracy: float, images: int) -> float:
    """The standard error, in points, of an accuracy in percent that was measured on this many images.

    Two right and two wrong answers are added (Agresti and Coull), so that 100% on a few images does not look exact.
    """
    share = (accuracy / 100 * images + 2) / (images + 4)
    return 100 * math.sqrt(share * (1 - share) / (images + 4))


def robustness_ratio(in_distribution_gain: float, shifted_gain: float) -> float | None:
    """ρ of Eq. 14 in percent, from gains over zero-shot CLIP. None where it is undefined."""
    return 100 * shifted_gain / in_distribution_gain if in_distribution_gain >= LEAST_GAIN else None
