"""Skip Tuning (Wu et al., 2025): fine-tune both towers' upper blocks, against the classes most like each batch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from clip_patch.rows import Rows, encode_rows
from m3pl.methods import Classes, Edit, Method, Part, Recipe, Recipes, Role, Step, optim, register, setting
from m3pl.methods.base import Passes
from m3pl.methods.recipes import Protocol, protocols
from m3pl.support.devices import sent_to

FEWEST_SHOTS_FOR_ONE_CLASS, DECAY_SPAN = 4, 5
_TEMPLATES = {
    "imagenet": "a photo of a {}.", "sun397": "a photo of a {}.", "caltech101": "itap of a {}.", "dtd": "itap of a {}.",
    "eurosat": "a centered satellite photo of {}.", "fgvc_aircraft": "a bright photo of a {}, a type of aircraft.",
    "food101": "a photo of the nice {}.", "oxford_flowers": "a close-up photo of a {}.",
    "oxford_pets": "a bad photo of a {}, a type of pet.", "stanford_cars": "a photo of the {}, a type of car.",
    "ucf101": "a photo of a {}, a type of sport.",
}  # fmt: skip


def _published(protocol: Protocol, dataset: str, shots: int) -> Recipe:
    """A target of transfer gets its data set's usual prompt, and not one that was chosen for it."""
    name = "cross_datasets" if protocol.transfers else protocol.name
    options: dict[str, Any] = {}
    if dataset in _TEMPLATES and not protocol.transfers:
        options["DATASET.TEMPLATE"] = _TEMPLATES[dataset]
    if dataset in ("imagenet", "sun397", "food101"):
        options["OPTIM.MAX_EPOCH"] = 10 if protocol is protocols.FEW_SHOT else 5
    return Recipe(f"vit_b16_{name}", options)


@register
class SkipTuning(Method):
    class Settings(Method.Settings):
        START_LAYER: int = setting(6, least=0, role=Role.DEPTH)
        TOP_RATIO: float = setting(0.5, least=0)  # of the classes that are always kept; above 1, their number
        MAX_TOP: int = setting(50, least=1)
        LAMBDA: float = setting(0.3, least=0.01)
        IMAGE_LR_MULT: float = setting(0.25, least=0)  # OPTIM.LR is the text tower's

    purpose = "strong on base and new classes; a saved model is half the backbone"
    node, folder, default_recipe = "SKIP", "learnable_params", "vit_b16_base2new"
    recipes = Recipes(_published)

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.text, self.vision = (
            tower.copy_blocks(range(settings.START_LAYER, tower.tower.layers)).extend(filter(None, [tower.copy_head()]))
            for tower in (clip.text, clip.vit)
        )
        self._rank_seed = int(torch.randint(2**31, ()))

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        return True

    def passes(self, batch: int, *, training: bool) -> Passes:
        tuned = 1 - self.settings.START_LAYER / self.clip.vit.tower.layers
        return Passes(1 + 2 * tuned, 3 * tuned * min(self.settings.TOP_RATIO, 1)) if training else Passes(1, 0)

    def text_edits(self) -> dict[int, Edit]:
        return {index: Edit(block=block) for index, block in enumerate(self.text, self.settings.START_LAYER)}

    def vision_edits(self) -> dict[int, Edit]:
        return {index: Edit(block=block) for index, block in enumerate(self.vision, self.settings.START_LAYER)}

    def batches(self, labels: Tensor, order: Tensor, size: int, generator: torch.Generator) -> Sequence[Tensor]:
        """Each holds one class, drawn evenly from those that can still fill one."""
        if labels.bincount().min() < max(size, FEWEST_SHOTS_FOR_ONE_CLASS):
            return super().batches(labels, order, size, generator)
        by_class = order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())
        left, batches = [list(rows.split(size)[: len(rows) // size]) for rows in by_class], []
        while left:
            place = int(torch.randint(len(left), (), generator=generator))
            batches.append(left[place].pop())
            if not left[place]:
                del left[place]
        return batches

    def kept_ranks(self, count: int) -> Tensor:
        """(C,): which places in the order of likeness are kept. It is the same at every step."""
        ratio, decay = self.settings.TOP_RATIO, self.settings.LAMBDA
        top = (
            count
            if ratio == 1
            else min(int(ratio) if ratio > 1 else math.ceil(ratio * count), self.settings.MAX_TOP, count)
        )
        floor = math.exp(-DECAY_SPAN / decay)
        chances = ((-torch.linspace(0, DECAY_SPAN, count - top) / decay).exp() - floor) / (1 - floor)
        drawn = torch.rand(count - top, generator=torch.Generator().manual_seed(self._rank_seed)) < chances
        return F.pad(drawn & (count - top > 1), (top, 0), value=True)

    def train_step(self, step: Step) -> None:
        def encode(part: Part) -> Tensor:
            return self.image_features(part.images)[:, 0]

        whole_batch, chosen = step.whole_batch(encode, self.clip.embed_size), None
        for part in step.parts():
            features = encode(part)
            chosen = chosen or self._choose(step, features.detach() if whole_batch is None else whole_batch)
            kept, text = chosen
            labels = (part.labels[:, None] == kept).int().argmax(1)
            part.backward(ce=F.cross_entropy(self.clip.logit_scale * features @ text.T, labels))

    def optimizer(self, cfg: CfgNode) -> torch.optim.Optimizer:
        optimizer = optim.build_optimizer(list(self.text.parameters()), cfg.OPTIM)
        optimizer.add_param_group(
            {"params": self.vision.parameters(), "lr": cfg.OPTIM.LR * self.settings.IMAGE_LR_MULT}
        )
        return optim.with_momentum(optimizer) if isinstance(optimizer, torch.optim.SGD) else optimizer

    def group_rate(self, cfg: CfgNode, own: float, step: int, steps_per_epoch: int) -> float:
        if step < cfg.OPTIM.WARMUP_EPOCH * steps_per_epoch:  # both towers warm up at one rate
            return self.rate(cfg, step, steps_per_epoch)
        return super().group_rate(cfg, own, step, steps_per_epoch)

    def _choose(self, step: Step, features: Tensor) -> tuple[Tensor, Tensor]:
        """The classes to keep, and their text features. Those of the batch rank first, and are never dropped."""
        classes, cache = step.classes, self.text_cache
        likeness = (features @ self.frozen_text_features(classes.template, classes.names).T).amax(0)
        is_kept = self.kept_ranks(len(classes)) | (torch.arange(len(classes)) < len(step.host_labels.unique()))
        ranked = likeness.index_fill(0, step.labels, torch.inf).argsort(descending=True)
        kept = ranked[sent_to(is_kept.nonzero()[:, 0], ranked.device)]
        tower, start = self.clip.text, self.settings.START_LAYER
        rows = cache.remember((Rows, classes), lambda: Rows.of(tower, cache.sentences(classes, None), start))

        def encode(_: Classes) -> Tensor:
            return F.normalize(encode_rows(tower, rows.take(kept), self.text_edits(), cache.chunk_tokens), dim=-1)

        return kept, step.hold(encode, shared_out=False)
