"""A method with random inputs, ready to take a step on the fast path or on the plain reference."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import open_clip
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import baseline_reference, reference
from clip_patch.backbone import Backbone
from m3pl.config.defaults import TRAINER
from m3pl.config.layers import Layers
from m3pl.data.descriptions import Descriptions
from m3pl.data.transforms import Normalise
from m3pl.evaluation.predictor import Predictor
from m3pl.methods import Classes, Recipe, Teacher
from m3pl.methods.building import build_method, use_own_recipe
from m3pl.methods.registry import METHODS, whole_schema
from m3pl.support.devices import images_at_once
from m3pl.support.processes import Processes
from m3pl.training.stepper import Stepper

# Without fixed words after the context, which the reference's sentences lack.
SETTINGS: dict[str, dict[str, Any]] = {
    "CoOp": {"CTX_INIT": "", "N_CTX": 16},
    "MaPLe": {"CTX_INIT": ""},
    "CoPrompt": {"CTX_INIT": ""},
}
STEPS_WITH_FIXED_TEXT = {
    "MMRL": baseline_reference.mmrl_step,
    "KgCoOp": baseline_reference.kgcoop_step,
    "TCP": baseline_reference.tcp_step,
    "CoPrompt": baseline_reference.coprompt_step,
}


def class_names(count: int) -> list[str]:
    """ImageNet's names, spread evenly over its list; beyond 1,000 they repeat."""
    names = open_clip.IMAGENET_CLASSNAMES
    return list(itertools.islice(itertools.cycle(names[:: max(1, len(names) // count)]), count))


class Workload:
    """A recipe, by default the trainer's usual one, with ``settings`` on top. A ``batch`` of 0 is the recipe's.

    The trainer's own settings go by their last word. A teacher is PromptSRC, by default on the student's backbone.
    """

    def __init__(
        self,
        clip: Backbone,
        trainer: str,
        batch: int,
        names: Sequence[str],
        settings: Mapping[str, Any] | None = None,
        micro_batch: int = 0,
        recipe: Recipe | None = None,
        teacher_clip: Backbone | None = None,
    ) -> None:
        kind, size = METHODS.get(trainer), clip.spec.preprocessing.size
        own = ({} if recipe else SETTINGS.get(trainer.partition("+")[0], {})) | dict(settings or {})
        written = {key: own[name] for key in kind.schema if (name := key.rpartition(".")[2]) in own}
        written |= {key: value for key, value in own.items() if "." in key}
        written |= {TRAINER: trainer, "SEED": 0, "TRAIN.MICRO_BATCH": micro_batch}
        layers = Layers(whole_schema(), [written | ({"DATALOADER.TRAIN_X.BATCH_SIZE": batch} if batch else {})])
        use_own_recipe(layers, kind, recipe.name if recipe else "")
        layers.follow_backbone(clip.spec.preprocessing, kind.depth_limits(clip.spec))
        self.trainer, self.cfg, self.classes = trainer, layers.node(), Classes(tuple(names))
        self.method: Any = build_method(self.cfg, clip, len(names))
        if kind.method.trains_with_descriptions:  # their number does not change the cost of a step
            sentences = {name: [f"a photo of a {name.replace('_', ' ')}."] for name in names}
            self.classes = replace(self.classes, description_file=Descriptions.from_mapping(sentences, ""))
        if kind.method.uses_teacher:
            teacher = Workload(teacher_clip or clip, "PromptSRC", 1, names, {"CTX_INIT": ""}).method
            self.method.teacher = Teacher(teacher, self.classes)
        generator, batch = torch.Generator().manual_seed(0), self.cfg.DATALOADER.TRAIN_X.BATCH_SIZE
        views = (self.method.compared_views,) if self.method.compared_views else ()
        self.images = torch.randn(batch, *views, 3, size, size, generator=generator).to(clip.device)
        self.labels = torch.randint(len(names), (batch,), generator=generator)
        if kind.method.iterative:
            for name, buffer in self.method.named_buffers():  # as if fitted to some shots
                if name == "anchors":
                    buffer.copy_(F.normalize(torch.randn(buffer.shape, generator=generator), dim=-1))
            self.stepper = Stepper(self.method, self.cfg, self.classes, Processes(), self.method.train_step)

    def prepare(self) -> Workload:
        """Do what a run does only once, which on a CPU is without the cost of a step."""
        self.stepper.choose_kernels(self.images, self.labels, 0)
        for objective in self.method.objectives:
            if hasattr(objective, "teacher_text"):
                objective.teacher_text(self.classes)
        if self.method.text_prompts() is None and self.method.vision_prompts() is not None:
            self.method.text_features(self.classes)
        if self.method.uses_teacher:
            self.method.teacher.text_features(self.classes)
        if self.method.trains_with_descriptions:
            self.method.description_features(self.classes)
        self.method.frozen_text_features(self.classes.template, self.classes.names)
        return self

    def step(self) -> dict[str, Tensor]:
        return self.stepper.step(self.images, self.labels, 0, 100)

    def evaluation(self) -> Callable[[], Tensor]:
        """One test batch. The classes are encoded beforehand, as they are once for a whole test set."""
        predictor = Predictor(self.method, self.classes, Normalise(self.cfg.INPUT).to(self.method.clip.device))
        first_views = self.images[:, 0] if self.method.compared_views else self.images
        parts = first_views.split(images_at_once(self.method.clip) or len(self.images))
        return torch.no_grad()(lambda: torch.cat([predictor(images) for images in parts]))

    def plain_evaluation(self, plain: reference.PlainClip) -> Callable[[], Tensor]:
        method, tokens = self.method, plain.tokens(self.classes.names, self.method.wording.length)
        return partial(reference.pair_logits, plain, self.images, tokens, method.text, method.vision)

    def plain_step(self, plain: reference.PlainClip) -> Callable[[], Tensor]:
        """The gradients alone: the reference is spared the optimiser's update."""
        method = self.method
        tokens = plain.tokens(self.classes.names, method.wording and method.wording.length)
        inputs = plain, self.images, self.labels.to(plain.device), tokens
        if self.trainer == "CLIPLoRA":
            return partial(baseline_reference.lora_step, *inputs, method)
        if self.trainer == "PromptKD":
            tokens = plain.tokens(self.classes.names, method.teacher.method.wording.length)
            return partial(baseline_reference.promptkd_step, plain, self.images, tokens, method)
        if step := STEPS_WITH_FIXED_TEXT.get(self.trainer):
            fixed = baseline_reference.fixed_text(plain, plain.tokens(self.classes.names))
            return partial(step, *inputs, fixed, method)
        if self.trainer == "M3PL":
            drawn = (torch.arange(len(self.labels)) % len(method.text)).to(plain.device)
            weight = method.settings.LAMBDA
            return partial(reference.m3pl_step, *inputs, method.text, method.vision, drawn, weight)
        if self.trainer == "CoCoOp":
            net = nn.Sequential(method.hidden, nn.ReLU(), method.shift)
            return partial(reference.cocoop_step, *inputs, method.context, net)
        if self.trainer == "CoOp":
            return lambda: reference.matching_step(*inputs, method.context[None], None)
        return lambda: reference.matching_step(*inputs, method.text, method.vision_prompts()[0])
