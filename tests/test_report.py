"""`m3pl report` and parse_test_res.py, on the lineage's log trees and on our own results."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from m3pl.cli import parse_test_res
from m3pl.data.dataset import DATASETS
from m3pl.evaluation.statistics import harmonic_mean, robustness_ratio
from m3pl.reports.tables import published_figures
from m3pl.runs.layout import RunLocation
from tests.helpers import cli, refusal, results

STAGES = {"base": "train_base", "new": "test_new", "source": "train", "target": "transfer"}


def lineage_log(stage, dataset, trainer, seed, accuracy, recipe="cfg", config=""):
    folder = RunLocation(stage, dataset, trainer, recipe, 16, seed).folder(Path("output"))
    folder.mkdir(parents=True)
    training = "epoch [1/1] batch [1/1]\n=> result\n* accuracy: 1.0%\n" * stage.startswith("train")
    end = "" if accuracy is None else f"Finish training\n=> result\n* total: 9\n* accuracy: {accuracy}%\n"
    (folder / "log.txt").write_text(f"** Config **\nMODEL:\n  BACKBONE:\n    NAME: ViT-B/16\n{config}{training}{end}")
    return folder


def report(*arguments):
    rows = list(csv.DictReader(io.StringIO(cli("report --format csv", *arguments))))
    cells = {(row["method"].split(" (recipe")[0], row["dataset"], row["column"]): row for row in rows if row["method"]}
    return cells, "\n".join(row["note"] for row in rows)


@pytest.mark.parametrize("protocol", ["base2new", "cross_dataset", "domain_generalization"])
def test_the_published_figures_give_the_papers_summaries(protocol):
    for (own, trainer, dataset, split), figure in published_figures().items():
        if own == protocol and dataset != "average" and split in STAGES:
            lineage_log(STAGES[split], DATASETS.get(dataset).config, trainer, 1, figure.mean)
    compared = [row for row in report()[0].values() if row["published"]]
    summaries = [row for row in compared if {row["dataset"], row["column"]} & {"Average", "HM", "ρ, %"}]
    expected = [key for key in published_figures() if key[0] == protocol and (key[2] == "average" or key[3] == "hm")]
    assert len(summaries) == len(expected)
    # The paper rounds accuracies to 0.01 and ρ to 1.
    assert [row for row in summaries if abs(float(row["difference"])) > (1 if "ρ" in row["column"] else 0.011)] == []


def test_failed_missing_and_collapsed_seeds_are_named():
    for seed, accuracy in {1: 80, 2: 70, 3: None, 4: 3}.items():
        lineage_log("train_base", "dtd", "MaPLe", seed, accuracy)
    lineage_log("test_new", "dtd", "MaPLe", 1, 50)
    cells, notes = report()
    base = cells["MaPLe", "DescribableTextures", "Base"]
    assert (float(base["mean"]), base["n"]) == (51, "3") and float(base["std"]) == pytest.approx(34.186, abs=1e-3)
    assert "seed 3 failed" in notes and "seed 4 collapsed" in notes and "new: seeds 2, 3, 4 missing" in notes


def test_runs_with_different_settings_are_never_averaged(trained):
    for seed, rate in {1: 0.1, 2: 0.1, 3: 0.2}.items():
        lineage_log("train_base", "dtd", "MaPLe", seed, 50 + seed, config=f"OPTIM:\n  LR: {rate}\n")
        changed = results(trained) | {"seed": seed, "accuracy": 50 + seed}
        changed["settings"]["OPTIM.LR"] = rate
        Path(f"output/{seed}").mkdir()
        Path(f"output/{seed}/results.json").write_text(json.dumps(changed))
    lines = [line for line in cli("report").splitlines() if "(n=" in line]
    assert len(lines) == 4
    assert all(("LR 0.1" in line) == ("51.50 ± 0.50 (n=2)" in line) for line in lines)


def test_rho_is_undefined_without_an_in_distribution_gain():
    for trainer, (base, new) in {"ZeroshotCLIP": (60, 60), "CoOp": (60.01, 50), "MaPLe": (80, 65)}.items():
        lineage_log("train_base", "dtd", trainer, 1, base)
        lineage_log("test_new", "dtd", trainer, 1, new)
    cells = report()[0]
    assert cells["CoOp", "DescribableTextures", "ρ, %"]["note"] == "undefined"
    assert float(cells["MaPLe", "DescribableTextures", "ρ, %"]["mean"]) == 25


@given(st.floats(0, 100), st.floats(0, 100))
def test_summaries_stay_in_range(first, second):
    assert min(first, second) - 1e-9 <= harmonic_mean(first, second) <= (first + second) / 2 + 1e-9
    assert abs(robustness_ratio(first, second) or 0) <= 20_000


def test_names_stay_text_in_every_format():
    lineage_log("train_base", "dtd", "=<b>&$x_{%", 1, 50)
    lineage_log("train_base", "dtd", "M3PL", 1, 80)
    page = cli("report --format html")
    assert "<b>" not in page and "&lt;b&gt;" in page and "<svg" in page
    assert not re.search(r"""(src|href)=["']https?:""", page)
    assert r"=\textless{}b\textgreater{}\&\$x\_\{\%" in cli("report --format latex")
    assert r"=\<b\>\&" in cli("report --format markdown")
    assert ",'=<b>" in cli("report --format csv")
    assert "ours − paper" in cli("report") and "not ours" in cli("report")


def test_an_empty_folder_is_refused():
    assert "No runs to report" in refusal("report .")


def test_parse_test_res_prints_what_users_know(capsys, trained):
    folders = [lineage_log("train_base", "dtd", "CoOp", seed, 90 + seed) for seed in (1, 2, 3)]
    parse_test_res.main([str(folders[0].parent)])
    assert "* accuracy: 92.00% +- 0.82%" in capsys.readouterr().out
    parse_test_res.main([str(folders[0].parent.parent), "--multi-exp", "--ci95", "--test-log"])
    assert "+- 0.92%\n===\nAverage performance\n* accuracy: 92.00%" in capsys.readouterr().out
    Path("ours").mkdir()
    Path("ours/seed1").symlink_to(trained)
    parse_test_res.main(["ours", "--multi", "--n_prompts", "2"])
    assert f"* accuracy_avg: {results(trained)['accuracy']:.2f}% +- 0.00%" in capsys.readouterr().out
