"""Train one prompt pair to predict as a run's whole ensemble does. No label is read."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import torch
from torch.nn import functional as F
from yacs.config import CfgNode

from clip_patch.errors import InputError
from clip_patch.weights.files import file_digest
from m3pl import CONFIGS
from m3pl.checkpoints.checkpoint import Checkpoint
from m3pl.checkpoints.store import read_checkpoint
from m3pl.classifier import Classifier, load
from m3pl.config.defaults import BACKBONE, TRAINER
from m3pl.config.parsing import read_yaml
from m3pl.config.resolve import Layers
from m3pl.console import say
from m3pl.engine.build import method_settings
from m3pl.methods import Classes, Method, Step
from m3pl.registry import METHODS

TEACHER = "DISTILL.TEACHER"
_FROM_THE_TEACHER = ("DATASET.", "INPUT.", "SEED", "TEST.SPLIT", BACKBONE)


def follow_teacher(layers: Layers) -> Checkpoint:
    """Take the teacher's data and backbone, and the trainer that is one pair of it. Returns its checkpoint."""
    teacher = read_checkpoint(layers.flat()[TEACHER])
    student = METHODS.get(teacher.trainer).one_pair(layers.defaults | teacher.config)
    if student is None:
        raise InputError(f"{teacher.path} is of {teacher.trainer}, which has no ensemble of pairs to distil.")
    if teacher.unfinished:
        raise InputError(f"{teacher.path} is from a run that stopped after epoch {teacher.epoch}. Finish it first.")
    if layers.flat()[TRAINER] not in ("", student[TRAINER]):
        raise InputError(f"Distilling {teacher.trainer} gives {student[TRAINER]}. Leave out --trainer.")
    layers.inherit(
        {key: value for key, value in teacher.config.items() if key.startswith(_FROM_THE_TEACHER)}, whole=True
    )
    recipe = CONFIGS / METHODS.get(student[TRAINER]).recipe_file("distilled")
    layers.saved |= student | read_yaml(recipe, layers.defaults) | {"RECIPE": recipe.stem}
    layers.adjusted[f"{TEACHER}_SHA256"] = file_digest(teacher.path)  # another teacher makes another run
    return teacher


class Distillation:
    def __init__(self, student: Method, cfg: CfgNode, classes: Classes) -> None:
        self.student, self.cfg = student, cfg
        extra = (name for name in cfg.DISTILL.CLASSES if name not in classes.names)
        self.classes = replace(classes, names=(*classes.names, *extra))

    @cached_property
    def teacher(self) -> Classifier:
        """Loaded for the first step, so that evaluating the student never needs it."""
        cfg, precision = self.cfg, method_settings(self.cfg).PREC
        return load(
            cfg.DISTILL.TEACHER, self.classes.names, cfg.MODEL.BACKBONE.NAME, self.student.clip.device, precision
        )

    @torch.no_grad()
    def start_from_first_pair(self) -> None:
        teacher, student = self.teacher.method, self.student
        sides = (student.text_prompts(), teacher.text_prompts()), (student.vision_prompts(), teacher.vision_prompts())
        for own, theirs in sides:
            if own is not None and theirs is not None and own.shape[1:] == theirs.shape[1:]:
                own.copy_(theirs[:1])
            else:
                say("The student's prompts have another shape than the teacher's, and start afresh")

    def train_step(self, step: Step) -> None:
        text = step.hold(self.student.text_features)
        for part in step.parts():
            for name, images in (("kl", part.images), ("kl_unlabelled", part.unlabelled)):
                if images is not None:
                    wanted = self.teacher(images).log_softmax(1)  # frozen, so it keeps no activations
                    own = self.student.logits(self.student.image_features(images), text)[:, 0].log_softmax(1)
                    part.backward(**{name: F.kl_div(own, wanted, reduction="batchmean", log_target=True)})
