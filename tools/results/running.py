"""Carry out one seed of an experiment through the shipped scripts, going on from what results/ holds of it."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from clip_patch.errors import InputError
from m3pl.runs.files import RESULTS_FILE
from m3pl.support.devices import cpu_has_bfloat16
from tools.results.experiments import Experiment
from tools.results.storing import store_run


def is_finished(experiment: Experiment, run: Path) -> bool:
    return all((run / test / RESULTS_FILE).exists() for test in ("", *experiment.later_tests))


def run_seed(experiment: Experiment, seed: int, results: Path, work: Path, options: Sequence[str] = ()) -> None:
    """The run lives in ``work``. However it ends, what it has reached is copied to ``results``."""
    stored = results / experiment.folder(seed)
    run = work / experiment.folder(seed)
    if is_finished(experiment, stored):
        return
    if experiment.needs_cpu_bfloat16 and not cpu_has_bfloat16():
        print(f"Skipped {experiment.title}, because this CPU has no bfloat16", flush=True)
        return
    if stored.exists() and not run.exists():
        shutil.copytree(stored, run)
    try:
        if not (run / RESULTS_FILE).exists():
            _call([*experiment.train_command(seed, run), *options])
        for classes in experiment.later_tests:
            if not (run / classes / RESULTS_FILE).exists():
                _call([*experiment.test_command(seed, run, classes), *options])
    finally:
        if store_run(run, stored, is_finished=is_finished(experiment, run)):
            print(f"Stored {stored}", flush=True)


def _call(command: Sequence[str]) -> None:
    """A signal is passed on once, and the script is given the time to save."""
    with subprocess.Popen(command, start_new_session=True) as script:
        try:
            script.wait()
        except KeyboardInterrupt:
            script.terminate()
            script.wait()
            raise
    if script.returncode:
        raise InputError(f"{command[1]} failed. Mend the fault that it names above, and give this command again.")
