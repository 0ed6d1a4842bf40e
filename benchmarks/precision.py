"""What half precision does to gradients and to accuracy. It is forced here, even where it is slow."""

from __future__ import annotations

import io
import statistics
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.speed import Rows
from benchmarks.workloads import Workload, class_names, vit_b16
from m3pl.engine import build
from m3pl.experiments.study import Study
from m3pl.runs.files import RESULTS_FILE
from m3pl.support.storage import read_json

SEEDS = (1, 2, 3)


def precision(device: torch.device) -> Rows:
    yield [
        "Products in",
        "Gradient's cosine with float32 (M3PL, ViT-B/16's shape)",
        "IVLP on pocket_fashion: base",
        "new",
    ]
    exact = _gradient(device, torch.float32)
    for dtype in (torch.float32, torch.bfloat16 if device.type == "cpu" else torch.float16):
        cosine = torch.cosine_similarity(_gradient(device, dtype), exact, 0)
        yield [str(dtype).removeprefix("torch."), f"{cosine:.4f}", *_accuracies(device, dtype)]


def _gradient(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    work = Workload(vit_b16(device, dtype), "M3PL", 2, class_names(4), {"N_PROMPTS": 2})
    work.stepper.gradients(work.images, work.labels, 0)
    return torch.cat([parameter.grad.flatten() for parameter in work.method.parameters()])


def _accuracies(device: torch.device, dtype: torch.dtype) -> list[str]:
    build.last_clip.cache_clear()
    with tempfile.TemporaryDirectory() as output, patch.object(build, "choose_dtype", lambda *_: dtype):
        options = ("DEVICE", str(device))
        chains = Study(
            "base2new", "pocket", ["IVLP"], SEEDS, Path(output), datasets=["pocket_fashion"], options=options
        ).chains()
        with redirect_stdout(io.StringIO()):
            for run in (run for chain in chains for run in chain):
                run.execute()
        halves = [
            [read_json(run.folder / RESULTS_FILE, "results file")["accuracy"] for run in runs]
            for runs in zip(*chains, strict=True)
        ]
    return [f"{statistics.fmean(half):.1f} ± {statistics.pstdev(half):.1f}" for half in halves]
