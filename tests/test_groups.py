"""Group robustness: the data sets, the figures and the baselines."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clip_patch.errors import InputError
from m3pl.data.dataset import DATASETS, Images, Splits
from m3pl.evaluation.groups import group_figures
from m3pl.evaluation.scores import Scores
from tests.helpers import cli, results

BACKGROUNDS = "--dataset-config-file configs/datasets/pocket_backgrounds.yaml --seed 1"
ATTRIBUTES = [("1.jpg", -1, -1), ("2.jpg", 1, -1), ("3.jpg", 1, 1), ("4.jpg", -1, 1)]
PARTITION = [("1.jpg", 0), ("2.jpg", 0), ("3.jpg", 2), ("4.jpg", 2)]


def table(rows, mark):
    return "".join(mark.join(map(str, row)) + "\r\n" for row in rows)


@pytest.mark.parametrize(
    ("folder", "suffix", "attributes", "partition"),
    [
        ("celeba", "txt", "4\nBlond_Hair Male \n" + table(ATTRIBUTES, "  "), table(PARTITION, " ")),
        ("celebA/data", "csv", "4\nBlond_Hair Male\n" + table(ATTRIBUTES, " "), table(PARTITION, " ")),
        (
            "celeba",
            "csv",
            table([("image_id", "Blond_Hair", "Male"), *ATTRIBUTES], ","),
            table([("image_id", "partition"), *PARTITION], ","),
        ),
    ],
)
def test_celeba_in_each_variant(folder, suffix, attributes, partition):
    Path(folder, "img_align_celeba").mkdir(parents=True)
    Path(folder, f"list_attr_celeba.{suffix}").write_text(attributes)
    Path(folder, f"list_eval_partition.{suffix}").write_text(partition)
    data = DATASETS.get("CelebA")(".").read()
    assert (data.train.groups.tolist(), data.test.groups.tolist(), data.test.labels.tolist()) == (
        [0, 2],
        [3, 1],
        [1, 0],
    )
    Path(folder, f"list_eval_partition.{suffix}").write_text(table(PARTITION[1:], " "))
    with pytest.raises(InputError, match=r"do not give 1\.jpg a part"):
        DATASETS.get("CelebA")(".").read()


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=30), st.lists(st.integers(0, 3)))
def test_figures_skip_empty_groups(tested, trained):
    groups, right = map(np.array, zip(*tested, strict=True))
    train, test = (Images([""] * len(some), np.ones(len(some), int), np.array(some, int)) for some in (trained, groups))
    scores = Scores(test.labels, {"avg": right.astype(int)}, np.ones(len(groups)))
    figures = group_figures(scores, Splits(Path(), ("a", "b"), train, Images(), test, groupnames=tuple("wxyz")), "test")
    accuracy = {group: 100 * right[groups == group].mean() for group in set(groups)}
    assert [row["accuracy"] for row in figures["groups"]] == pytest.approx([accuracy.get(group) for group in range(4)])
    assert figures["worst_group_accuracy"] == pytest.approx(min(accuracy.values()))
    assert figures["group_gap"] == pytest.approx(100 * right.mean() - min(accuracy.values()), abs=1e-9)
    weighted = [accuracy[group] for group in trained if group in accuracy]
    assert figures["weighted_accuracy"] == pytest.approx(np.mean(weighted) if weighted else None)


def test_a_group_column_is_reported_and_an_empty_group_says_so(shapes):
    rows = [
        (
            path,
            path.parent.name,
            "test" if path.stem in "01" else "train",
            ["day", "night", "day", "dusk", "day", "day"][int(path.stem)],
        )
        for path in shapes.glob("*/*")
    ]
    Path("mine.csv").write_text(table([("path", "label", "split", "Group"), *rows], ","))
    said = cli("train --trainer LinearProbe --backbone pocket --data mine.csv --output-dir output/run")
    assert "* group: dusk\ttotal: 0\tacc: empty" in said
    assert [group["accuracy"] is None for group in results("output/run")["groups"]] == [False, True, False]
    assert all(
        "empty" in (text := cli("report --format", form)) and "nan" not in text.split() for form in ("text", "csv")
    )


def test_reproduce_covers_the_baselines():
    names = "ZeroshotCLIP LinearProbe Adapter WiSEFT DFR ContrastiveAdapter VPT VPT+CRAFT"
    quick = "TEST.SPLIT val TRAINER.CONTRASTIVEADAPTER.EPOCHS 2 TRAINER.DFR.RETRAINS 2"
    said = cli(f"reproduce group_robustness --suite pocket --seeds 1 --trainers {names} --opts {quick}")
    assert all(word in said for word in [*names.split(), "Worst group", "Weighted average", "Gap", "sandal, on water"])
    assert "<svg" in cli("report --format html")
    probe = results("output/group_robustness/pocket_backgrounds/LinearProbe/pocket/seed1")
    assert probe["worst_group_accuracy"] < probe["accuracy"] < probe["weighted_accuracy"]  # the background misleads
