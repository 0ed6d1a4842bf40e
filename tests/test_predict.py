"""Using a trained model: `m3pl.load`, `m3pl predict` and `m3pl export`."""

import csv
import io
import json
from pathlib import Path

import onnxruntime
import open_clip
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import m3pl
from benchmarks.bench import random_vit_b16
from benchmarks.workloads import Workload
from clip_patch.backbone import Backbone
from m3pl.cli.main import main
from m3pl.runs.checkpoint import write_safetensors
from m3pl.runs.restore import snapshot
from tests.helpers import COLOURS, cli, refusal, train


def test_load_gives_a_plain_module(trained, shapes):
    classifier, paths = m3pl.load(trained), sorted(shapes.glob("*/0.png"))
    assert isinstance(classifier, torch.nn.Module) and classifier.classnames == sorted(COLOURS)
    logits = classifier.logits(paths)
    assert_close(classifier.logits([Image.open(path) for path in paths]), logits)
    features = classifier.image_features(paths), classifier.text_features()
    assert_close(classifier.clip.logit_scale * torch.einsum("bme,mce->bc", *features) / 2, logits, atol=1e-4, rtol=0)
    best = logits.softmax(1).max(1)
    assert classifier.predict(paths) == [
        [(classifier.classnames[label], pytest.approx(float(sure)))] for sure, label in zip(*best, strict=True)
    ]
    pixels = classifier.preprocess(paths).requires_grad_()
    classifier(pixels).sum().backward()
    assert pixels.grad.abs().sum() > 0


@pytest.mark.parametrize("images", [[], [7], torch.zeros(1, 3, 5, 5), "missing.png"])
def test_bad_images_raise_input_error(images, trained):
    with pytest.raises(m3pl.InputError):
        m3pl.load(trained).logits(images)


def test_the_formats_agree(trained, shapes):
    command = f"predict {trained} shapes/grass 'shapes/red rose/0.png' --top-k 2"
    as_json = json.loads(cli(command, "--format json"))
    as_csv = list(csv.DictReader(io.StringIO(cli(command, "--format csv"))))
    assert len(as_json) == 7 and len(cli(command).splitlines()) == 1 + 14
    assert [(row["path"], row["class"], float(row["probability"])) for row in as_csv] == [
        (image["path"], *guess.values()) for image in as_json for guess in image["predictions"]
    ]


def test_new_class_names_need_no_retraining_and_stay_text(trained, shapes):
    Path("classes.txt").write_text("=cmd()\nlawn\n")
    said = cli(f"predict {trained} shapes/grass/0.png --classes classes.txt --top-k 9 --format csv")
    assert {row["class"] for row in csv.DictReader(io.StringIO(said))} == {"'=cmd()", "lawn"}


def test_an_unreadable_image_fails_the_command_but_not_the_others(trained, shapes, capsys):
    (shapes / "grass/2.png").write_text("no image")
    with pytest.raises(SystemExit):
        main(["predict", str(trained), "shapes/grass"])
    said = capsys.readouterr()
    assert len(said.out.splitlines()) == 1 + 5 and "2.png" in said.err


@pytest.mark.parametrize("trainer", ["M3PL", "LinearProbe"])
def test_onnx_agrees_with_pytorch(trainer, trained, shapes):
    if trainer != "M3PL":
        train(f"--trainer {trainer} --backbone pocket --data shapes --output-dir", trained := Path("run"))
    cli(f"export {trained} -o model.onnx")
    session, classifier = onnxruntime.InferenceSession("model.onnx"), m3pl.load(trained)
    pixels = classifier.preprocess(shapes.glob("grass/*"))
    (logits,) = session.run(None, {"pixels": pixels.numpy()})
    assert_close(torch.from_numpy(logits), classifier.logits(pixels), atol=1e-3, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classnames"]) == classifier.classnames
    assert "exists" in refusal(f"export {trained} -o model.onnx")


def test_the_papers_prompts_take_under_a_megabyte():
    work = Workload(Backbone(random_vit_b16.__wrapped__()), "M3PL", 1, open_clip.IMAGENET_CLASSNAMES)
    assert work.method.vision.shape == (8, 9, 2, 768)
    write_safetensors(snapshot(work.method, work.cfg, work.classes, 30), Path("prompts.safetensors"))
    assert Path("prompts.safetensors").stat().st_size < 1e6
