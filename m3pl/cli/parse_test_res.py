"""The lineage's parse_test_res.py: the mean and spread of a figure over the seed folders of an experiment."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from clip_patch.errors import InputError, refuse_lfs_pointer
from m3pl.cli.process import Parser, reported
from m3pl.runs.lineage_logs import FINISH_MARKS, RESULT_MARKS, logged_value, newest_log


def main(words: Sequence[str] | None = None) -> None:
    parser = Parser(prog="parse_test_res.py", description=__doc__)
    parser.add_argument("directory", type=Path, help="holds a folder with a log.txt for each seed")
    parser.add_argument("--test-log", action="store_true", help="the logs are of evaluations, without training")
    parser.add_argument("--ci95", action="store_true", help="give the 95%% confidence interval, not the deviation")
    parser.add_argument("--multi-exp", action="store_true", help="the directory holds several experiments")
    parser.add_argument("--keyword", default="accuracy", help="the figure to read")
    parser.add_argument("--multi", action="store_true", help="read each prompt pair's accuracy, and their combinations")
    parser.add_argument("--n_prompts", type=int, default=4, help="how many pairs, with --multi")
    with reported():
        arguments = parser.parse_args(words)
        if not arguments.multi_exp:
            _summarise(arguments.directory, arguments)
            return
        means = defaultdict(list)
        for experiment in _folders(arguments.directory):
            for keyword, mean in _summarise(experiment, arguments).items():
                means[keyword].append(mean)
        print("Average performance")
        for keyword, values in means.items():
            print(f"* {keyword}: {statistics.fmean(values):.2f}%")


def _folders(directory: Path) -> list[Path]:
    folders = (
        [path for path in sorted(directory.iterdir()) if path.is_dir() and path.name[0] != "."]
        if directory.is_dir()
        else []
    )
    if not folders:
        raise InputError(f"{directory} holds no folders. Give the folder that holds seed1, seed2 and so on.")
    return folders


def _summarise(directory: Path, arguments: argparse.Namespace) -> dict[str, float]:
    keywords = [arguments.keyword]
    if arguments.multi:
        rules = ["avg", "min_entropy", "max_confidence", *(f"prompt_{pair}" for pair in range(arguments.n_prompts))]
        keywords = [f"{arguments.keyword}_{rule}" for rule in rules]
    marks = RESULT_MARKS if arguments.test_log else FINISH_MARKS
    logs = [newest_log(folder) for folder in _folders(directory)]
    print(f"Parsing files in {directory}")
    found = defaultdict(list)
    for log in logs:
        if log.is_file():
            refuse_lfs_pointer(log)
        values = {keyword: value for keyword in keywords if (value := logged_value(log, keyword, marks)) is not None}
        if not values:
            print(f"Warning: {log} has no result, and is left out.", file=sys.stderr)
            continue
        print(f"file: {log}. " + "".join(f"{keyword}: {value:.2f}%. " for keyword, value in values.items()))
        for keyword, value in values.items():
            found[keyword].append(value)
    if not found:
        raise InputError(f"No log in {directory} has '* {keywords[0]}'. For evaluation runs, pass --test-log.")
    print(f"===\nSummary of directory: {directory}")
    for keyword, numbers in found.items():
        spread = statistics.pstdev(numbers) * (1.96 / len(numbers) ** 0.5 if arguments.ci95 else 1)
        print(f"* {keyword}: {statistics.fmean(numbers):.2f}% +- {spread:.2f}%")
    print("===")
    return {keyword: statistics.fmean(numbers) for keyword, numbers in found.items()}
