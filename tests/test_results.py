"""The runs under results/ are whole, and the manual's tables are printed from them."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import m3pl
from m3pl.cli import script
from m3pl.cli.process import messages_on
from m3pl.evaluation.open_world import AUROC, OPENWORLD_AUC
from m3pl.runs import store
from m3pl.training import periodic
from tests.helpers import assert_identical, at_step, interrupt, learnt, results
from tools.results import running
from tools.results.experiments import ALL, EXPERIMENTS, NEW, RESULTS, Experiment
from tools.results.tables import (
    MARKED_TABLE,
    PAGES,
    TABLES,
    base_to_new,
    class_bias,
    pairs,
    precision,
    with_current_tables,
)

LOCAL_PATH = re.compile(rb"""(?:^|[\s"',:])(?:/(?:home|root|work|tmp|Users|mnt|private)/|[A-Z]:\\\\?\w)""")
FINISHED = [(experiment, run) for experiment in EXPERIMENTS for run in base_to_new.finished_runs(experiment)]


def predictions(test):
    with (test / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


def files_with_local_paths(folder):
    def text(path):
        content = path.read_bytes()
        return content[8 : 8 + int.from_bytes(content[:8], "little")] if path.suffix == ".safetensors" else content

    readable = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".npz", ".gz"))
    return [path for path in readable if LOCAL_PATH.search(text(path))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_tables_are_those_of_the_stored_runs(page):
    text = page.read_text()
    assert text == with_current_tables(text), "run: python -m tools.results tables --write"


def test_every_table_stands_in_the_manual_once():
    shown = [name for page in PAGES for name, _ in MARKED_TABLE.findall(page.read_text())]
    assert sorted(shown) == sorted(TABLES)


def test_the_stored_runs_name_no_local_path_and_hold_no_image():
    assert files_with_local_paths(RESULTS) == []
    assert not [path for path in RESULTS.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")]


@pytest.mark.parametrize(("experiment", "run"), FINISHED, ids=[str(run.relative_to(RESULTS)) for _, run in FINISHED])
def test_a_stored_runs_files_agree_with_one_another(experiment, run):
    for half in ("", *experiment.later_tests):
        if half == ALL and not (run / half).exists():  # that test comes last, and only its own table waits for it
            continue
        rows = predictions(run / half)
        recorded = results(run / half)
        logits = load_file(run / half / "logits.safetensors")["logits"]
        assert logits.mean(1).argmax(1).tolist() == [int(row["prediction_label"]) for row in rows]
        assert recorded["accuracy"] == pytest.approx(base_to_new.accuracy(base_to_new.read_hits(run / half)))
        assert recorded["trained_on"] == recorded["chosen_on"] == 0
        zero_shot = RESULTS / replace(experiment, method="zero-shot").folder(1) / half
        assert recorded["tested_on"]["sha256"] == results(zero_shot)["tested_on"]["sha256"]
        if store.saved_in_run(run):
            assert recorded["model_sha256"] == store.read_checkpoint(run).sha256


def test_a_table_counts_the_predictions_of_finished_seeds(monkeypatch):
    def write(test, right_by_class, steps, **more):
        test.mkdir(parents=True)
        rows = ["truth,truth_label,prediction_label"]
        for label, (name, right) in enumerate(right_by_class.items()):
            rows += [f"{name},{label},{label if image < right else 1 - label}" for image in range(10)]
        (test / "predictions.csv").write_text("\n".join(rows))
        precision = {"training_steps": steps, "test": "float32"}
        (test / "results.json").write_text(json.dumps({"precision": precision, **more}))

    experiment = Experiment("ours", "Ours", "train.sh", "test.sh")
    first, second, unfinished = (Path(experiment.folder(seed)) for seed in experiment.seeds)
    write(first, {"Forest": 10, "Pasture Land": 8}, {"float32": 10})
    write(first / NEW, {"River": 2, "Sea or Lake": 10}, {})
    write(second, {"Forest": 8, "Pasture Land": 6}, {"float32": 5, "bfloat16": 5})
    write(second / NEW, {"River": 2, "Sea or Lake": 10}, {})
    for run, auroc in ((first, 70), (second, 80)):
        write(run / ALL, {"Forest": 9, "River": 2}, {}, open_world={AUROC: auroc, OPENWORLD_AUC: 40})
    write(unfinished, {"Forest": 0, "Pasture Land": 0}, {})
    monkeypatch.setattr(base_to_new, "RESULTS", Path())
    monkeypatch.setattr(base_to_new, "EXPERIMENTS", [experiment])
    row = "| Ours | 2 of 3 | 80.0 ± 10.0 | 60.0 ± 0.0 | 68.6 | 8.8 / 10.1 | – | 75% float32, 25% bfloat16 |"
    assert base_to_new.all_methods().endswith(row)
    assert "| **All base classes, weighted** | 82.0 |" in base_to_new.by_class()  # (90 · 900 + 70 · 600) / 1500
    assert base_to_new.open_world().endswith("| Ours | 55.0 ± 0.0 | 75.0 ± 5.0 | 40.0 ± 0.0 |")


def test_fewer_pairs_are_scored_over_every_subset():
    logits = torch.tensor([[[3.0, 0], [0, 1], [0, 1]]])  # one image of class 0, which only the first pair gets right
    save_file({"logits": logits}, "logits.safetensors")
    Path("predictions.csv").write_text("truth_label\n0\n")
    test = pairs.PairLogits(Path())
    assert [test.mean_over_subsets(size) for size in (1, 2, 3)] == pytest.approx([100 / 3, 200 / 3, 100])


def test_centring_removes_a_constant_bias_and_no_other_mistake():
    margins = torch.tensor([2.0, 1, -1, -2])  # for class 0, so the third image is a true mistake
    biased = torch.stack([margins, torch.full((4,), 5.0)], dim=1)
    save_file({"logits": biased[:, None]}, "logits.safetensors")
    Path("predictions.csv").write_text("truth_label\n0\n0\n0\n1\n")
    test = pairs.PairLogits(Path())
    assert (test.accuracy([0]), class_bias.centred_accuracy(test)) == (25, 75)


def test_an_epochs_loss_counts_a_repeated_step_once_and_needs_every_step():
    steps = [(1, 1, 4), (1, 2, 9), (1, 2, 2), (2, 1, 1)]
    lines = (f"epoch [{epoch}/2] batch [{step}/2] time 1 (1) loss {loss} (7) ce 0" for epoch, step, loss in steps)
    Path("log.txt").write_text("\n".join(lines))
    assert precision.epoch_losses(Path("log.txt")) == [3]


def test_the_bfloat16_run_is_left_alone_on_a_cpu_without_it(monkeypatch, capsys):
    (experiment,) = (experiment for experiment in EXPERIMENTS if experiment.needs_cpu_bfloat16)
    monkeypatch.setattr(running, "cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr(running, "_call", pytest.fail)
    running.run_seed(experiment, 1, Path("results"), Path("work"))
    assert "no bfloat16" in capsys.readouterr().out


def call_in_this_process(command):
    """Do what the script would, without the time that a new Python takes to start."""
    trainer, action, usage = re.search(r'cli\.script (\S+) (\S+) "(.*?)"', Path(command[1]).read_text()).groups()
    with messages_on(None):
        script.main([trainer, action, usage, *command[2:]])


def test_a_run_goes_on_from_its_stored_state_alone(monkeypatch):
    settings = ("OPTIM.MAX_EPOCH", "2", "TRAINER.M3PL.N_PROMPTS", "2", "DATASET.NUM_SHOTS", "7")
    (experiment,) = (experiment for experiment in EXPERIMENTS if experiment.method == "m3pl")
    experiment = replace(
        experiment, settings=settings, backbone="pocket", dataset="pocket_fashion", base_test_shots=2, new_test_shots=3
    )
    whole, stored = (Path(name) / experiment.folder(1) for name in ("whole", "results"))
    monkeypatch.setattr(running, "_call", call_in_this_process)
    monkeypatch.setattr(periodic, "SECONDS_BETWEEN_SAVES", 0)
    running.run_seed(experiment, 1, Path("whole"), Path("work").absolute())
    shutil.rmtree("work")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 3, interrupt)
        running.run_seed(experiment, 1, Path("results"), Path("work").absolute())
    assert [path.name for path in stored.rglob("*.safetensors")] == ["model-1+1.safetensors"]
    assert files_with_local_paths(Path("work")) and not files_with_local_paths(Path("results"))

    running.run_seed(experiment, 1, Path("results"), Path("other machine").absolute())
    assert "Resuming after step 1 of epoch 2" in (stored / "log.txt").read_text()
    assert_identical(learnt(stored), learnt(whole))
    assert predictions(stored / NEW) == predictions(whole / NEW) and len(predictions(stored / NEW)) == 15
    assert len(predictions(stored / ALL)) == 20 and AUROC in results(stored / ALL)["open_world"]
    assert not files_with_local_paths(Path("results"))
    assert len(m3pl.load(stored).classnames) == 5
