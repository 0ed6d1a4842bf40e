"""Train or evaluate one method. The same as `python train.py`."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from typing import Any

from m3pl.api.request import RunRequest
from m3pl.cli.arguments import add_imports
from m3pl.cli.process import Parser

# Each of these flags sets one config key.
FLAGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "--trainer": ("TRAINER.NAME", "the method; see `m3pl list`", {}),
    "--data": ("DATASET.PATH", "your own images: class folders, train/val/test folders, or a table", {}),
    "--path-column": ("DATASET.PATH_COLUMN", "the title of the table's column of images, if it is not found", {}),
    "--label-column": ("DATASET.LABEL_COLUMN", "the same for the labels", {}),
    "--split-column": ("DATASET.SPLIT_COLUMN", "the same for the split, or none", {}),
    "--image-folder": ("DATASET.IMAGE_FOLDER", "where the table's images are (default: in or below its folder)", {}),
    "--classnames": ("DATASET.CLASSNAMES", "file that maps folder names to readable class names", {}),
    "--skip-unreadable": ("DATASET.SKIP_UNREADABLE", "leave out images that cannot be read", {"action": "store_true"}),
    "--root": ("DATASET.ROOT", "folder of the benchmarks (default: $DATA, else ./data)", {}),
    "--shots-file": ("DATASET.SHOTS_FILE", "train on the images in another run's shots.json", {}),
    "--backbone": (
        "MODEL.BACKBONE.NAME",
        "ViT-B/16, siglip, pocket, hf-hub:REPO, an open_clip MODEL:TAG, a file or a folder",
        {},
    ),
    "--output-dir": ("OUTPUT_DIR", "the run's folder (default: ./output)", {}),
    "--resume": ("RESUME", "resume from this folder instead of the output folder", {}),
    "--seed": ("SEED", "without it, one is drawn and recorded", {"type": int}),
    "--transforms": ("INPUT.TRANSFORMS", "augmentation", {"nargs": "+"}),
    "--head": ("MODEL.HEAD.NAME", "Dassl's; unused here", {}),
    "--source-domains": ("DATASET.SOURCE_DOMAINS", "Dassl's; unused here", {"nargs": "+"}),
    "--target-domains": ("DATASET.TARGET_DOMAINS", "Dassl's; unused here", {"nargs": "+"}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, (_, text, options) in FLAGS.items():
        parser.add_argument(flag, help=text, default=None, **options)
    parser.add_argument("--dataset-config-file", default="", help="such as configs/datasets/dtd.yaml")
    parser.add_argument("--config-file", default="", help="a recipe; without it, the trainer uses its own")
    parser.add_argument("--eval-only", action="store_true", help="evaluate the model in --model-dir")
    parser.add_argument("--model-dir", default="", help="a run's folder or a checkpoint file, ours or the lineage's")
    parser.add_argument("--load-epoch", type=int, help="default: the best model if one was kept, else the last")
    parser.add_argument("--no-train", action="store_true", help="check and build everything, then stop")
    parser.add_argument("--engine", choices=["builtin", "dassl"], default="builtin", help="whose training loop to use")
    parser.add_argument(
        "opts", nargs=argparse.REMAINDER, help="KEY VALUE pairs, which outrank all else; they come last"
    )


def parse(words: Sequence[str]) -> RunRequest:
    parser = Parser(prog="m3pl train")
    add_imports(parser)
    add_arguments(parser)
    return to_request(parser.parse_args(words))


def to_request(arguments: argparse.Namespace) -> RunRequest:
    from m3pl.config.parsing import pair_up

    values = {key: getattr(arguments, flag[2:].replace("-", "_")) for flag, (key, _, _) in FLAGS.items()}
    return RunRequest(
        arguments.dataset_config_file,
        arguments.config_file,
        {key: value for key, value in values.items() if value not in (None, "")},
        pair_up(arguments.opts),
        eval_only=arguments.eval_only,
        model=arguments.model_dir,
        epoch=arguments.load_epoch,
        no_train=arguments.no_train,
        engine=arguments.engine,
        imports=tuple(arguments.imports),
    )


def command_line(request: RunRequest) -> str:
    """For people to read and to paste."""
    flags = {flag: request.settings.get(key) for flag, (key, _, _) in FLAGS.items()}
    flags |= {"--dataset-config-file": request.dataset_file, "--config-file": request.recipe_file}
    flags |= {"--eval-only": request.eval_only, "--model-dir": request.model, "--load-epoch": request.epoch}
    flags |= {"--no-train": request.no_train, "--engine": None if request.engine == "builtin" else request.engine}
    words = [word for module in request.imports for word in ("--import", module)]
    for flag, value in sorted(
        flags.items(), key=lambda item: not isinstance(item[1], list)
    ):  # a list takes all after it
        if value is True:
            words.append(flag)
        elif value is not False and value not in (None, ""):
            words += [flag, *map(str, value if isinstance(value, list) else [value])]
    pairs = [str(word) for pair in request.overrides.items() for word in pair]
    return shlex.join(["m3pl", "train", *words, *pairs])


def run(arguments: argparse.Namespace) -> None:
    from m3pl.api.train import train

    train(to_request(arguments))
