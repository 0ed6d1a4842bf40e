"""Turn the runs in some folders, ours or the lineage's, into the paper's tables."""

from __future__ import annotations

import argparse
from pathlib import Path

from clip_patch.errors import InputError
from m3pl.cli.arguments import counts
from m3pl.config.protocols import PROTOCOLS

FORMATS = {".txt": "text", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("output")], help="default: ./output")
    parser.add_argument("--format", choices=list(FORMATS.values()), help="default: by the output's name, else text")
    parser.add_argument("--output", "-o", type=Path, help="a file to write, instead of printing")
    parser.add_argument("--protocol", choices=list(PROTOCOLS), help="only this table")
    parser.add_argument("--seeds", nargs="+", metavar="N", help="the seeds to expect (default: all that occur)")


def run(arguments: argparse.Namespace) -> None:
    from m3pl.reports.ablation import all_tables
    from m3pl.reports.finding import find_records
    from m3pl.reports.render import render
    from m3pl.support.logs import listing
    from m3pl.support.storage import write_atomically

    records, notes = find_records(arguments.folders)
    tables = all_tables(records, counts(arguments.seeds, "--seeds", 0))
    tables = [table for table in tables if arguments.protocol in (None, table.protocol.name)]
    if not tables:
        found = " ".join(notes[:1])
        raise InputError(
            f"No runs to report in {listing(arguments.folders)}. Train first, or give another folder. {found}".strip()
        )
    form = arguments.format or FORMATS.get(arguments.output.suffix if arguments.output else "", "text")
    text = render(tables, notes, form)
    if arguments.output:
        write_atomically(arguments.output, text)
    print(f"Wrote {arguments.output}\n" if arguments.output else text, end="")
