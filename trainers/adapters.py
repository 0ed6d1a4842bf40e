"""Small networks on CLIP's frozen image features, which are then classified against the fixed prompts."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from m3pl.methods import Classes, Features, Method, Role, register, setting
from m3pl.support.logs import progress

from .dfr import inferred_groups
from .linear_probe import LinearProbe


@register
class Adapter(Method):
    """The ERM adapter (Gao et al., 2023): a residual two-layer network, trained by cross-entropy."""

    class Settings(Method.Settings):
        HIDDEN: int = setting(128, least=1, role=Role.SIZE)
        STEPS: int = setting(1000, least=1)
        BATCH_SIZE: int = setting(128, least=1)
        LR: float = setting(3e-3, least=0)

    default_recipe = "vit_b16"
    recipes = LinearProbe.recipes
    iterative = False

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.down = nn.Linear(clip.embed_size, settings.HIDDEN)
        self.up = nn.Linear(settings.HIDDEN, clip.embed_size, bias=False)
        nn.init.zeros_(self.up.weight)  # so that it starts as zero-shot CLIP

    def adapt(self, frozen: Tensor) -> Tensor:
        features = F.normalize(frozen, dim=-1)
        return F.normalize(features + self.up(F.relu(self.down(features))), dim=-1)[:, None]

    def fit(self, classes: Classes, train: Callable[[], Features], val: Callable[[], Features] | None) -> None:
        loss = self.objective(classes, train())
        optimizer = torch.optim.SGD(self.parameters(), self.settings.LR, momentum=0.9, weight_decay=5e-5)
        for _ in progress(range(self.settings.STEPS), "Steps"):
            optimizer.zero_grad()
            torch.autograd.backward(loss())
            optimizer.step()
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise InputError(f"The adapter diverged. Lower TRAINER.{type(self).__name__.upper()}.LR.")

    def objective(self, classes: Classes, images: Features) -> Callable[[], Tensor]:
        """The loss of a fresh random batch."""
        return lambda: self.cross_entropy(classes, images, torch.ones(len(images.labels)))

    def cross_entropy(self, classes: Classes, images: Features, odds: Tensor) -> Tensor:
        rows = odds.multinomial(self.settings.BATCH_SIZE, replacement=True)
        logits = self.logits(self.adapt(images.features[rows]), self.prepare(classes))
        return F.cross_entropy(logits[:, 0], images.labels[rows])


@register
class ContrastiveAdapter(Adapter):
    """Zhang and Ré (2022): images that zero-shot gets wrong are pulled to those of their class that it gets right."""

    class Settings(Adapter.Settings):
        POSITIVES: int = setting(64, least=1)
        NEGATIVES: int = setting(64, least=1)
        TEMPERATURE: float = setting(0.1, least=1e-3)

    def objective(self, classes: Classes, images: Features) -> Callable[[], Tensor]:
        frozen, labels = F.normalize(images.features, dim=-1), images.labels
        inferred = inferred_groups(self, classes, Features(frozen, labels))
        wrong = inferred % 2 == 1
        sizes = inferred.bincount(minlength=2 * len(classes))
        odds = (1 / sizes[inferred]).cpu()  # right and wrong images of each class are drawn equally often
        anchors = (wrong & (sizes[2 * labels] > 0)).nonzero()[:, 0]

        def contrast() -> Tensor:
            anchor = anchors[torch.randint(len(anchors), ())]
            same = labels == labels[anchor]
            right = (same & ~wrong).nonzero()[:, 0]
            positives = right[torch.randperm(len(right))[: self.settings.POSITIVES]]
            nearness = (frozen @ frozen[anchor]).masked_fill(same, -torch.inf)
            negatives = nearness.topk(min(self.settings.NEGATIVES, int((~same).sum()))).indices
            adapted = self.adapt(frozen[torch.cat([anchor[None], positives, negatives])])[:, 0]
            near, far = (adapted[1:] @ adapted[0] / self.settings.TEMPERATURE).tensor_split([len(positives)])
            return F.softplus(far.logsumexp(0) - near).mean()  # each positive against all the negatives

        return lambda: self.cross_entropy(classes, images, odds) + (contrast() if len(anchors) else 0)
