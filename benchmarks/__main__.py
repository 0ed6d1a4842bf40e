"""Print the benchmark's tables for the device that is present, and on a GPU run the GPU tests first."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import files, memory, precision, speed
from benchmarks.measure import peak_flops
from clip_patch.errors import unknown_name
from m3pl.cli.process import keep_freed_memory, reported
from m3pl.support.devices import choose_device

USUAL = (speed.comparisons, speed.methods, speed.plug_ins, memory.memory, memory.classes, precision.precision)
TABLES = {table.__name__: table for table in (*USUAL, files.files)}


def _test_on_gpu() -> int:
    """The GPU's own tests, and the authors' numbers. Few kernels are large, so processes can share the device."""
    files = [f"tests/test_{name}.py" for name in ("gpu", "parity")]
    tests = [*files, "tests/test_craft.py::test_follow_code_gives_the_released_numbers"]
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(min(os.cpu_count() or 1, 8)), *tests]
    return subprocess.call(command, cwd=Path(__file__).parents[1], env=os.environ | {"M3PL_TEST_GPU": "1"})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)} (default: all but the last)")
    parser.add_argument("--device", help="default: the best one present")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        raise unknown_name("table", min(unknown), TABLES)
    device, failed = choose_device(arguments.device), 0
    name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        if not arguments.tables:
            failed = _test_on_gpu()
    keep_freed_memory()
    peak = peak_flops(device, torch.float32) / 1e9
    print(f"{name}; PyTorch {torch.__version__}; float32 products peak at {peak:,.0f} GFLOP/s", flush=True)
    for table in [TABLES[name] for name in arguments.tables] or USUAL:
        header, *rows = table(device)
        print(f"\n{tabulate(rows, header, 'github', disable_numparse=True)}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    with reported():
        main()
