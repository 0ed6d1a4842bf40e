"""Compare a run with a reference case, at the tolerances in README.md."""

import torch
from torch.testing import assert_close

import m3pl
from m3pl.evaluation.scores import combine
from m3pl.verification.authors import NAMES
from tests.parity.cases import evaluation_images

LOGITS, LOSSES, COSINES, GRADIENTS, FINAL, RATES = 3e-4, 1e-4, 3e-6, 1e-4, 1e-5, 1e-12


def close(ours, theirs, tolerance):
    assert_close(torch.as_tensor(ours).double().cpu(), theirs.double(), atol=tolerance, rtol=0)


def close_gradients(ours, theirs):
    assert theirs
    for key, gradient in theirs.items():
        close(ours[key], gradient, GRADIENTS * float(gradient.abs().max()))


def check_training(case, steps):
    close(torch.tensor([step["lr"] for step in steps], dtype=torch.float64), case["lr"], RATES)
    close([sum(term.sum() for term in step["terms"].values()) for step in steps], case["loss/total"], LOSSES)
    for name in steps[0]["terms"]:
        close([step["terms"][name].sum() for step in steps], case[f"loss/{name}"], LOSSES)
    assert set(steps[0]["gradients"]) == set(case.under("grad/"))
    close_gradients(steps[0]["gradients"], case.under("grad/"))
    assert_close(steps[-1]["prompts"], case.under("final/"), atol=FINAL, rtol=0, check_device=False)


def check_evaluation(case, when, run):
    for classes, names in NAMES.items():
        if not (expected := case.under(f"eval/{when}/{classes}/")):
            continue
        classifier = m3pl.load(run, names)
        close(classifier.logits(evaluation_images()), expected["logits"], LOGITS)
        if "cosine_pairs" in expected:
            features = classifier.image_features(evaluation_images())
            cosines = torch.einsum("bme,mce->bmc", features, classifier.text_features()).cpu()
            close(cosines, expected["cosine_pairs"], COSINES)
            for rule, key in {"avg": "mean", "min_entropy": "", "max_confidence": ""}.items():
                close(combine(cosines)[rule], expected[f"cosine_{key or rule}"], COSINES)
