"""List the trainers with their uses and costs, or the data sets, backbones or recipes."""

from __future__ import annotations

import argparse

KINDS = ("trainers", "datasets", "backbones", "recipes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=KINDS, help="default: all but the recipes")


def run(arguments: argparse.Namespace) -> None:
    from tabulate import tabulate

    from clip_patch.weights.sources import NAMES
    from m3pl.data.dataset import DATASETS
    from m3pl.methods.registry import METHODS
    from m3pl.support.installation import CONFIGS

    kinds = METHODS.all().items()
    purposes = {name: kind.added[0].purpose if kind.added else kind.method.purpose for name, kind in kinds}
    trainers = [(name, use, use and f"Cost: {METHODS.get(name).method.cost()}") for name, use in purposes.items()]
    lines = {
        "trainers": [
            *tabulate(trainers, tablefmt="plain").splitlines(),
            *(
                f"{name}, with {selector.key} {' | '.join(selector.choices)}"
                for name, selector in METHODS.selectors.items()
            ),
        ],
        "datasets": [f"{dataset.config:20}{name}" for name, dataset in DATASETS.all().items()],
        "backbones": [
            *NAMES,
            "MODEL:TAG or MODEL:FILE, for an open_clip model",
            "hf-hub:ORG/REPO",
            "a weights file or folder",
        ],
        "recipes": [
            f"configs/{path.relative_to(CONFIGS).as_posix()}" for path in sorted(CONFIGS.glob("trainers/*/*.yaml"))
        ],
    }
    for kind in [arguments.kind] if arguments.kind else KINDS[:-1]:
        print("\n  ".join([f"{kind}:", *lines[kind]]))
