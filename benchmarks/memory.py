"""Peak memory at a fixed chunk size, and time against the number of classes."""

from __future__ import annotations

import gc

import torch

from benchmarks.measure import in_new_process, peak_gigabytes, seconds
from benchmarks.speed import Rows
from benchmarks.workloads import Workload, class_names, kept_clips, random_vit_b16, vit_b16
from clip_patch.backbone import Backbone
from clip_patch.weights.sources import POCKET, find_weights
from m3pl.cli.process import keep_freed_memory

MICRO_BATCH = 4
CASES = (  # trainer, M, B, C
    ("M3PL", 2, 8, 10),
    ("M3PL", 8, 8, 10),
    ("M3PL", 8, 32, 10),
    ("M3PL", 8, 8, 1000),
    ("CoCoOp", 1, 4, 100),
    ("CoCoOp", 1, 16, 100),
)


def memory(device: torch.device) -> Rows:
    yield [f"Step in float32, TRAIN.MICRO_BATCH {MICRO_BATCH}", "M", "B", "C", "Peak, GB"]
    for case in CASES:
        peak = _peak(device, *case) if device.type == "cuda" else in_new_process(_peak, device, *case)
        yield [*map(str, case), f"{peak:.2f}"]


def classes(device: torch.device) -> Rows:
    yield ["M3PL step on the pocket model, M=8, B=512", "Seconds"]
    clip = Backbone(find_weights(POCKET)).to(device)
    for count in (1000, 5000, 10_000):
        work = Workload(clip, "M3PL", 512, class_names(count))
        yield [f"C={count:,}", f"{seconds([work.step], device, most_seconds=0)[0]:.3g}"]


def _peak(device: torch.device, trainer: str, pairs: int, batch: int, count: int) -> float:
    kept_clips.cache_clear()
    settings = {"N_PROMPTS": pairs, "TRAIN.CUDA_GRAPH": False}
    work = Workload(vit_b16(device), trainer, batch, class_names(count), settings, MICRO_BATCH)
    if device.type == "cpu":
        keep_freed_memory()
        random_vit_b16.cache_clear()  # a run does not keep the file's tensors either
    gc.collect()
    return peak_gigabytes(work.step)
