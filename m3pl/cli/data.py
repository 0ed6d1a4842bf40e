"""Download and arrange benchmarks, or check the ones that you have."""

from __future__ import annotations

import argparse
from pathlib import Path

from clip_patch.errors import InputError
from m3pl.cli.arguments import add_root, listed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["prepare", "check"])
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as dtd, or all; check defaults to all")
    add_root(parser)
    parser.add_argument("--archives", type=Path, help="a folder with archives that you fetched yourself")


def run(arguments: argparse.Namespace) -> None:
    from m3pl.data.dataset import DATASETS, dataset_by_config
    from m3pl.data.prepare import check, prepare
    from m3pl.support.logs import listing

    names = listed(arguments.names)
    if not names and arguments.action == "prepare":
        raise InputError("Name the data sets to prepare, or say all. `m3pl list datasets` shows them.")
    if arguments.archives and not arguments.archives.is_dir():
        raise InputError(f"--archives {arguments.archives} is not a folder. Give the folder that holds the archives.")
    everything = not names or "all" in names
    kinds = (
        [kind for kind in DATASETS.all().values() if kind.downloads]
        if everything
        else [dataset_by_config(name) for name in names]
    )
    failed = []
    for dataset in (kind(arguments.root) for kind in kinds):
        faults = check(dataset)
        if faults and arguments.action == "prepare":
            try:
                prepare(dataset, arguments.archives)
                faults = check(dataset)
            except InputError as error:
                faults = str(error).splitlines()
        print("\n  ".join([f"{dataset.config}: {'not ready' if faults else f'ready in {dataset.directory}'}", *faults]))
        failed += [dataset.config] * bool(faults)
    if failed:
        raise InputError(f"Not ready: {listing(failed, 15)}. The lines above say why.")
