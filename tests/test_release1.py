"""What release 1 (commit 7b431b1) computed and stored. Never rewrite samples/release1.zip.

It holds each recipe's resolved config, and for each trainer the recipes of its protocols, its seeded losses, a finished
run with its logits on seeded noise, and a run that was stopped in its second epoch.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import m3pl
from m3pl.api.resolve import read_settings
from m3pl.config.protocols import PROTOCOLS
from m3pl.methods.registry import METHODS, all_defaults, own_keys
from m3pl.training.stepper import Stepper
from tests.helpers import cli, learnt, results, train

ARCHIVE = zipfile.ZipFile(Path(__file__).with_name("samples") / "release1.zip")
PINS = json.loads(ARCHIVE.read("pins.json"))
# These became the published methods. The first three can still train as they did.
CORRECTED = ("ProDA", "WiSEFT", "DFR", "ContrastiveAdapter")


def as_json(flat):
    return json.loads(json.dumps(flat))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    ARCHIVE.extractall(folder := tmp_path_factory.mktemp("release1"))
    return folder


def test_every_key_keeps_its_default_and_its_type():
    now = as_json(all_defaults() | METHODS.get("ContrastiveAdapter").former_values)
    assert {key: (now[key], type(now[key])) for key in PINS["defaults"]} == {
        key: (value, type(value)) for key, value in PINS["defaults"].items()
    }


def test_every_recipe_resolves_as_it_did():
    for path, pinned in PINS["recipes"].items():
        request = m3pl.RunRequest(recipe_file=path, settings={"TRAINER.NAME": pinned["trainer"]})
        now = as_json(own_keys(read_settings(request)[0].node()))
        changes = {key: value for key, value in now.items() if value != PINS["defaults"].get(key, value)}
        assert changes == pinned["changes"], path


def test_every_protocol_takes_the_same_recipe():
    for name, by_use in PINS["published"].items():
        for use, pinned in by_use.items():
            protocol, dataset = use.split()
            recipe = METHODS.get(name).recipe(PROTOCOLS[protocol], dataset, 4)
            options = [str(word) for pair in recipe.options.items() for word in pair]
            assert [METHODS.get(name).recipe_file(recipe.name), *options, recipe.variant] == pinned


@pytest.mark.parametrize("name", PINS["trainers"])
def test_a_run_repeats_opens_and_resumes(name, stored, monkeypatch):
    pinned, finished, losses, step = PINS["trainers"][name], stored / "finished" / name, [], Stepper.step
    command = f"--trainer {name} --dataset-config-file configs/datasets/pocket_digits.yaml --seed 1 --output-dir"

    def watched(*arguments):
        terms = step(*arguments)
        losses.append({key: float(term.sum()) for key, term in terms.items()})
        return terms

    monkeypatch.setattr(Stepper, "step", watched)
    if name != CORRECTED[-1]:
        as_it_was = f"TRAINER.{name.upper()}.VARIANT v1" if name in CORRECTED else ""
        train(command, "fresh", pinned["options"], as_it_was, "TEST.NO_TEST True")
        assert_close(losses, pinned["losses"], atol=2e-4, rtol=1e-4)
        assert learnt("fresh").keys() == learnt(finished).keys()

    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert_close(m3pl.load(finished).logits(pixels), torch.tensor(pinned["logits"]), atol=3e-4, rtol=0)
    if pinned["losses"]:
        shutil.copytree(stored / "unfinished" / name, "resumed")
        assert "Resuming after epoch 1" in cli("train", command, "resumed", pinned["options"], "TEST.NO_TEST True")
        assert_close(learnt("resumed"), learnt(finished), atol=1e-5, rtol=0)


def test_the_runs_report_beside_new_ones(stored):
    shutil.copytree(stored / "finished", "output")
    command = "--trainer PromptSRC --dataset-config-file configs/datasets/pocket_digits.yaml --seed 2"
    train(command, "--output-dir output/second", PINS["trainers"]["PromptSRC"]["options"])
    table = cli("report")
    assert table.count("(n=1)") == len(PINS["trainers"]) - 1 and table.count("(n=2)") == 1
    assert f"{results('output/M3PL')['accuracy']:.2f} (n=1)" in table


@pytest.mark.parametrize("name", CORRECTED)
def test_a_corrected_methods_run_stays_what_it_was_and_is_reported_apart(name, stored):
    shutil.copytree(stored / "finished" / name, "output/old")
    command = f"train --trainer {name} --dataset-config-file configs/datasets/pocket_digits.yaml --seed"
    options, before = PINS["trainers"][name]["options"], results("output/old")["correct"]
    cli(command, "2 --output-dir output/new", options)
    assert cli("report").count("(n=1)") == 2
    cli(command, "1 --output-dir output/old", options)
    assert results("output/old")["correct"] == before
    assert results("output/old")["settings"][f"TRAINER.{name.upper()}.VARIANT"] == "v1"
