"""Time, matrix FLOPs and peak memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from m3pl.support.devices import peak_memory_mb

T = TypeVar("T")
Work = Callable[[], object]
MOST_ROUNDS = 7


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def seconds(
    works: Sequence[Work], device: torch.device, least_rounds: int = 1, most_seconds: float = 20
) -> list[float]:
    """Each one's best time. They take turns, so that a slow spell of the machine hits all alike."""

    def once(work: Work) -> float:
        started = time.perf_counter()
        work()
        wait_for(device)
        return time.perf_counter() - started

    if device.type != "cpu":  # the first rounds load, compile and capture kernels
        for work in [*works] * 2:
            once(work)
    rounds = [list(map(once, works))]
    budget, most = (most_seconds, MOST_ROUNDS) if device.type == "cpu" else (most_seconds / 10, 3 * MOST_ROUNDS)
    while len(rounds) < least_rounds or (len(rounds) < most and sum(map(sum, rounds)) < budget):
        rounds.append(list(map(once, works)))
    return [min(times) for times in zip(*rounds, strict=True)]


def flops(work: Work) -> int:
    """Of matrix products, convolutions and attention. Give it work on the meta device, where counting is free."""
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _in_place_product}) as counter:
        work()
    return int(counter.get_total_flops())


def _in_place_product(_: torch.Size, left: torch.Size, right: torch.Size, **__: object) -> int:
    """PyTorch's counter knows addmm, but not its in-place form."""
    return 2 * left.numel() * right[1]


_best_rates: dict[tuple[torch.device, torch.dtype], float] = {}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Per second, in one large square product: the best that any call has seen."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    rate = 2.0 * size**3 / seconds([lambda: matrix @ matrix], device, least_rounds=20)[0]
    _best_rates[device, dtype] = max(rate, _best_rates.get((device, dtype), 0))
    return _best_rates[device, dtype]


def peak_gigabytes(work: Work) -> float:
    """While ``work`` runs: the GPU's allocated memory, or the whole process's resident memory."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    elif (reset := Path("/proc/self/clear_refs")).exists():
        reset.write_text("5")
    work()
    return (peak_memory_mb() or float("nan")) * 2**20 / 1e9


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
