"""Time, matrix FLOPs and peak memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.bench import Bench
from clip_patch import kernels
from m3pl.support.devices import peak_memory_mb, reset_peak_memory

T = TypeVar("T")
Work = Callable[[], object]
MOST_ROUNDS = 7
CPU_PRODUCTS, GPU_PRODUCTS = ((1568, 768, 3072), (2048, 2048, 2048)), ((8192, 8192, 8192),)  # rows, inputs, outputs


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def seconds(works: Sequence[Work], bench: Bench, least_rounds: int = 1, most_seconds: float = 20) -> list[float]:
    """Each one's best time. They take turns, so that a slow spell of the machine hits all alike."""

    def once(work: Work) -> float:
        started = time.perf_counter()
        work()
        wait_for(bench.device)
        return time.perf_counter() - started

    if bench.rehearsal:
        return list(map(once, works))
    if bench.on_gpu:  # the first rounds load, compile and capture kernels
        for work in [*works] * 2:
            once(work)
    rounds = [list(map(once, works))]
    budget, most = (most_seconds / 10, 3 * MOST_ROUNDS) if bench.on_gpu else (most_seconds, MOST_ROUNDS)
    while len(rounds) < least_rounds or (len(rounds) < most and sum(map(sum, rounds)) < budget):
        rounds.append(list(map(once, works)))
    return [min(times) for times in zip(*rounds, strict=True)]


def flops(work: Work) -> int:
    """Of matrix products, convolutions and attention. Give it work from `Bench.for_counting`."""
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _in_place_product}) as counter:
        work()
    return int(counter.get_total_flops())


def _in_place_product(_: torch.Size, left: torch.Size, right: torch.Size, **__: object) -> int:
    """PyTorch's counter knows addmm, but not its in-place form."""
    return 2 * left.numel() * right[1]


_best_rates: dict[tuple[Bench, torch.dtype], float] = {}


def fastest_product(bench: Bench, dtype: torch.dtype) -> float:
    """FLOPs a second in one large product, by any library at hand: the best that any call has seen."""
    for shape in GPU_PRODUCTS if bench.on_gpu else CPU_PRODUCTS:
        rows, inputs, outputs = map(bench.size, shape)
        left, weight = (torch.randn(count, inputs, device=bench.device, dtype=dtype) for count in (rows, outputs))
        works: list[Work] = [partial(torch.matmul, left, weight.T)]
        if not bench.on_gpu and kernels.onednn_works(dtype):
            works.append(partial(kernels.onednn_product, left, kernels.onednn_packed(weight), None))
        if not bench.on_gpu and dtype == torch.float32:
            works.append(partial(np.matmul, left.numpy(), weight.numpy().T))
        with threadpool_limits(torch.get_num_threads()):  # NumPy's BLAS gets as many as PyTorch has
            rate = 2.0 * rows * inputs * outputs / min(seconds(works, bench, least_rounds=5, most_seconds=2))
        _best_rates[bench, dtype] = max(rate, _best_rates.get((bench, dtype), 0))
    return _best_rates[bench, dtype]


def peak_gigabytes(work: Work, device: torch.device) -> float:
    """While ``work`` runs: the GPU's allocated memory, or the whole process's resident memory."""
    reset_peak_memory(device)
    work()
    return (peak_memory_mb(device) or float("nan")) * 2**20 / 1e9


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
