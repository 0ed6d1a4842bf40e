"""Indexing and prediction against the number of files. Each figure comes from a new process."""

from __future__ import annotations

import io
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import torch
from PIL import Image

from benchmarks.bench import Bench, Rows
from benchmarks.measure import in_new_process, peak_gigabytes
from m3pl.cli.main import main
from m3pl.config.defaults import to_node
from m3pl.data.dataset import DATASETS
from m3pl.data.load import load_data
from m3pl.methods.registry import all_defaults


def files(bench: Bench) -> Rows:
    yield ["Work", "Files", "Seconds", "Peak, GB"]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        _empty_imagenet(root)
        imagenet = {"NAME": "ImageNet", "ROOT": scratch, "NUM_SHOTS": 16}
        yield ["Listing ImageNet's folders", "1,331,000", *in_new_process(_measured, root, _list, root)]
        for start in ("First", "Later"):
            yield [
                f"{start} start: index, draw and check",
                "1,331,000",
                *in_new_process(_measured, root, _index, imagenet),
            ]
        for count in (5000, 50_000):
            own = _own_images(root / str(count), count)
            yield ["Indexing own images", f"{count:,}", *in_new_process(_measured, root, _index, {"PATH": own})]
            run = ["--backbone", "pocket", "--output-dir", f"{own}-run", "--data", _own_images(root / "few", 20)]
            in_new_process(_measured, root, main, ["train", "--trainer", "IVLP", *run, "OPTIM.MAX_EPOCH", "1"])
            predict = ["predict", f"{own}-run", own, "--format", "csv", "--device", str(bench.device)]
            (tested := root / f"{count}-tested").mkdir()
            (tested / "test").symlink_to(own)
            analyze = ["analyze", f"{own}-run", "--on", str(tested), "--device", str(bench.device)]
            yield ["m3pl analyze (IVLP, pocket)", f"{count:,}", *in_new_process(_measured, root, main, analyze)]
            yield ["m3pl predict (IVLP, pocket)", f"{count:,}", *in_new_process(_measured, root, main, predict)]


def _measured(root: Path, function: Callable[[object], object], argument: object) -> list[str]:
    os.environ["M3PL_CACHE"] = str(root / "cache")
    DATASETS.all()
    with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
        started = time.perf_counter()
        peak = peak_gigabytes(lambda: function(argument), torch.device("cpu"))
    return [f"{time.perf_counter() - started:.1f}", f"{peak:.2f}"]


def _list(root: Path) -> None:
    for folder in root.glob("imagenet/images/*/*"):
        os.listdir(folder)


def _index(keys: dict[str, object]) -> None:
    flat = all_defaults() | {"SEED": 1} | {f"DATASET.{key}": value for key, value in keys.items()}
    load_data(to_node(flat), trains=True)


def _empty_imagenet(root: Path) -> None:
    dataset = DATASETS.get("ImageNet")(root)
    (dataset.image_root / "val").mkdir(parents=True)
    dataset.arrange()
    for line in dataset.lines(dataset.directory / "classnames.txt"):
        for part, count in {"train": 1281, "val": 50}.items():
            (folder := dataset.image_root / part / line.split()[0]).mkdir(parents=True)
            (first := folder / f"{folder.name}_0.JPEG").touch()
            for number in range(1, count):  # links, so that a million files need few inodes
                os.link(first, f"{folder}/{folder.name}_{number}.JPEG")


def _own_images(folder: Path, count: int) -> str:
    for number in range(count):
        (own := folder / f"class {number % 10}").mkdir(parents=True, exist_ok=True)
        content = io.BytesIO()
        Image.new("RGB", (32, 32), (number % 256, number // 256, 0)).save(content, "PNG")
        (own / f"{number}.png").write_bytes(content.getvalue())
    return str(folder)
