"""`m3pl distill`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import m3pl
from benchmarks import tradeoff_costs, tradeoff_report, tradeoffs
from benchmarks.tradeoff_figures import EACH_PAIR, Variant, gather_figures
from m3pl.api.request import RunRequest
from m3pl.config.protocols import BASE2NEW
from m3pl.data.dataset import dataset_by_config
from m3pl.experiments.study import Study
from tests.helpers import FASHION, assert_identical, at_step, cli, interrupt, learnt, refusal, results, train

NEW = ["sandal", "shirt", "sneaker", "bag", "ankle boot"]
SHORT = "--opts OPTIM.MAX_EPOCH 2 TEST.NO_TEST True"


def test_the_student_is_plain_ivlp_and_follows_the_ensemble_on_new_classes(ensemble_run):
    teacher = shutil.copytree(ensemble_run, "teacher")
    cli("distill teacher --unlabelled pocket_fashion --classes", NEW, "--opts OPTIM.MAX_EPOCH 10")
    data = dataset_by_config("pocket_fashion")("").read()
    images = [data.root / path for path, label in zip(data.val.paths, data.val.labels, strict=True) if label >= 5]
    ensemble = m3pl.load(teacher, NEW)
    by_pair = ensemble.method.logits(ensemble.image_features(images), ensemble.text_features())
    assert json.loads(Path("distilled/shots.json").read_text()) == json.loads(Path("teacher/shots.json").read_text())
    shutil.rmtree(teacher)

    def distance(logits):
        return F.kl_div(logits.log_softmax(1), by_pair.mean(1).softmax(1), reduction="batchmean")

    student = m3pl.load("distilled", NEW)
    assert distance(student.logits(images)) < 0.5 * min(map(distance, by_pair.unbind(1)))
    found = results("distilled")
    assert (found["trainer"], found["recipe"], found["adapted"], found["total"]) == ("IVLP", "distilled", True, 300)
    assert m3pl.load("distilled").classnames == list(data.classnames[:5])
    train("--eval-only --model-dir distilled --output-dir again")
    assert results("again")["correct"] == found["correct"]
    cli("export distilled --format lineage")
    assert_close(m3pl.load("export", NEW).logits(images[:9]), student.logits(images[:9]))


@pytest.mark.parametrize("trainer", ["M3PL", "M3PLSRC"])
def test_it_starts_as_the_first_pair(trainer, shapes):
    train(f"--trainer {trainer} --data shapes --backbone pocket --output-dir run OPTIM.MAX_EPOCH 2")
    cli("distill run --opts OPTIM.MAX_EPOCH 1 OPTIM.WARMUP_CONS_LR 0")
    student, teacher = m3pl.load("distilled"), m3pl.load("run")
    assert_close(student.text_features(), teacher.text_features()[:1])
    assert_close(student.image_features(shapes / "grass/0.png"), teacher.image_features(shapes / "grass/0.png")[:, :1])
    assert not results("distilled")["adapted"]


def test_it_resumes_exactly_and_only_with_the_same_teacher(ensemble_run, monkeypatch):
    shutil.copytree(ensemble_run, "teacher")
    command = "distill teacher --unlabelled pocket_digits --output-dir"
    cli(command, "whole", SHORT)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        at_step(patched, 7, interrupt)
        cli(command, "broken", SHORT)
    assert "Resuming after epoch 1" in cli(command, "broken", SHORT)
    assert_identical(learnt("broken"), learnt("whole"))

    shutil.rmtree("teacher")
    train("--config-file", ensemble_run / "config.yaml", "--output-dir teacher OPTIM.MAX_EPOCH 1 TEST.NO_TEST True")
    assert "the teacher has changed" in refusal(command, "broken", SHORT)


def test_micro_batches_keep_the_gradients(ensemble_run):
    found = []
    for size in (0, 3):
        keys = f"DISTILL.TEACHER {ensemble_run} DISTILL.CLASSES ('sea','sky') TRAIN.MICRO_BATCH {size}"
        run = train("--no-train", keys.split())
        images = torch.randn(2, 7, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        run.stepper.gradients(images[0], torch.zeros(7, dtype=torch.long), 0, images[1])
        found.append(torch.cat([parameter.grad.flatten() for parameter in run.method.parameters()]))
    assert_close(found[1], found[0], atol=1e-4 * float(found[0].abs().max()), rtol=0)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("distill nowhere", "does not exist"),
        ("distill ''", "Give a run"),
        ("distill {run} --unlabelled ./nowhere/", "is no folder"),
        ("distill {run} --classes missing.txt", "missing.txt"),
        ("distill {run} --classes cat " + "very_" * 80, "Too long"),
        ("distill {run} --output-dir {run}", "other settings"),
        ("distill {run} --opts TRAINER.NAME CoOp", "gives IVLP"),
        (f"train {FASHION} DISTILL.CLASSES cat", "needs DISTILL.TEACHER"),
    ],
)
def test_refusals(command, cause, ensemble_run):
    assert cause in refusal(command.format(run=ensemble_run))


def test_a_run_without_pairs_is_refused(shapes):
    train("--trainer CoOp --data shapes --backbone pocket --output-dir run OPTIM.MAX_EPOCH 1")
    assert "no ensemble" in refusal("distill run")


@pytest.mark.parametrize("suite", ["paper", "pocket"])
def test_the_study_pairs_each_student_and_evaluation_with_its_own_seeds_model(suite):
    exact = tradeoffs.trained(Study(BASE2NEW, suite, [], [1, 2], Path("out")), "exact", "M3PL")
    students = tradeoffs.distilled(exact, Path("students"), adapted=False)
    evaluations = tradeoffs.evaluated(exact, Path("quick"), {"TEST.EARLY_EXIT": 2})
    folders = [run.folder for chain in (*exact, *students, *evaluations) for run in chain]
    assert len(set(folders)) == len(folders)
    for teacher, student, evaluation in zip(exact, students, evaluations, strict=True):
        assert student[0].asked.overrides == {"DISTILL.TEACHER": str(teacher[0].folder)}
        assert [run.location.dataset for run in student] == [run.location.dataset for run in teacher]
        assert {run.model for run in evaluation} == {teacher[0].folder}


def test_the_study_counts_a_teachers_training_in_its_students_cost(monkeypatch):
    def one_second_each(works, *_, **__):
        for work in works:
            work()
        return [1.0] * len(works)

    monkeypatch.setattr(tradeoff_costs, "seconds", one_second_each)
    asked = RunRequest(settings={"DATASET.ROOT": ""}).overridden(
        {"OPTIM.MAX_EPOCH": 1, "DATALOADER.TRAIN_X.BATCH_SIZE": 80, "DATASET.TEST_SHOTS": 1}
    )
    study = Study(BASE2NEW, "pocket", [], [1], Path("out").absolute(), ["pocket_fashion"], asked=asked)
    exact = tradeoffs.trained(study, "exact", "M3PL")
    variants = [
        Variant(tradeoff_report.EXACT, exact),
        Variant("One pair", exact, EACH_PAIR),
        Variant("Student", tradeoffs.distilled(exact, study.output / "students", adapted=False)),
    ]
    tradeoffs.carry_out(variants, [])
    figures = gather_figures(variants, [1], tradeoff_costs.costs(variants, 1))
    assert [each["training_time"] for each in figures.values()] == [1, 1, 2]  # each run is one step
    assert figures[tradeoff_report.EXACT]["accuracies"]["New"] == [results(exact[0][1].folder)["accuracy"]]


def test_the_studys_table_pairs_each_seed_with_the_exact_methods():
    exact = {"calibration_error": 10, "unchanged": None, "training_time": 1, "test_time": 1}
    cheap = {"calibration_error": 12, "unchanged": 80, "training_time": None, "test_time": 0.25}
    variants = {
        tradeoff_report.EXACT: exact | {"accuracies": {"Base": [80, 90], "HM": [50, 70]}},
        "Cheap": cheap | {"accuracies": {"Base": [70, 80], "HM": [49, 67]}},
    }
    cells = [cell.strip() for cell in tradeoff_report.table(variants).splitlines()[-1].split("|")[1:-1]]
    assert cells == ["Cheap", "75.0", "", "58.0 (−2.0 ± 1.0)", "", "", "12.0", "80.00", "", "0.25"]
    tradeoff_report.plot(variants, Path("plot.png"))
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
