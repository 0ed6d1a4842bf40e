"""Run a whole protocol over trainers, data sets and seeds. Finished runs are skipped, broken ones resumed."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clip_patch.errors import InputError, unknown_name
from m3pl.api.request import RunRequest
from m3pl.cli.arguments import add_root, counts, listed
from m3pl.cli.process import set_up_worker
from m3pl.cli.train import command_line
from m3pl.config.protocols import ABLATION, PROTOCOLS

if TYPE_CHECKING:
    from m3pl.experiments.runs import Run

_SPELLINGS = {"base_to_new": "base2new", "domain_generalisation": "domain_generalization"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("protocol", help=", ".join(PROTOCOLS))
    parser.add_argument("--suite", default="paper", choices=["paper", "pocket"], help="pocket runs offline")
    parser.add_argument("--trainers", nargs="+", metavar="NAME", help="or all (default: zero-shot and M3PL)")
    parser.add_argument("--datasets", nargs="+", metavar="NAME", help="default: the suite's; for transfer, the targets")
    parser.add_argument("--presets", nargs="+", metavar="NAME", help="for ablation, such as components (default: all)")
    parser.add_argument("--source", default="", help="the data set that a transfer protocol trains on")
    parser.add_argument("--seeds", nargs="+", default=["1,2,3"], metavar="N", help="default: 1 2 3")
    parser.add_argument("--shots", nargs="+", metavar="N", help="default: 16; for few_shot, 1 2 4 8 16")
    parser.add_argument("--recipe", default="", help="a recipe's name or file, instead of the published one")
    add_root(parser)
    parser.add_argument("--output-dir", type=Path, default=Path("output"), help="default: ./output")
    parser.add_argument("--dry-run", action="store_true", help="show the plan and what data is missing")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--devices", nargs="+", metavar="DEVICE", help="one run at a time on each: 0,1,2,3 or cpu,cpu")
    where.add_argument("--slurm", nargs="?", const="slurm", choices=["slurm", "local"], help="submit through submitit")
    parser.add_argument(
        "--slurm-option", action="append", default=[], metavar="KEY=VALUE", help="such as slurm_partition=gpu"
    )
    parser.add_argument("--backbone", help="instead of the recipes' own")
    parser.add_argument(
        "--opts", nargs=argparse.REMAINDER, default=[], help="KEY VALUE pairs for every run; they come last"
    )


def run(arguments: argparse.Namespace) -> None:
    from m3pl.experiments import sweep

    chains = _plan(arguments)
    if arguments.dry_run:
        _show([run for chain in chains for run in chain], arguments.root)
        return
    if arguments.slurm:
        failures = sweep.run_as_jobs(
            chains,
            arguments.slurm,
            _slurm_settings(arguments.slurm_option),
            arguments.output_dir / ".slurm",
            set_up_worker,
        )
    elif arguments.devices:
        failures = sweep.run_on_devices(chains, listed(arguments.devices), set_up_worker)
    else:
        failures = sweep.run_here(chains)
    # What a refused run's folder holds is of other settings than those asked for.
    own = [run for chain in chains for run in chain if run.folder not in failures or not run.has_result]
    _summarise(own, counts(arguments.seeds, "--seeds", 0))
    if failures:
        lines = "".join(f"\n  {folder}: {cause}" for folder, cause in failures.items())
        raise InputError(f"{len(failures)} runs failed. The same command tries them again.{lines}")


def _plan(arguments: argparse.Namespace) -> list[list[Run]]:
    from m3pl.api.plugins import schema_for
    from m3pl.config.parsing import pair_up, read_overrides
    from m3pl.experiments.ablation import ablation_chains
    from m3pl.experiments.study import Study
    from m3pl.methods.registry import METHODS

    name = arguments.protocol.replace("-", "_")
    if (protocol := PROTOCOLS.get(_SPELLINGS.get(name, name))) is None:
        raise unknown_name("protocol", arguments.protocol, PROTOCOLS)
    methods = METHODS.all()
    trainers = listed(arguments.trainers) or [METHODS.zero_shot(), METHODS.default()]
    given = {"DATASET.ROOT": arguments.root, "MODEL.BACKBONE.NAME": arguments.backbone}
    settings = {key: value for key, value in given.items() if value}
    asked = RunRequest(settings=settings, overrides=pair_up(arguments.opts), imports=tuple(arguments.imports))
    read_overrides(asked.overrides, schema_for(asked))  # a misspelt key would fail every run
    study = Study(
        protocol,
        arguments.suite,
        list(methods) if trainers == ["all"] else trainers,
        counts(arguments.seeds, "--seeds", 0),
        arguments.output_dir,
        listed(arguments.datasets),
        counts(arguments.shots, "--shots", 1),
        arguments.source,
        arguments.recipe,
        asked,
    )
    if protocol is ABLATION and arguments.trainers:
        raise InputError("The ablations choose their own trainers. Choose among them with --presets.")
    if protocol is not ABLATION and arguments.presets:
        raise InputError("--presets goes with `m3pl reproduce ablation`.")
    return ablation_chains(study, listed(arguments.presets)) if protocol is ABLATION else study.chains()


def _show(runs: list[Run], root: str) -> None:
    from m3pl.data.dataset import dataset_by_config
    from m3pl.runs.files import CONFIG_FILE

    for run in runs:
        state = "finished" if run.has_result else "to resume" if (run.folder / CONFIG_FILE).exists() else "to run"
        print(f"# {state}\n{command_line(run.request())}")
    print(f"# {len(runs)} runs, of which {sum(run.has_result for run in runs)} are finished")
    for name in dict.fromkeys(run.location.dataset for run in runs):
        try:
            dataset_by_config(name)(root).read()
        except InputError as error:
            print(f"# {error}")


def _summarise(runs: list[Run], seeds: list[int]) -> None:
    from m3pl.reports.ablation import all_tables
    from m3pl.reports.finding import find_records
    from m3pl.reports.render import render

    records, notes = find_records([run.folder for run in runs if run.folder.exists()])
    if any(record.accuracy is not None for record in records):
        print("\n" + render(all_tables(records, seeds), notes, "text"))


def _slurm_settings(options: list[str]) -> dict[str, Any]:
    if bad := [option for option in options if "=" not in option]:
        raise InputError(f"--slurm-option takes KEY=VALUE, and '{bad[0]}' has no '='.")
    pairs = (option.split("=", 1) for option in options)
    return {key: int(value) if value.isdecimal() else value for key, value in pairs}
