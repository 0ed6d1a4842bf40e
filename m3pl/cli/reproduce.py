"""Run a whole protocol over trainers, data sets and seeds. Finished runs are skipped, broken ones resumed."""

from __future__ import annotations

import argparse

from clip_patch.errors import InputError
from m3pl.cli import studies
from m3pl.cli.arguments import listed
from m3pl.config.protocols import ABLATION, PROTOCOLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("protocol", help=", ".join(PROTOCOLS))
    parser.add_argument("--presets", nargs="+", metavar="NAME", help="for ablation, such as components (default: all)")
    studies.add_study_arguments(parser, "output", "16; for few_shot, 1 2 4 8 16")


def run(arguments: argparse.Namespace) -> None:
    from m3pl.experiments.ablation import ablation_chains

    study = studies.study_of(arguments)
    if study.protocol is ABLATION and arguments.trainers:
        raise InputError("The ablations choose their own trainers. Choose among them with --presets.")
    if study.protocol is not ABLATION and arguments.presets:
        raise InputError("--presets goes with `m3pl reproduce ablation`.")
    chains = ablation_chains(study, listed(arguments.presets)) if study.protocol is ABLATION else study.chains()
    if arguments.dry_run:
        studies.show(chains, arguments.root)
    else:
        studies.carry_out(arguments, chains)
