"""Every random draw derives from the run's seed, one of these streams, and the epoch, step or image that it is for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

INITIALISATION, SHUFFLING, AUGMENTATION, STEP_DRAWS, FITTING, UNLABELLED, DROPOUT, TEST_VIEWS = range(8)


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@contextmanager
def seeded(seed: int, *stream: int, device: torch.device | None = None) -> Iterator[None]:
    """Let code that draws from PyTorch's global generators draw from one stream of the run."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(derived_seed(max(seed, 0), *stream))
        yield
