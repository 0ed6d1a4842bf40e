"""Eq. 5 and Propositions 1 to 3 of the M³PL paper, on our towers and attention. docs/analysis.md has the findings."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from clip_patch import kernels
from clip_patch.backbone import Backbone
from clip_patch.edits import Edit, Site
from clip_patch.weights.sources import find_weights

seeds = st.integers(0, 999)
WIDTH = 4


def drawing(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


@pytest.fixture(scope="module")
def tower():
    return Backbone(find_weights("pocket")).vit


@given(seeds, st.integers(1, 3))
def test_equation_5_a_prompt_mixes_into_each_head_of_the_tower(tower, seed, layer):
    draw, block, seen = drawing(seed), tower.blocks[layer], []
    hidden = tower.advance(tower.embed(draw(1, 3, 32, 32).float()), {}, to=layer)
    prompt, heads = draw(1, 1, tower.tower.width).float(), (tower.tower.heads, -1)
    watch = {Site.OUT: lambda attended: seen.append(attended[0, 0].view(heads)) or torch.zeros_like(attended)}
    for tokens in (None, prompt):
        tower.advance(hidden, {layer: Edit(tokens, watch)}, to=layer + 1)
    plain, prompted = seen
    eta = 1 - block.attend_from(torch.cat([hidden.states, prompt], dim=1), 0)[1][0, :, -1:]
    assert_close(prompted, eta * plain + (1 - eta) * block.kv(prompt).view(2, *heads)[1], atol=1e-5, rtol=0)


class Layer:
    """The paper's one-layer model (Eq. 2), with one learnt token p."""

    def __init__(self, query_key, value, p):
        self.query_key, self.value, self.p, self.shift = query_key, value, p, value.T @ p

    def attend(self, first, tokens):
        query = first @ self.query_key * WIDTH**0.5  # the paper does not scale its scores
        return kernels.attend(query[None, None], tokens[None], (tokens @ self.value)[None], 1)[0, 0]

    def __call__(self, tokens):
        """The plain representation (Eq. 3), the prompted one (Eq. 4), and η."""
        scores = tokens[0] @ self.query_key
        total = (scores @ tokens.T).exp().sum()
        prompted = self.attend(tokens[0], torch.cat([self.p[None], tokens]))
        return self.attend(tokens[0], tokens), prompted, total / (total + (scores @ self.p).exp())


@given(seeds)
def test_proposition_1_holds_and_equation_19_has_a_stray_minus(seed):
    draw = drawing(seed)
    vision, text = (Layer(draw(WIDTH, WIDTH) / 2, draw(WIDTH, WIDTH), draw(WIDTH)) for _ in "vt")
    v, prompted_v, eta = vision(draw(5, WIDTH))
    (t_right, prompted_right, eta_right), (t_wrong, prompted_wrong, eta_wrong) = (text(draw(3, WIDTH)) for _ in "ab")
    loss = F.cross_entropy(torch.stack([prompted_right, prompted_wrong]) @ prompted_v, torch.tensor(0))
    between = eta_wrong * t_wrong - eta_right * t_right
    exponent = (
        eta * (eta_right - eta_wrong) * text.shift @ v
        + (1 - eta) * between @ vision.shift
        + (1 - eta) * (eta_right - eta_wrong) * text.shift @ vision.shift
        + eta * between @ v
    )
    assert_close(loss, exponent.exp().log1p())


def margins(images, texts, lengths, prompts):
    """Class 1's score less class -1's, summed over prompts. Attention is even, so L tokens give η = L / (L + 1)."""
    identity = torch.eye(WIDTH, dtype=torch.float64)
    first, second = (
        sum(Layer(0 * identity, identity, p)(text.expand(length, -1))[1] for p in prompts)
        for text, length in zip(texts, lengths, strict=True)
    )
    return images @ (first - second)


@given(seeds, st.integers(1, 9), st.integers(1, 8))
def test_equal_coefficients_change_no_prediction_so_proposition_2_holds_and_3_cannot(seed, length, prompts):
    draw = drawing(seed)
    images, texts = draw(200, WIDTH), draw(2, WIDTH)
    prompted = margins(images, texts, (length, length), draw(prompts, WIDTH))
    assert (prompted > 0).equal(images @ (texts[0] - texts[1]) > 0)


def test_unequal_coefficients_let_a_useful_view_help_and_a_useless_one_harm():
    draw, features = drawing(0), torch.eye(WIDTH, dtype=torch.float64)
    labels = draw(20_000).sign()
    images = draw(20_000, WIDTH) + labels[:, None] * torch.tensor([0.5, 1.5, 0, 0])  # S' holds features 0 and 1

    def accuracy(views):
        return (
            (margins(images, [features[0], -features[0]], (1, 9), 8 * features[views]).sign() == labels).double().mean()
        )

    zero_shot = (images[:, 0].sign() == labels).double().mean()
    assert accuracy([2]) < zero_shot - 0.05 < zero_shot + 0.05 < accuracy([1, 2])
