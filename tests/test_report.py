"""`m3pl report` and parse_test_res.py, on the lineage's log trees and on our own results."""

import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from m3pl.cli import parse_test_res
from m3pl.config.defaults import to_node
from m3pl.config.parsing import read_yaml
from m3pl.config.protocols import BASE2NEW, FEW_SHOT
from m3pl.data.dataset import DATASETS
from m3pl.evaluation.statistics import harmonic_mean, robustness_ratio
from m3pl.methods.registry import whole_schema
from m3pl.reports import entries
from m3pl.reports.published import published_figures
from m3pl.reports.records import read_record
from m3pl.runs.layout import RunLocation
from m3pl.support.installation import CONFIGS
from tests.helpers import FASHION, cli, refusal, results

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
        changed = results(trained) | {"accuracy": 50 + seed, "model_sha256": str(seed)}
        changed["settings"] |= {"OPTIM.LR": rate, "SEED": seed}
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


def their_log(path, accuracy, arguments="", **config):
    flat = {
        "DATASET__NAME": "DescribableTextures",
        "DATASET__NUM_SHOTS": 16,
        "SEED": 1,
        "TRAINER__NAME": "CoOp",
    } | config
    node = to_node({key.replace("__", "."): value for key, value in flat.items()})
    training = "" if "model_dir" in arguments else "epoch [1/1] loss 0.5\nFinish training\n"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{arguments}\n** Config **\n{node}\nend\n{training}=> result\n* accuracy: {accuracy}%\n")


def figures():
    rows = csv.DictReader(io.StringIO(cli("report --format csv")))
    return {(row["protocol"], row["column"], float(row["mean"]), row["n"]) for row in rows if row["n"]}


@pytest.mark.parametrize(
    ("folder", "config", "place"),
    [
        ("dtd/CoOp/mine_-1shots/nctx16/seed{}", {"DATASET__NUM_SHOTS": -1}, ("few_shot", "All images")),
        ("base2new/train_base/dtd/shots_16_2.0/Fork/mine/seed{}", {}, ("base2new", "Base")),
        ("few_shot/dtd/shots_16/Fork/mine/seed_{}", {}, ("few_shot", "16 shots")),
        ("anything/at/all/seed-{}", {"DATASET__SUBSAMPLE_CLASSES": "base"}, ("base2new", "Base")),
        ("dtd/CoOp/mine_4shots/seed{}", {"DATASET__SUBSAMPLE_CLASSES": "new"}, ("base2new", "New")),
    ],
)
def test_a_log_is_placed_by_what_it_says_and_then_by_its_folders(folder, config, place):
    for seed in (1, 2):
        their_log(f"output/{folder.format(seed)}/log.txt", 60 + seed, SEED=seed, **config)
    assert figures() == {(*place, 61.5, "2")}


def test_a_forks_variants_stay_apart_and_an_unplaced_evaluation_is_left_out():
    their_log("output/train_base/dtd/with_trick/seed1/log.txt", 70)
    their_log("output/train_base/dtd/without/seed2/log.txt", 60, SEED=2)
    their_log("output/somewhere/seed1/log.txt", 99, "model_dir: weights/best")
    their_log("output/else/log.txt", 40, "model_dir: out/imagenet/CoOp/a_16shots/seed3", DATASET__NUM_SHOTS=-1)
    assert {figure[2] for figure in figures()} == {70, 60, 40} and ("cross_dataset", "Average", 40, "1") in figures()
    assert "somewhere/seed1/log.txt nor its folders say what its model was trained on" in cli("report")


def test_a_copied_log_counts_once_whatever_its_folder_says():
    for folder in ("seed1", "seed2"):
        their_log(f"output/dtd/CoOp/mine_16shots/{folder}/log.txt", 70)
    assert figures() == {("few_shot", "16 shots", 70, "1")} and "says seed 1, and its folder 2" in cli("report")


def test_the_newest_finished_log_counts(capsys):
    run = "output/dtd/CoOp/mine_16shots"
    their_log(f"{run}/seed1/log.txt", 31)
    their_log(f"{run}/seed1/log.txt-2024-02-03-10-00-00", 52)
    their_log(f"{run}/seed2/log.txt-2024-02-03-11-00-00", 54, SEED=2)
    for name in ("seed2/log.txt", "seed1/log.txt-2024-03-01-00-00-00"):
        Path(run, name).write_text("epoch [1/9] loss 2.0\n")
    assert figures() == {("few_shot", "16 shots", 53, "2")} and "log.txt-2024-02-03-10-00-00" in cli("report")
    parse_test_res.main([run])
    assert "53.00% +- 1.00%" in capsys.readouterr().out


def test_git_lfs_pointers_are_called_so():
    run = Path("output/dtd/CoOp/mine_16shots/seed1")
    (run / "prompt_learner").mkdir(parents=True)
    for path in (run / "log.txt", run / "prompt_learner/model.pth.tar-5", Path("w.safetensors"), Path("t.csv")):
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4321\n")
    assert "git lfs pull" in cli("report")
    for command in (f"predict {run} t.csv", f"train {FASHION} --backbone w.safetensors", "train --data t.csv"):
        assert "git lfs pull" in refusal(command)


def test_drawn_seeds_are_never_missing_and_odd_names_print(trained):
    for number, seed in enumerate([42195700, 1877028040]):
        changed = results(trained) | {"data_path": "/caf\udce9 $x$ ~~", "model_sha256": str(number)}
        changed["settings"] |= {"SEED": seed, "OPTIM.LR": number}
        Path(f"output/{number}").mkdir(parents=True)
        Path(f"output/{number}/results.json").write_text(json.dumps(changed))
    assert "missing" not in cli("report") and r"caf\xe9" in cli("report --format html")
    assert r"\$x\$ \~\~" in cli("report --format markdown")


def test_the_work_of_a_report_grows_with_its_runs_and_no_faster(trained, monkeypatch):
    record, compared = read_record(trained, ""), []
    differences = entries._differences
    monkeypatch.setattr(entries, "_differences", lambda *pair: compared.append(1) or differences(*pair))
    records = [replace(record, settings=record.settings | {"OPTIM.LR": rate}) for rate in range(200)]
    assert len({entry.label for entry in entries.group(records, FEW_SHOT)}) == 200 and len(compared) < 200


def test_an_override_on_one_data_set_keeps_it_out_of_the_average(trained):
    record = replace(read_record(trained, ""), kind="base", shots=16, origin={}, test={})

    def run(dataset, config, **changes):
        recipe = read_yaml(CONFIGS / f"trainers/M3PL/base2new_{config}.yaml", whole_schema())
        settings = {key: recipe[key] for key in ("OPTIM.MAX_EPOCH", "TRAINER.M3PL.LAMBDA", "TRAINER.M3PL.N_PROMPTS")}
        changed = settings | {f"TRAINER.M3PL.{key}": value for key, value in changes.items()}
        return replace(record, dataset=dataset, recipe=f"base2new_{config}", settings=changed)

    dtd, eurosat = ("DescribableTextures", "dtd"), ("EuroSAT", "eurosat")
    assert len(entries.group([run(*dtd), run(*eurosat)], BASE2NEW)) == 1
    assert len(entries.group([run(*dtd, N_PROMPTS=2), run(*eurosat, N_PROMPTS=2)], BASE2NEW)) == 1
    apart = entries.group([run(*dtd, N_PROMPTS=2), run(*eurosat)], BASE2NEW)
    assert len({entry.label for entry in apart}) == 2
