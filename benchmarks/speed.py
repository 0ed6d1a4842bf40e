"""The fast path against the plain reference, at ViT-B/16's shape with random weights."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, lru_cache, partial
from multiprocessing import get_context
from typing import NamedTuple

import torch

from benchmarks.measure import Work, flops, peak_flops, seconds, wait_for
from benchmarks.reference import PlainClip
from benchmarks.workloads import Workload, class_names, random_vit_b16, vit_b16
from clip_patch.backbone import Backbone
from m3pl.config.protocols import BASE2NEW
from m3pl.methods import Recipe
from m3pl.methods.registry import METHODS
from m3pl.support.devices import choose_dtype

META = torch.device("meta")
SUN397_BASE_CLASSES, SHOTS, TEST_BATCH = 199, 16, 100
Rows = Iterator[list[str]]


class Comparison(NamedTuple):
    trainer: str
    batch: int
    classes: int
    evaluates: bool = False
    half: str = ""  # who runs in half precision: "ours", or "both"
    options: tuple[tuple[str, object], ...] = ()  # ours alone

    def __str__(self) -> str:
        precision = {"": "float32", "ours": "CPU default against float32", "both": "half precision"}
        work = "evaluation" if self.evaluates else "step"
        options = (key.rpartition(".")[2] + ("" if value is True else f" {value}") for key, value in self.options)
        return ", ".join([f"{self.trainer} {work}, B={self.batch}, C={self.classes}", precision[self.half], *options])

    def ours(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Work:
        clip = vit_b16(device, dtype, compiled=COMPILE in self.options)
        whole = self.batch if device == META and self.half == "both" else 0  # as it fits on a GPU
        work = Workload(clip, self.trainer, self.batch, class_names(self.classes), dict(self.options), whole)
        if whole:
            work.method.text_cache.chunk_tokens = sys.maxsize
        return work.evaluation() if self.evaluates else work.step

    def plain(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Work:
        work = Workload(vit_b16(device, dtype), self.trainer, self.batch, class_names(self.classes))
        clip = PlainClip(random_vit_b16(), device, dtype)
        return work.plain_evaluation(clip) if self.evaluates else work.plain_step(clip)


COMPILE, NO_GRAPH, ONE_PAIR = ("TRAIN.COMPILE", True), ("TRAIN.CUDA_GRAPH", False), ("PAIRS_PER_IMAGE", 1)
SUN397 = Comparison("M3PL", 224, SUN397_BASE_CLASSES, half="both")
MANY_CLASSES = Comparison("MaPLe", 4, 500, half="both")
COMPARISONS = (
    Comparison("M3PL", 8, 8),
    Comparison("M3PL", 4, 6, evaluates=True),
    Comparison("M3PL", 8, 8, half="ours"),
    Comparison("MaPLe", 4, 100),
    Comparison("CoOp", 32, 100),
    Comparison("CoCoOp", 1, 100),
    *(SUN397._replace(options=options) for options in ((), (NO_GRAPH,), (COMPILE,), (ONE_PAIR,))),
    SUN397._replace(batch=100, evaluates=True),
    *(MANY_CLASSES._replace(options=options) for options in ((), (NO_GRAPH,))),
    Comparison("CoOp", 32, 500, half="both"),
    Comparison("CoCoOp", 1, 500, half="both"),
)
_plain_work = lru_cache(1)(Comparison.plain)


def default_dtype(device: torch.device) -> torch.dtype:
    return choose_dtype("fp16", device, random_vit_b16().spec)


def comparisons(device: torch.device) -> Rows:
    """The reference runs in a process of its own, which has none of our settings."""
    yield ["Work", "Reference, s", "Ours, s", "Faster", "Fewer FLOPs", "Share of peak: reference", "ours"]
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        for each in COMPARISONS:
            if device.type != "cpu" and each.half != "both":  # a CPU's row
                continue
            as_published = each._replace(options=())
            ours = _counted(Comparison.ours, each if ONE_PAIR in each.options else as_published)
            plain = _counted(Comparison.plain, as_published)
            dtype, fewer = default_dtype(device) if each.half else torch.float32, f"{plain / ours:.2f}×"
            if (each.half and dtype == torch.float32) or (each.half == "both" and device.type == "cpu"):
                yield [str(each), "", "", "not measured", fewer, "", ""]
                continue
            their_dtype = dtype if each.half == "both" else torch.float32
            reference = partial(_in, other, as_published, device, their_dtype)
            reference(run=False)
            own, theirs = seconds([each.ours(device, dtype), reference], device, least_rounds=2)
            shares = plain / theirs / peak_flops(device, their_dtype), ours / own / peak_flops(device, dtype)
            yield [
                str(each),
                f"{theirs:.3g}",
                f"{own:.3g}",
                f"{theirs / own:.2f}×",
                fewer,
                *map("{:.0%}".format, shares),
            ]


@cache
def _counted(side: Callable[[Comparison, torch.device], Work], each: Comparison) -> int:
    return flops(side(each, META))


def _in(process: Executor, each: Comparison, device: torch.device, dtype: torch.dtype, run: bool = True) -> None:
    process.submit(_reference, each, device, dtype, run).result()


def _reference(each: Comparison, device: torch.device, dtype: torch.dtype, run: bool) -> None:
    work = _plain_work(each, device, dtype)
    if run:
        work()
        wait_for(device)


def methods(device: torch.device) -> Rows:
    """The paper's Table 10. A CPU times B ≤ 2 and C = 10, and scales that by the FLOPs of the real sizes."""
    yield ["Method", "SUN397 base-to-new: batch", "epochs", "training time, min (estimated)", "test images/s"]
    for name, kind in METHODS.all().items():
        if any(name in selector.choices.values() for selector in METHODS.selectors.values()):  # see `plug_ins`
            continue
        recipe = kind.recipe(BASE2NEW, "sun397", SHOTS)
        rate = _three_digits(TEST_BATCH / _on_sun397(name, recipe, TEST_BATCH, Workload.evaluation, device))
        if not kind.method.iterative:
            yield [name, "", "", "", rate]
            continue
        cfg = Workload(vit_b16(META), name, 0, class_names(2), recipe=recipe).cfg
        batch, epochs = cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.OPTIM.MAX_EPOCH
        step = _on_sun397(name, recipe, batch, lambda work: work.prepare().step, device)
        minutes = step * epochs * (SUN397_BASE_CLASSES * SHOTS // batch) / 60
        yield [name, str(batch), str(epochs), _three_digits(minutes), rate]


def _on_sun397(name: str, recipe: Recipe, batch: int, job: Callable[[Workload], Work], device: torch.device) -> float:
    """Seconds for one batch."""

    def work(clip: Backbone, batch: int, classes: int) -> Work:
        return job(Workload(clip, name, batch, class_names(classes), recipe=recipe))

    real = batch, SUN397_BASE_CLASSES
    sizes = (min(batch, 2), 10) if device.type == "cpu" else real
    (timed,) = seconds([work(vit_b16(device, default_dtype(device)), *sizes)], device, most_seconds=2)
    return timed if sizes == real else timed * flops(work(vit_b16(META), *real)) / flops(work(vit_b16(META), *sizes))


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def plug_ins(device: torch.device) -> Rows:
    yield ["Step at B=4, C=20", "Base alone, s", "With the plug-in, s", "Added time", "Added FLOPs"]
    for selector in METHODS.selectors.values():
        for base, name in selector.choices.items():
            timed, counted = (
                [Workload(clip, trainer, 4, class_names(20)).prepare().step for trainer in (base, name)]
                for clip in (vit_b16(device, default_dtype(device)), vit_b16(META))
            )
            (alone, both), (few, more) = seconds(timed, device, most_seconds=12), map(flops, counted)
            yield [name, f"{alone:.3g}", f"{both:.3g}", f"{both / alone - 1:+.1%}", f"{more / few - 1:+.1%}"]
