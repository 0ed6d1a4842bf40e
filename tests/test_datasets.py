"""The benchmarks' layouts, the few-shot draw and the base/new split."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clip_patch.errors import InputError
from m3pl.config.defaults import to_node
from m3pl.data import listing, sampling
from m3pl.data.dataset import DATASETS, PARTS, Images, Splits
from m3pl.data.load import load_data
from m3pl.data.prepare import check
from m3pl.methods.registry import all_defaults
from tests import miniatures
from tests.helpers import FASHION, REPOSITORY, picture, train
from tests.miniatures import WNIDS

PARITY = Path(__file__).with_name("parity")
FEWSHOT = json.loads((PARITY / "fewshot.json").read_text())
REAL = Path(os.environ.get("REAL_SPLITS", REPOSITORY.parent / "shared/real"))


def load(name, root, shots=-1, seed=1, classes="all", trains=True):
    keys = {"NAME": name, "ROOT": str(root), "NUM_SHOTS": shots, "SUBSAMPLE_CLASSES": classes}
    flat = all_defaults() | {f"DATASET.{key}": value for key, value in keys.items()} | {"SEED": seed}
    return load_data(to_node(flat), trains=trains)


@pytest.fixture
def dtd(tmp_path):
    folder = tmp_path / "data/dtd"
    miniatures.write_split(folder / "split_zhou_DescribableTextures.json", folder / "images", FEWSHOT["split"])
    return folder.parent


def assert_lists(data, part, expected):
    assert list(data.part(part).paths) == [FEWSHOT["split"][part][row][0] for row in expected["rows"]]
    assert data.part(part).labels.tolist() == expected["labels"]


def test_draws_equal_the_lineages_and_write_nothing(dtd):
    before = sorted(dtd.rglob("*"))
    for case in FEWSHOT["cases"]:
        data = load("DescribableTextures", dtd, case["shots"], case["seed"], case["subsample"])
        subset = FEWSHOT["subsets"][case["subsample"]]
        for part in PARTS:
            assert_lists(data, part, (case | subset)[part])
        assert list(data.classnames) == subset["classnames"]
    assert sorted(dtd.rglob("*")) == before


@pytest.mark.parametrize(("name", "config"), [("DescribableTextures", "dtd"), ("OxfordFlowers", "oxford_flowers")])
def test_draws_equal_the_published_ones(name, config):
    if not REAL.exists():
        pytest.skip("set REAL_SPLITS to a folder with CoOp's split files and the published draws")
    dataset = DATASETS.get(name)("data")
    dataset.image_root.mkdir(parents=True)
    shutil.copy(REAL / dataset.split_file.name, dataset.split_file)
    data = dataset.read()
    assert (len(data.classnames), len(data.train), len(data.val), len(data.test)) == dataset.counts
    drawn = sampling.draw_shots(data, 16, 1, samples_val=True)
    for part, published in json.loads((REAL / f"{config}_shot_16-seed_1.json").read_text()).items():
        paths = [item["impath"].split(f"/{dataset.image_folder}/")[1] for item in published["data"]]
        assert drawn.part(part).paths == paths


def test_a_lineage_cache_is_honoured_under_a_moved_root(dtd):
    (dtd / "dtd/split_fewshot").mkdir()
    shutil.copy(PARITY / "shot_4-seed_1.pkl", dtd / "dtd/split_fewshot/shot_4-seed_7.pkl")
    case = next(case for case in FEWSHOT["cases"] if (case["seed"], case["shots"], case["subsample"]) == (1, 4, "new"))
    assert_lists(load("DescribableTextures", dtd, 4, 7, "new"), "train", case["train"])


def test_a_cache_pickle_runs_no_code(dtd, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    (dtd / "dtd/split_fewshot").mkdir()
    (dtd / "dtd/split_fewshot/shot_4-seed_1.pkl").write_bytes(pickle.dumps({"train": [Touch()]}))
    with pytest.raises(InputError, match="Cannot read the few-shot cache"):
        load("DescribableTextures", dtd, 4)
    assert not (tmp_path / "touched").exists()


@given(st.lists(st.integers(0, 4), max_size=40), st.integers(1, 6), st.integers(0, 99))
def test_base_and_new_partition_one_draw(labels, shots, seed):
    images = Images.of((str(row), label) for row, label in enumerate([*labels, *range(5)]))
    drawn = sampling.draw_shots(Splits(Path(), tuple("abcde"), images, images, images), shots, seed, samples_val=True)
    assert np.bincount(drawn.train.labels).tolist() == np.minimum(np.bincount(images.labels), shots).tolist()
    base, new = (sampling.subsample_classes(drawn, half) for half in ("base", "new"))
    assert (base.classnames, new.classnames) == (tuple("abc"), tuple("de"))
    assert sorted([*base.train.paths, *new.train.paths]) == sorted(set(drawn.train.paths))


def test_a_run_takes_another_runs_shots():
    first = train(f"--trainer CoOp {FASHION} --seed 1 --output-dir a --no-train DATASET.NUM_SHOTS 2")
    second = train(f"--trainer VPT {FASHION} --seed 2 --output-dir b --no-train --shots-file a/shots.json")
    assert second.data.train.paths == first.data.train.paths


def test_a_missing_split_or_image_is_never_papered_over(dtd):
    (dtd / "dtd/images" / FEWSHOT["split"]["test"][0][0]).unlink()
    with pytest.raises(InputError, match="1 images are missing"):
        load("DescribableTextures", dtd)
    (dtd / "dtd/split_zhou_DescribableTextures.json").unlink()
    with pytest.raises(InputError, match=r"split_zhou_DescribableTextures\.json is missing.*m3pl data prepare dtd"):
        load("DescribableTextures", dtd)


def test_imagenet_keeps_duplicate_names_and_ignores_directory_order(monkeypatch):
    data = load("ImageNet", miniatures.imagenet("data", train=6), 2)
    assert data.classnames == ("tench", "goldfish", "missile", "missile")
    assert np.bincount(data.test.labels).tolist() == [2] * 4
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listdir(folder)[::-1])
    assert load("ImageNet", "data", 2).train.paths == data.train.paths


@pytest.mark.parametrize("name", ["LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt"])
def test_a_flat_val_is_read_through_its_label_file_or_explained(name):
    expected, val = load("ImageNet", miniatures.imagenet("data")).test, Path("data/imagenet/images/val")
    for path in list(val.glob("*/*")):
        path.rename(val / path.name)
    with pytest.raises(InputError, match="needs a label file"):
        load("ImageNet", "data")
    line = "ILSVRC2012_val_{:08},{} 1 2 3 4\n" if name.endswith("csv") else "{1}\n"
    Path("data/imagenet", name).write_text("".join(line.format(n, WNIDS[n % 4]) for n in range(1, 9)))
    flat = load("ImageNet", "data").test
    assert [Path(path).name for path in flat.paths] == [Path(path).name for path in expected.paths]
    assert flat.labels.tolist() == expected.labels.tolist()


def test_the_listing_cache_cannot_go_stale(monkeypatch):
    monkeypatch.setattr(listing, "REMEMBER_FROM_FILES", 0)
    monkeypatch.setattr(listing, "SETTLE_NANOSECONDS", 0)
    root, folders = miniatures.imagenet("data").absolute() / "imagenet/images/train", list(WNIDS)
    before, listed, listdir = listing.class_folders(root, folders), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder.name) or listdir(folder))
    picture(root / WNIDS[1] / "new.JPEG")
    assert set(listing.class_folders(root, folders).paths) == {*before.paths, f"{WNIDS[1]}/new.JPEG"}
    assert listed == [WNIDS[1]]


def test_imagenet_v2_orders_its_folders_by_number():
    folder = Path("data/imagenetv2/imagenetv2-matched-frequency-format-val")
    for label in range(1000):
        (folder / str(label)).mkdir(parents=True)
    picture(folder / "10/a.jpeg")
    picture(folder / "2/a.jpeg")
    data = load("ImageNetV2", "data", 16, classes="new", trains=False)
    assert [data.classnames[label] for label in data.test.labels] == ["great white shark", "brambling"]


@pytest.mark.parametrize("name", [name for name, kind in DATASETS.all().items() if kind.suite == "pocket"])
def test_pocket_sets_are_whole_and_their_parts_disjoint(name):
    dataset = DATASETS.get(name)("")
    assert check(dataset) == []
    data = dataset.read()
    content = [{(data.root / path).read_bytes() for path in data.part(part).paths} for part in PARTS]
    assert all(content) and not (content[0] | content[1]) & content[2]
