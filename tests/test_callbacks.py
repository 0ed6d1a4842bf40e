"""Callbacks, and the two loggers on their real clients, offline."""

import sqlite3
import sys
from pathlib import Path

import pytest

import m3pl
from m3pl.cli.train import parse
from tests.helpers import FASHION, RESOURCES, at_step, in_one_process, interrupt, refusal, results, words

RUN = f"--trainer CoOp {FASHION} --seed 1 DATASET.NUM_SHOTS 2 DATASET.TEST_SHOTS 2 OPTIM.MAX_EPOCH 3"


class Listener(m3pl.Callback):
    def __init__(self):
        self.starts, self.metrics, self.ends = [], [], []

    def on_start(self, folder, config):
        self.starts.append((folder, config["OPTIM.MAX_EPOCH"]))

    def on_metrics(self, metrics, step):
        self.metrics += [(name, step) for name in metrics]

    def on_end(self, results):
        self.ends.append(results)


def test_a_callback_hears_of_a_stopped_run_and_of_its_resumption(monkeypatch):
    listener, request = Listener(), parse(words([RUN]))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 2, interrupt)
        m3pl.train(request, resources=RESOURCES, callbacks=[listener])
    m3pl.train(request, resources=RESOURCES, callbacks=[listener])
    assert [(folder.name, epochs) for folder, epochs in listener.starts] == [("output", 3)] * 2
    assert [step for name, step in listener.metrics if name == "train/loss"] == [1, 2, 3]
    assert listener.metrics[-1] == ("test/accuracy", 3) and listener.ends == [None, results("output")]


def test_wandb_and_mlflow_record_the_run(tmp_path):
    store = f"sqlite:///{tmp_path}/mlflow.db"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    in_one_process(f"train {RUN} TRAIN.LOGGERS [wandb,mlflow]", MLFLOW_TRACKING_URI=store, **offline)
    (record,) = Path("output/wandb").glob(f"offline-run-*/run-{Path('output/wandb_run.txt').read_text()}.wandb")
    assert all(word in record.read_bytes() for word in (b"train/loss", b"results/accuracy", b"OPTIM.MAX_EPOCH"))

    with sqlite3.connect(tmp_path / "mlflow.db") as database:
        assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
        assert database.execute("select value from params where key = 'OPTIM.MAX_EPOCH'").fetchall() == [("3",)]
        metrics = database.execute("select key, step, value from metrics").fetchall()
    assert sorted(step for key, step, _ in metrics if key == "train/loss") == [1, 2, 3]
    assert ("results/accuracy", 0, results("output")["accuracy"]) in metrics


def test_a_logger_that_is_unknown_or_missing_is_refused(monkeypatch):
    assert "Did you mean 'wandb'" in refusal(f"train {RUN} TRAIN.LOGGERS wanb")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "pip install mlflow" in refusal(f"train {RUN} TRAIN.LOGGERS mlflow")
