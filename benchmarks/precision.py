"""What half precision does to gradients and to accuracy. It is forced here, even where it is slow."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.bench import Bench, Rows
from benchmarks.workloads import Workload, class_names
from m3pl.api.request import RunRequest
from m3pl.config.protocols import BASE2NEW
from m3pl.experiments.study import Study
from m3pl.methods import building
from m3pl.runs.files import RESULTS_FILE
from m3pl.support.storage import read_json
from m3pl.training.plan import Resources

SEEDS = (1, 2, 3)


def precision(bench: Bench) -> Rows:
    yield [
        "Products in",
        "Gradient's cosine with float32 (M3PL, ViT-B/16's shape)",
        "IVLP on pocket_fashion: base",
        "new",
    ]
    exact = _gradient(bench, torch.float32)
    for dtype in (torch.float32, torch.float16 if bench.on_gpu else torch.bfloat16):
        cosine = torch.cosine_similarity(_gradient(bench, dtype), exact, 0)
        yield [str(dtype).removeprefix("torch."), f"{cosine:.4f}", *_accuracies(bench, dtype)]


def _gradient(bench: Bench, dtype: torch.dtype) -> torch.Tensor:
    work = Workload(bench.clip(dtype), "M3PL", 2, class_names(4), {"N_PROMPTS": 2})
    work.stepper.gradients(work.images, work.labels, 0)
    return torch.cat([parameter.grad.flatten() for parameter in work.method.parameters()])


def _accuracies(bench: Bench, dtype: torch.dtype) -> list[str]:
    overrides = {"DEVICE": str(bench.device), "DATALOADER.NUM_WORKERS": 0}
    small = {"DATASET.NUM_SHOTS": 2, "DATASET.TEST_SHOTS": 1, "OPTIM.MAX_EPOCH": 1} if bench.rehearsal else {}
    asked, resources = RunRequest(overrides=overrides | small), Resources()
    with tempfile.TemporaryDirectory() as output, patch.object(building, "choose_dtype", lambda *_: dtype):
        chains = Study(BASE2NEW, "pocket", ["IVLP"], SEEDS, Path(output), ["pocket_fashion"], asked=asked).chains()
        for run in (run for chain in chains for run in chain):
            run.execute(resources)
        halves = [
            [read_json(run.folder / RESULTS_FILE, "results file")["accuracy"] for run in runs]
            for runs in zip(*chains, strict=True)
        ]
    return [f"{statistics.fmean(half):.1f} ± {statistics.pstdev(half):.1f}" for half in halves]
