"""The head on the middle blocks: its maths, its odd cases, and the towers that stop early."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F
from torch.testing import assert_close

import m3pl
from clip_patch.backbone import Backbone
from clip_patch.blocks import FrozenBlock
from clip_patch.pooling import pooled_depths
from clip_patch.text import TextTransformer
from clip_patch.weights.sources import find_weights
from m3pl.features import FeatureStore
from m3pl.features.encoder import frozen_pass
from m3pl.fitting.choice import Choice
from m3pl.heads import layer_probe
from tests.helpers import FASHION, REPOSITORY, cli, refusal, results, train
from tests.photos import NAMES, answered, assert_learnt, fit, in_folders, misnamed, off_topic, photos
from tests.test_backbones import RESNET, open_clip_folder

DEPTH = "TRAINER.LAYERPROBE.DEPTH"


def random_vectors(seed, count, widths=(6, 9, 9)):
    generator = torch.Generator().manual_seed(seed)
    return [F.normalize(torch.randn(count, width, generator=generator) + 1, dim=1) for width in widths]


def textures(count, seed):
    """Stripes in three directions. The first blocks tell them apart, and their names say nothing."""
    generator = np.random.default_rng(seed)
    rows, columns = np.mgrid[:32, :32]
    images = [
        Image.fromarray(
            (128 + 80 * np.sin(wave + generator.uniform(0, 6)) + generator.normal(0, 12, (32, 32))).astype("uint8")
        )
        for wave in (rows, columns, rows + columns)
        for _ in range(count)
    ]
    return images, [name for name in NAMES for _ in range(count)]


@pytest.fixture(scope="module")
def fast_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    with pytest.MonkeyPatch.context() as patch:  # stripes are shifted copies of one another
        patch.setattr("m3pl.data.groups.find_copies", lambda *_: [])
        return fit(*textures(8, 0), fast=True, output_dir=folder), folder


@pytest.mark.parametrize("family", ["tiny", "tiny_siglip"])
def test_the_statistics_are_those_of_the_blocks_patches_and_leave_the_output_alone(family, request):
    clip = Backbone(find_weights(str(request.getfixturevalue(family)))).seal()
    tower = clip.vit
    size = clip.spec.preprocessing.size
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    features = frozen_pass(clip, images, pooled_depths(clip.spec))
    assert features.output.equal(clip.vision(images))
    assert features.pooled()
    for depth, found in features.pooled().items():
        states = tower.advance(tower.embed(images), {}, to=depth).states[:, int(clip.spec.class_token) :]
        patches = F.layer_norm(states, states.shape[-1:], eps=tower.tower.eps)
        inner = range(tower.grid // 4, tower.grid - tower.grid // 4)
        central = [row * tower.grid + column for row in inner for column in inner]
        assert_close(found[:, 0], F.normalize(patches.std(1)))
        assert_close(found[:, 1], F.normalize(patches[:, central].mean(1)))


@given(seed=st.integers(0, 999), shots=st.integers(2, 12), penalty=st.floats(0.01, 1))
def test_the_weights_are_kernel_ridge_regression_on_what_zero_shot_leaves(seed, shots, penalty):
    labels = torch.arange(3).repeat(shots)
    count = len(labels)
    vectors = random_vectors(seed, count + 4)
    text = random_vectors(seed + 1, 3)[0]
    weights = layer_probe.layer_weights([vector[:count] for vector in vectors], labels, text, penalty)

    centred = [vector - vector[:count].mean(0) for vector in vectors]
    kernels = torch.stack([vector @ vector[:count].T / vector[:count].square().sum(1).mean() for vector in centred])
    targets = F.one_hot(labels) - 1 / 3
    zero_shot = centred[0] @ (text - text.mean(0)).T
    zero_shot *= ((zero_shot[:count] * targets).sum() / zero_shot[:count].square().sum()).clamp(min=0)
    residuals = targets - zero_shot[:count]
    kernel = torch.einsum("g,gij->ij", layer_probe.kernel_weights(kernels[:, :count], residuals), kernels)
    expected = 1 / 3 + zero_shot + kernel @ torch.linalg.solve(kernel[:count] + penalty * torch.eye(count), residuals)
    assert_close(layer_probe.affine(torch.cat(vectors, dim=1), weights), 15 * expected, atol=5e-3, rtol=1e-3)


@given(seed=st.integers(0, 999), useful=st.integers(0, 2), limit=st.sampled_from([20, 384]))
def test_it_trusts_the_block_that_tells_the_classes_apart(seed, useful, limit):
    labels = torch.arange(3).repeat(12)
    vectors = random_vectors(seed, len(labels), (40, 40, 40))
    vectors[useful] = F.normalize(vectors[useful] + F.one_hot(labels, 40), dim=1)
    found = []
    weigh = layer_probe.kernel_weights
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer_probe, "MAX_EVIDENCE_IMAGES", limit)
        patch.setattr(layer_probe, "kernel_weights", lambda *inputs: found.append(weigh(*inputs)) or found[-1])
        weights = layer_probe.layer_weights(vectors, labels, torch.zeros(3, 0))
        assert_close(layer_probe.layer_weights(vectors, 2 - labels, torch.zeros(3, 0)), weights.flip(0))
    assert found[0][useful] > 0.6
    assert found[0].sum() == pytest.approx(1)


@pytest.mark.parametrize(("right", "output_weight"), [(4, 0.8 + 0.2 / 3), (2, 0.8 / 9 + (1 - 0.8 / 9) / 3), (0, 1 / 3)])
def test_with_one_image_a_class_the_output_counts_as_far_as_zero_shot_is_right(right, output_weight, monkeypatch):
    vectors = random_vectors(0, 4)
    text = torch.cat([vectors[0][:right], vectors[0][right:].roll(1, 0)])
    designs = []
    monkeypatch.setattr(layer_probe, "ridge_weights", lambda design, *_: designs.append(design) or torch.zeros(4, 25))
    layer_probe.layer_weights(vectors, torch.arange(4), text)
    variances = [float(part.var(0, correction=0).sum()) for part in designs[0].split([6, 9, 9], dim=1)]
    assert variances == pytest.approx([output_weight, *[(1 - output_weight) / 2] * 2], abs=1e-4)


@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1, 1], [[1, 0], [1, 0], [1, 1]], [[0, 0], [0, 0]]])
@pytest.mark.parametrize("are_equal", [False, True])
def test_equal_images_and_a_single_class_give_finite_weights(labels, are_equal):
    labels = torch.tensor(labels)
    vectors = [vector[:1].expand_as(vector) if are_equal else vector for vector in random_vectors(0, len(labels))]
    assert layer_probe.layer_weights(vectors, labels, random_vectors(1, 2)[0]).abs().max() < 1e3


@pytest.mark.parametrize("fast", [False, True])
def test_flat_images_give_no_nan(fast, shared_backbones):
    greys = [Image.new("RGB", (32, 32), (level,) * 3) for level in (0, 1, 2, 253, 254, 255)]
    for method, labels in (("LayerProbe", ["dark"] * 3 + ["light"] * 3), ("auto", ["flat"] * 6)):
        classifier = fit(greys, labels, method=method, fast=fast)
        assert classifier.probabilities(greys).isfinite().all()
        assert classifier.familiarity(greys).isfinite().all()


def test_zero_shots_logits_can_be_added():
    vectors = random_vectors(0, 6)
    features = m3pl.features.Features((), vectors[0], {"block 1": torch.stack(vectors[1:], dim=1)})
    text = random_vectors(1, 3)[0]
    logits = []
    for share in (0, 0.5):
        head = layer_probe.LayerProbeHead(layer_probe.LayerProbeHead.Settings(ZERO_SHOT=share), 3, 6, 100.0)
        head.fit(features, torch.arange(3).repeat(2), text)
        logits.append(head(features))
    assert_close(logits[1] - logits[0], 50 * vectors[0] @ text.T)


def test_it_learns_what_the_output_has_dropped(shared_backbones):
    """Both halves have the same clothes. One is mirrored, which the pocket model's output hardly shows."""

    def mirrored(part):
        images = [Image.open(path).convert("RGB") for path in photos(12, ["sandal"], part)[0]]
        return images + [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in images]

    labels = ["this"] * 12 + ["that"] * 12
    right = {}
    for method in ("RidgeProbe", "LayerProbe"):
        classifier = fit(mirrored("train"), labels, method=method)
        guesses = classifier.logits(mirrored("test")).argmax(1)
        right[method] = sum(classifier.classnames[guess] == label for guess, label in zip(guesses, labels, strict=True))
    assert right["LayerProbe"] >= max(20, right["RidgeProbe"] + 5), right


def test_it_works_on_siglip_with_several_labels_and_reloads(tiny_siglip):
    paths, labels = photos(3)
    classifier = fit(
        paths, [[name, "shoe"][: 1 + (name == "sandal")] for name in labels], method="LayerProbe", backbone=tiny_siglip
    )
    assert sorted(name for name, _ in classifier.predict(paths[3])[0]) == ["sandal", "shoe"]
    classifier.save("model.safetensors")
    assert_close(m3pl.load("model.safetensors").logits(paths), classifier.logits(paths))


def test_a_saved_model_keeps_the_blocks_only_if_it_reads_them(shared_backbones):
    for method, keeps in (("LayerProbe", True), ("RidgeProbe", False)):
        fit(*photos(2), method=method).save("model.safetensors")
        loaded = m3pl.load("model.safetensors")
        assert bool(loaded.fitter.images.features.pooled()) == keeps
        assert_learnt(loaded.update(*misnamed(4)))
        assert_close(
            loaded.logits(off_topic(2)), fit(*misnamed(4), method=method).logits(off_topic(2)), atol=1e-3, rtol=0
        )


def test_a_run_that_stops_early_scores_as_its_saved_model_does():
    train(
        f"--trainer LayerProbe {FASHION} --seed 1 --output-dir run DATASET.NUM_SHOTS 8 DATASET.TEST_SHOTS 5 {DEPTH} 2"
    )
    classifier = m3pl.load("run")
    assert classifier.depth == 2
    assert results("run")["accuracy"] > 55
    assert classifier.evaluate(*photos(10, part="test")).accuracy > 0.7


def test_a_shorter_tower_is_chosen_only_where_it_loses_about_a_point():
    labels = torch.arange(2).repeat(100)

    def logits(mistakes):
        guesses = torch.where(torch.arange(200) < mistakes, 1 - labels, labels)
        return F.one_hot(guesses).float()[None]

    def winner(*mistakes, refusals=0, excluded=()):
        refused = [torch.arange(200) >= 200 - count for count in (0, refusals, 0)]
        held_out = [logits(count) for count in mistakes]
        return Choice(held_out, labels, torch.arange(200), refused, shortcuts=2, excluded=excluded).winner

    assert [winner(10, 12, 10), winner(10, 14, 11), winner(10, 30, 14), winner(10, 10, 10, refusals=5)] == [1, 2, 0, 2]
    assert [winner(10, 10, 10, excluded=[1]), winner(10, 10, 10, excluded=[1, 2])] == [2, 0]


def test_a_depth_that_only_matches_scenes_is_ruled_out(monkeypatch, shared_backbones):
    """Each class was photographed in five scenes. Block 1 shows only the scene, and the later blocks the class."""
    read = FeatureStore.read

    def with_scenes(*arguments, **options):
        encoded = read(*arguments, **options)
        for depth, values in encoded.features.pooled().items():
            shown = torch.arange(len(values)) // (5 if depth == 1 else 25)
            values.copy_(F.normalize(F.one_hot(shown, values.shape[2])[:, None] + 0.1 * values, dim=2))
        return encoded

    paths, labels = photos(25)
    monkeypatch.setattr(FeatureStore, "read", with_scenes)
    classifier = fit(paths, labels, method="LayerProbe", fast=True)
    assert classifier.depth == 2
    assert "blocks were ruled out: 1." in str(classifier.report)
    monkeypatch.setattr("m3pl.fitting.depths.MAX_FEW_SHOT_LOSS", 1)
    assert fit(paths, labels, method="LayerProbe", fast=True).depth == 1  # by cross-validation alone


def test_fast_reports_each_depth_and_still_refuses_other_images(fast_model):
    classifier, _ = fast_model
    depths = classifier.report.depths
    assert [(row["blocks"], row["chosen"]) for row in depths] == [(1, False), (2, True), (3, False), (4, False)]
    assert 0 < depths[0]["milliseconds"] < depths[-1]["milliseconds"]
    assert "2 of 4 (chosen)" in str(classifier.report)
    images, labels = textures(5, 1)
    assert answered(classifier, images) == labels
    assert set(answered(classifier, [*off_topic(10), *photos(2)[0]])) == {m3pl.UNKNOWN}


def test_a_fast_model_suggests_unlabelled_images(shared_backbones):
    classifier = fit(*textures(4, 0), groups=range(12), unlabelled=textures(2, 1)[0], fast=True)
    assert classifier.depth
    assert classifier.report.to_label


def test_fast_keeps_the_whole_tower_where_a_class_has_only_its_name(shared_backbones):
    classifier = fit(*textures(4, 0), groups=range(12), fast=True)
    assert classifier.depth
    classifier.update(textures(4, 0)[0][:4], ["sandal"] * 4)
    assert (classifier.depth, classifier.added) == (0, ["bag"])
    assert "because a class without photos" in str(classifier.report)


def test_a_saved_fast_model_loads_only_its_blocks_until_it_is_updated(fast_model):
    classifier, folder = fast_model
    loaded = pickle.loads(pickle.dumps(m3pl.load(folder)))
    assert sum(isinstance(module, FrozenBlock) for module in loaded.modules()) == 2
    assert not any(isinstance(module, TextTransformer) for module in loaded.modules())
    images, labels = textures(2, 1)
    assert_close(loaded.outputs(loaded.preprocess(images)), classifier.outputs(loaded.preprocess(images)))
    assert loaded.evaluate(images, labels).accuracy == 1
    for action in (lambda: loaded.add_class("coat"), lambda: loaded.image_features(images)):
        with pytest.raises(m3pl.InputError, match="fast model"):
            action()
    assert_close(loaded.text_features(), classifier.text_features())  # the file holds them
    loaded.add_class("coat", photos(8, ["coat"])[0])
    assert answered(loaded, images) == labels
    assert answered(loaded, photos(10, ["coat"], "test")[0]).count("coat") >= 9


def test_a_fast_models_export_holds_only_its_blocks(fast_model):
    classifier, folder = fast_model
    cli("export", folder, "-o model.onnx")
    pixels = classifier.preprocess([*textures(1, 1)[0], *off_topic(2)])
    logits, familiarity = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(logits, classifier.logits(pixels), atol=1e-3)
    np.testing.assert_allclose(familiarity, classifier.familiarity(pixels), atol=1e-3)
    block_bytes = sum(tensor.nbytes for tensor in classifier.clip.vit.blocks[0].buffers())
    assert Path("model.onnx").stat().st_size < 2.5 * block_bytes


def test_a_stored_fast_model_predicts_as_it_did():
    """Never write samples/fast3 again."""
    folder = REPOSITORY / "tests/samples/fast3"
    stored = json.loads((folder / "outputs.json").read_text())
    classifier = m3pl.load(folder)
    np.testing.assert_allclose(classifier.logits(textures(1, 1)[0]), stored["logits"], atol=3e-4)
    np.testing.assert_allclose(classifier.familiarity(textures(1, 1)[0]), stored["familiarity"], atol=3e-4)


def test_what_cannot_read_blocks_or_stop_early_names_the_choices():
    folder = in_folders("photos", *photos(2))
    open_clip_folder("resnet", RESNET)
    assert "or name LayerProbe" in refusal("fit --backbone pocket --fast --method GDA", folder)
    assert "it can be 1, 2, 3, or 0" in refusal("fit --backbone pocket", folder, f"--opts {DEPTH} 4")
    assert "Leave out one" in refusal("fit --backbone pocket --fast", folder, f"--opts {DEPTH} 2")
    assert "such as siglip" in refusal("fit --backbone resnet --fast", folder)
    assert "or use RidgeProbe" in refusal("fit --backbone resnet --method LayerProbe", folder)
    assert "or use RidgeProbe" in refusal("train --backbone resnet --trainer LayerProbe --data", folder)
    assert "LayerProbe" not in str(fit(folder, backbone="resnet").report)
