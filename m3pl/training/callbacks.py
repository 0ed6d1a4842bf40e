"""Those who listen to a run: TensorBoard, Weights & Biases, MLflow, and the user's own."""

from __future__ import annotations

import importlib
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from clip_patch.errors import InputError, first_line, unknown_name
from m3pl.runs.files import TENSORBOARD_FOLDER
from m3pl.runs.folder import earlier_results
from m3pl.support.storage import write_atomically


class Callback:
    """Override what you need. Under torchrun, only the first process calls it."""

    def on_start(self, folder: Path, config: Mapping[str, Any]) -> None:
        """Before any step, also when a run resumes. ``config`` goes by key, such as ``"OPTIM.LR"``."""

    def on_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Such as ``train/loss``, ``train/lr`` and ``val/accuracy``, after ``step`` steps of the run."""

    def on_end(self, results: Mapping[str, Any] | None) -> None:
        """The content of results.json, or nothing if there was no test. None if the run failed or was stopped."""


@contextmanager
def told_of_run(callbacks: Sequence[Callback], folder: Path, config: Mapping[str, Any]) -> Iterator[None]:
    outcome: list[Mapping[str, Any]] = []

    def end(callback: Callback) -> None:
        callback.on_end(outcome[0] if outcome else None)

    with ExitStack() as stack:
        for callback in callbacks:
            callback.on_start(folder, config)
            stack.callback(partial(end, callback))
        yield
        outcome.append(earlier_results(folder) if callbacks else {})


class TensorBoard(Callback):
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / TENSORBOARD_FOLDER)

    def on_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases(Callback):
    def __init__(self) -> None:
        self._wandb = _client("wandb")

    def on_start(self, folder: Path, config: Mapping[str, Any]) -> None:
        if not (id_file := folder / "wandb_run.txt").exists():
            write_atomically(id_file, secrets.token_hex(8))
        project = os.environ.get("WANDB_PROJECT", "m3pl")
        try:
            self._run = self._wandb.init(
                project=project, name=_name(config), dir=folder, config=dict(config), id=id_file.read_text(),
                resume="allow",
            )  # fmt: skip
        except self._wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._run.define_metric("*", step_metric="step")  # its own counter refuses the steps that a resumed run repeats

    def on_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self._run.log({**metrics, "step": step})

    def on_end(self, results: Mapping[str, Any] | None) -> None:
        self._run.summary.update(_figures(results))
        self._run.finish(exit_code=int(results is None))


class MLflow(Callback):
    def __init__(self) -> None:
        self._mlflow = _client("mlflow")

    def on_start(self, folder: Path, config: Mapping[str, Any]) -> None:
        id_file, mlflow = folder / "mlflow_run.txt", self._mlflow
        try:
            if id_file.exists():
                mlflow.start_run(run_id=id_file.read_text())
                return
            mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "m3pl"))
            write_atomically(id_file, mlflow.start_run(run_name=_name(config)).info.run_id)
            mlflow.log_params(dict(config))
        except mlflow.MlflowException as error:
            raise InputError(f"MLflow did not start ({first_line(error)}). Check MLFLOW_TRACKING_URI.") from None

    def on_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self._mlflow.log_metrics(dict(metrics), step)

    def on_end(self, results: Mapping[str, Any] | None) -> None:
        self._mlflow.log_metrics(_figures(results))
        self._mlflow.end_run("FAILED" if results is None else "FINISHED")


LOGGERS = {"wandb": WeightsAndBiases, "mlflow": MLflow}


def named_callbacks(names: Sequence[str]) -> list[Callback]:
    if unknown := [name for name in names if name not in LOGGERS]:
        raise unknown_name("entry of TRAIN.LOGGERS", unknown[0], LOGGERS, "For both, write [wandb,mlflow].")
    return [LOGGERS[name]() for name in dict.fromkeys(names)]


def _client(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"TRAIN.LOGGERS names {name}, which is not installed: pip install {name}") from None


def _name(config: Mapping[str, Any]) -> str:
    data = Path(config["DATASET.PATH"]).name or config["DATASET.NAME"]
    return f"{config['TRAINER.NAME']} {data} {config['DATASET.SUBSAMPLE_CLASSES']} seed {config['SEED']}"


def _figures(results: Mapping[str, Any] | None) -> dict[str, float]:
    return {f"results/{key}": value for key, value in (results or {}).items() if type(value) in (int, float)}
