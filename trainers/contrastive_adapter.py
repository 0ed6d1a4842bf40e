"""The contrastive adapter (Zhang and Ré, 2022), as in their code for Waterbirds.

Epochs alternate. One pulls each image that zero-shot gets wrong to those of its class that it gets right, and from its
nearest of other classes. The next is cross-entropy, with every pair of a class and a zero-shot guess drawn alike.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.config.settings import PUBLISHED, variant
from m3pl.methods import Classes, Features, register, setting
from m3pl.support.logs import progress, say

from .adapters import Adapter
from .dfr import worst_group_accuracy


def contrast(adapted: Tensor, positives: int, is_negative: Tensor, temperature: float) -> Tensor:
    """``adapted`` holds the anchor, its positives and its neighbours. Each positive meets all the negatives."""
    near, far = (adapted[1:] @ adapted[0] / temperature).tensor_split([positives])
    return F.softplus(far[is_negative].logsumexp(0) - near).mean()


def _some(rows: Tensor, most: int) -> Tensor:
    return rows[torch.randperm(len(rows))[:most]]


@register
class ContrastiveAdapter(Adapter):
    class Settings(Adapter.Settings):
        EPOCHS: int = setting(100, least=1)
        STEPS: int = setting(0, least=0, formerly=1000)  # it stops after the epoch that reaches these; 0 does not
        LR: float = setting(1e-3, least=0, formerly=3e-3)
        POSITIVES: int = setting(2048, least=1, formerly=64)
        NEGATIVES: int = setting(2048, least=1, formerly=64)  # drawn from twice as many nearest neighbours
        GROUP_SIZE: int = setting(500, least=2)
        TEMPERATURE: float = setting(0.1, least=1e-3)
        VARIANT: str = variant()

    purpose = "group robustness, with an adapter"

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        if settings.VARIANT == PUBLISHED:
            self.down = nn.Linear(clip.embed_size, settings.HIDDEN, bias=False)
            self.norm, self.up = nn.BatchNorm1d(settings.HIDDEN), nn.Linear(settings.HIDDEN, clip.embed_size)

    def adapt(self, frozen: Tensor) -> Tensor:
        if self.settings.VARIANT != PUBLISHED:
            return super().adapt(frozen)
        return F.normalize(self.up(F.relu(self.norm(self.down(frozen)))), dim=-1)[:, None]

    def fit(self, classes: Classes, train: Callable[[], Features], val: Callable[[], Features] | None) -> None:
        if self.settings.VARIANT != PUBLISHED:
            raise InputError("TRAINER.CONTRASTIVEADAPTER.VARIANT v1 only reads stored runs. Leave it out to train.")
        images, text, held = train(), self.prepare(classes), val() if val else None
        guesses, optimizer = (images.features @ text[0].T).argmax(1), self.sgd()
        steps, best = 0, (-1.0, 0, self.state_dict())
        for epoch in progress(range(self.settings.EPOCHS), "Epochs"):
            self.train()
            for _ in (
                self._balanced_epoch(images, guesses, text) if epoch % 2 else self._contrastive_epoch(images, guesses)
            ):
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
            self.refuse_divergence()
            self.eval()
            with torch.no_grad():
                score = (
                    worst_group_accuracy(self.logits(self.adapt(held.features), text)[:, 0], held) if held else epoch
                )
            if score >= best[0]:
                best = score, epoch, copy.deepcopy(self.state_dict())
            if 0 < self.settings.STEPS <= steps:
                break
        say(f"The contrastive adapter keeps epoch {best[1] + 1}")
        self.load_state_dict(best[2])

    def _contrastive_epoch(self, images: Features, guesses: Tensor) -> Iterator[None]:
        """It yields whenever a step's gradient is complete: the sum over BATCH_SIZE anchors."""
        settings, labels, directions = self.settings, images.labels, F.normalize(images.features, dim=-1)
        is_right = guesses == labels
        anchors = (~is_right & torch.isin(labels, labels[is_right])).nonzero()[:, 0]
        for batch in _some(anchors, len(anchors)).split(settings.BATCH_SIZE) if len(anchors) else ():
            for anchor in batch:
                positives = _some((is_right & (labels == labels[anchor])).nonzero()[:, 0], settings.POSITIVES)
                nearest = (directions @ directions[anchor]).topk(min(2 * settings.NEGATIVES + 1, len(labels))).indices
                neighbours = _some(nearest[1:], settings.NEGATIVES)
                if (is_negative := labels[neighbours] != labels[anchor]).any():
                    adapted = self.adapt(images.features[torch.cat([anchor[None], positives, neighbours])])[:, 0]
                    torch.autograd.backward(contrast(adapted, len(positives), is_negative, settings.TEMPERATURE))
            yield

    def _balanced_epoch(self, images: Features, guesses: Tensor, text: Tensor) -> Iterator[None]:
        groups, size = images.labels * text.shape[1] + guesses, self.settings.GROUP_SIZE
        members = [(groups == group).nonzero()[:, 0] for group in groups.unique()]
        drawn = torch.cat(
            [rows[torch.ones(len(rows)).multinomial(size, replacement=len(rows) < size)] for rows in members]
        )
        for rows in _some(drawn, len(drawn)).split(max(2, self.settings.BATCH_SIZE)):
            if len(rows) > 1:  # batch normalisation needs two
                logits = self.logits(self.adapt(images.features[rows]), text)[:, 0]
                torch.autograd.backward(F.cross_entropy(logits, images.labels[rows]))
                yield
