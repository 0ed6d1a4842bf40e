"""ProDA (Lu et al., 2022): many text prompts, whose class features are treated as one Gaussian.

It follows the code in circulation, that of ml-stat-Sustech/CLIP_Calibration; docs/methods.md has the details.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.config.settings import PUBLISHED, variant
from m3pl.methods import Classes, Method, Role, Step, Wording, prompts, register, setting
from m3pl.methods.base import Passes
from m3pl.methods.wording import POSITIONS

POSITION_CYCLE = ("end", "middle", "end", "front")  # half at the end, a quarter each elsewhere


def _positions(indices: Tensor) -> Tensor:
    """Where each of these prompts puts the class name, as an index into POSITIONS."""
    return torch.tensor([POSITIONS.index(name) for name in POSITION_CYCLE])[indices % len(POSITION_CYCLE)]


def _by_position(indices: Tensor) -> Tensor:
    return indices[_positions(indices).argsort(stable=True)]


def _counts(indices: Tensor) -> tuple[int, ...]:
    return tuple(_positions(indices).bincount(minlength=len(POSITIONS)).tolist())


def upper_bound(images: Tensor, text: Tensor, labels: Tensor) -> Tensor:
    """The bound on the expected cross-entropy, from scaled image features (B, E) and text features (K, C, E).

    The features' dimensions are taken as independent, and their covariance is divided by K + 1.
    """
    mean, squares = text.mean(0), images.square()
    centred = text - mean
    own = centred.index_select(1, labels) * squares  # (K, B, E)
    with_own = torch.einsum("kbe,kce->bc", own, centred)
    variances = squares @ centred.square().sum(0).T - 2 * with_own + with_own.take_along_dim(labels[:, None], dim=1)
    return F.cross_entropy(images @ mean.T + variances / (2 * (len(text) + 1)), labels)


def full_upper_bound(logits: Tensor, labels: Tensor) -> Tensor:
    """The variant v1's, with the full covariance, from each prompt's logits (B, K, C).

    zᵀ(Σcc + Σyy - Σcy - Σyc)z is the variance over prompts of logit c less logit y, so no
    covariance matrix has to be formed.
    """
    margins = logits - logits.take_along_dim(labels[:, None, None], dim=2)
    return F.cross_entropy(margins.mean(1) + margins.var(1, correction=0) / 2, labels)


@register
class ProDA(Method):
    class Settings(Method.Settings):
        N_PROMPTS: int = setting(32, least=2, role=Role.SIZE)
        N_CTX: int = setting(16, least=1, role=Role.SIZE)
        PROMPT_BATCH: int = setting(4, least=2)
        LAMBDA: float = setting(0.1, least=0)
        VARIANT: str = variant()

    purpose = "a distribution over text prompts"
    replayable = True
    default_recipe = "vit_b16"

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        if settings.PROMPT_BATCH > settings.N_PROMPTS:
            raise InputError("TRAINER.PRODA.PROMPT_BATCH must be at most TRAINER.PRODA.N_PROMPTS.")
        self.context = nn.Parameter(prompts.random_prompts(settings.N_PROMPTS, settings.N_CTX, clip.text.tower.width))
        self.order_seed = int(torch.randint(2**31, ()))

    def text_prompts(self) -> Tensor:
        return self.context[:, None]

    def text_features(self, classes: Classes) -> Tensor:
        """Prediction uses the distribution's mean, which is not normalised again."""
        every = _by_position(torch.arange(len(self.context)))
        return self._sample(classes, every.to(self.context.device), _counts(every)).mean(0, keepdim=True)

    def passes(self, batch: int, *, training: bool) -> Passes:
        return Passes(1, 2 * self.settings.PROMPT_BATCH if training else 0)

    def draw(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        """The prompts take turns, in an order that is drawn anew once all have had theirs."""
        size, turn = self.settings.PROMPT_BATCH, 0
        if self.settings.VARIANT == PUBLISHED:
            cycle, turn = divmod(self.step_number, len(self.context) // size)
            generator = torch.Generator().manual_seed(self.order_seed + cycle)
        return _by_position(torch.randperm(len(self.context), generator=generator).split(size)[turn])

    def branch(self, drawn: Tensor, generator: torch.Generator) -> tuple[int, ...]:
        return _counts(drawn)

    def train_step(self, step: Step) -> None:
        text = step.hold(lambda classes: self._sample(classes, step.drawn, step.branch))
        for part in step.parts():
            images = self.image_features(part.images)
            if self.settings.VARIANT == PUBLISHED:
                bound, overlap = upper_bound(self.clip.logit_scale * images[:, 0], text, part.labels), self._overlap()
            else:
                logits = self.logits(images.expand(-1, len(text), -1), text)
                bound, overlap = full_upper_bound(logits, part.labels), self._overlap() / 2
            part.backward(upper_bound=bound, orthogonality=self.settings.LAMBDA * overlap)

    def _sample(self, classes: Classes, chosen: Tensor, counts: Sequence[int]) -> Tensor:
        """Features (K, C, E) under the chosen prompts, of which ``counts`` put the name in each of POSITIONS."""
        groups = self.text_prompts().index_select(0, chosen).split(list(counts))
        return torch.cat([
            self.encode_classes(classes, contexts, Wording(self.settings.N_CTX, position=position))
            for position, contexts in zip(POSITIONS, groups, strict=True)
            if len(contexts)
        ])  # fmt: skip

    def _overlap(self) -> Tensor:
        """Semantic orthogonality: the mean |cos| between two of all the prompts, without a class name."""
        bare = self.encode_classes(Classes(("",)), self.text_prompts(), Wording(self.settings.N_CTX))[:, 0]
        return 2 * (bare @ bare.T).abs().triu(1).sum() / (len(bare) * (len(bare) - 1))
