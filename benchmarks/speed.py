"""The fast path against the plain reference, at ViT-B/16's shape with random weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, lru_cache, partial
from multiprocessing import get_context
from typing import NamedTuple

import torch

from benchmarks.bench import Bench, Rows
from benchmarks.measure import Work, fastest_product, flops, seconds, wait_for
from benchmarks.reference import PlainClip
from benchmarks.workloads import Workload, class_names
from m3pl.config.protocols import BASE2NEW, USUAL_SHOTS
from m3pl.methods import Recipe
from m3pl.methods.registry import METHODS
from m3pl.support.devices import fitting_micro_batch

SUN397_BASE_CLASSES, TEST_BATCH, PAIRS = 199, 100, 8
COMPILE, NO_GRAPH, ONE_PAIR = ("TRAIN.COMPILE", True), ("TRAIN.CUDA_GRAPH", False), ("PAIRS_PER_IMAGE", 1)


class Comparison(NamedTuple):
    trainer: str
    batch: int
    classes: int
    evaluates: bool = False
    half: str = ""  # who runs in half precision: "ours", or "both"
    options: tuple[tuple[str, object], ...] = ()  # ours alone

    def __str__(self) -> str:
        precision = {"": "float32", "ours": "bfloat16 against float32", "both": "half precision"}
        work = "evaluation" if self.evaluates else "step"
        options = (key.rpartition(".")[2] + ("" if value is True else f" {value}") for key, value in self.options)
        return ", ".join([f"{self.trainer} {work}, B={self.batch}, C={self.classes}", precision[self.half], *options])

    def ours(self, bench: Bench, dtype: torch.dtype = torch.float32, micro_batch: int = 0) -> Work:
        work = self._workload(bench, dtype, micro_batch)
        return work.evaluation() if self.evaluates else work.prepare().step

    def plain(self, bench: Bench, dtype: torch.dtype = torch.float32) -> Work:
        work, clip = self._workload(bench, dtype), PlainClip(bench.weights(), bench.device, dtype)
        return work.plain_evaluation(clip) if self.evaluates else work.plain_step(clip)

    def _workload(self, bench: Bench, dtype: torch.dtype, micro_batch: int = 0) -> Workload:
        clip, names = bench.clip(dtype, compiled=COMPILE in self.options), class_names(bench.size(self.classes))
        settings = dict(self.options, N_PROMPTS=bench.size(PAIRS))
        return Workload(clip, self.trainer, bench.size(self.batch), names, settings, micro_batch)


SUN397 = Comparison("M3PL", 224, SUN397_BASE_CLASSES, half="both")
MANY_CLASSES = Comparison("MaPLe", 4, 500, half="both")
ON_A_CPU = (
    Comparison("M3PL", 8, 8),
    Comparison("M3PL", 4, 6, evaluates=True),
    Comparison("M3PL", 8, 8, half="ours"),
    Comparison("MaPLe", 4, 100),
    Comparison("CoOp", 32, 100),
    Comparison("CoCoOp", 1, 100),
)
BASELINES = (
    *(Comparison(trainer, 4, 100) for trainer in ("MMRL", "KgCoOp", "CLIPLoRA")),
    Comparison("TCP", 32, 100),  # these three at their published batch sizes
    Comparison("CoPrompt", 4, 100),
    *(Comparison("PromptKD", 8, count) for count in (100, 500)),  # only its teacher's text can be saved
)
ON_A_GPU = (
    *(SUN397._replace(options=options) for options in ((), (NO_GRAPH,), (COMPILE,), (ONE_PAIR,))),
    SUN397._replace(batch=100, evaluates=True),
    *(MANY_CLASSES._replace(options=options) for options in ((), (NO_GRAPH,))),
    Comparison("CoOp", 32, 500, half="both"),
    Comparison("CoCoOp", 1, 500, half="both"),
)
_plain_work = lru_cache(1)(Comparison.plain)


def comparisons(bench: Bench) -> Rows:
    return _compared(bench, ON_A_GPU if bench.on_gpu else ON_A_CPU)


def baselines(bench: Bench) -> Rows:
    return _compared(bench, [each._replace(half="both" if bench.on_gpu else "") for each in BASELINES])


def _compared(bench: Bench, works: Sequence[Comparison]) -> Rows:
    """The reference runs in a process of its own, which has none of our settings."""
    yield ["Work", "Reference, s", "Ours, s", "Faster", "Fewer FLOPs", "Share of peak: reference", "ours"]
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        for each in works:
            dtype = bench.default_dtype if each.half else torch.float32
            if each.half and dtype == torch.float32:
                yield [str(each), "", "", "not measured", "", "", ""]
                continue
            their_dtype, as_published = dtype if each.half == "both" else torch.float32, each._replace(options=())
            uncaptured = each._replace(options=(NO_GRAPH, ONE_PAIR) if ONE_PAIR in each.options else (NO_GRAPH,))
            ours, plain = _our_flops(uncaptured, bench, dtype), _plain_flops(as_published, bench, their_dtype)
            reference = partial(_in, other, as_published, bench, their_dtype)
            reference(run=False)
            own, theirs = seconds([each.ours(bench, dtype), reference], bench, least_rounds=3)
            shares = plain / theirs / fastest_product(bench, their_dtype), ours / own / fastest_product(bench, dtype)
            ratios = f"{theirs / own:.2f}×", f"{plain / ours:.2f}×"
            yield [str(each), f"{theirs:.3g}", f"{own:.3g}", *ratios, *map("{:.0%}".format, shares)]


@cache
def _our_flops(each: Comparison, bench: Bench, dtype: torch.dtype) -> int:
    return flops(each.ours(bench.for_counting(), dtype, fitting_micro_batch(bench.clip(dtype))))


@cache
def _plain_flops(each: Comparison, bench: Bench, dtype: torch.dtype) -> int:
    return flops(each.plain(bench.for_counting(), dtype))


def _in(process: Executor, each: Comparison, bench: Bench, dtype: torch.dtype, run: bool = True) -> None:
    process.submit(_reference, each, bench, dtype, run).result()


def _reference(each: Comparison, bench: Bench, dtype: torch.dtype, run: bool) -> None:
    work = _plain_work(each, bench, dtype)
    if run:
        work()
        wait_for(bench.device)
    elif bench.device.type == "cuda":
        torch.cuda.empty_cache()


def methods(bench: Bench) -> Rows:
    """The paper's Table 10. A CPU times B ≤ 2 and C = 10, and scales that by the FLOPs of the real sizes."""
    yield ["Method", "SUN397 base-to-new: batch", "steps", "training time, min (estimated)", "test images/s"]
    for name, kind in METHODS.all().items():
        if kind.added:  # see `objectives`
            continue
        recipe = kind.recipe(BASE2NEW, "sun397", USUAL_SHOTS)
        rate = _three_digits(TEST_BATCH / _on_sun397(name, recipe, TEST_BATCH, Workload.evaluation, bench))
        if not kind.method.iterative:
            yield [name, "", "", "", rate]
            continue
        shape = Workload(bench.clip(bench.default_dtype), name, 0, class_names(2), recipe=recipe)
        batch, labels = len(shape.images), torch.arange(SUN397_BASE_CLASSES).repeat(USUAL_SHOTS)
        steps = shape.cfg.OPTIM.MAX_EPOCH * (len(labels) // batch) or shape.method.planned_steps(labels, batch)
        step = _on_sun397(name, recipe, batch, lambda work: work.prepare().step, bench)
        yield [name, str(batch), f"{steps:,}", _three_digits(step * steps / 60), rate]


def _on_sun397(name: str, recipe: Recipe, batch: int, job: Callable[[Workload], Work], bench: Bench) -> float:
    """Seconds for one batch."""

    def work(where: Bench, batch: int, classes: int) -> Work:
        return job(Workload(where.clip(bench.default_dtype), name, batch, class_names(classes), recipe=recipe))

    real = bench.size(batch), bench.size(SUN397_BASE_CLASSES)
    if bench.on_gpu:
        return seconds([work(bench, *real)], bench, most_seconds=2)[0]
    small, counting = (min(batch, 2), 10), bench.for_counting()
    return (
        seconds([work(bench, *small)], bench, most_seconds=2)[0]
        * flops(work(counting, *real))
        / flops(work(counting, *small))
    )


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def objectives(bench: Bench) -> Rows:
    yield ["Step at B=4, C=20", "Base alone, s", "With the objective, s", "Added time", "Added FLOPs"]

    def steps(where: Bench, trainers: tuple[str, str], **settings: object) -> list[Work]:
        clip, names = where.clip(bench.default_dtype), class_names(bench.size(20))
        return [Workload(clip, trainer, bench.size(4), names, settings).prepare().step for trainer in trainers]

    for selector in METHODS.selectors.values():
        for trainers in selector.choices.items():
            alone, both = seconds(steps(bench, trainers), bench, most_seconds=12)
            few, more = map(flops, steps(bench.for_counting(), trainers, **dict([NO_GRAPH])))
            yield [trainers[1], f"{alone:.3g}", f"{both:.3g}", f"{both / alone - 1:+.1%}", f"{more / few - 1:+.1%}"]
