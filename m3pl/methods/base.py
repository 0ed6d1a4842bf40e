"""The base class of every method, and of the further loss terms that a method can hold."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from clip_patch.edits import Edits, of_pairs, pair_count, prompt_edits
from m3pl.config.settings import PRECISIONS, Role, Setting, defaults_of, setting
from m3pl.config.settings import Settings as AnySettings
from m3pl.methods import optim
from m3pl.methods.recipes import Recipes
from m3pl.methods.recordings import Recordings
from m3pl.methods.step import Part, Step
from m3pl.methods.text_cache import TextCache
from m3pl.methods.wording import Classes, Wording

# In a plain `defaults` dict, the lineage's own names for depths keep their meaning.
_LINEAGE_DEPTHS = {
    "PROMPT_DEPTH": Role.DEPTH,
    "PROMPT_DEPTH_TEXT": Role.TEXT_DEPTH,
    "PROMPT_DEPTH_VISION": Role.VISION_DEPTH,
}


class _Labelled(NamedTuple):
    features: Tensor
    labels: Tensor


class Features(_Labelled):
    """The frozen backbone's unnormalised image features (N, E) without augmentation, and their labels (N,)."""

    groups: Tensor | None = None  # (N,), where the data has them. It is no field, so the pair still unpacks

    def take(self, rows: Tensor) -> Features:
        taken = Features(self.features[rows], self.labels[rows])
        taken.groups = None if self.groups is None else self.groups[rows]
        return taken


class Shots(Protocol):
    """The training images' frozen features. View 0 has no augmentation, and each later one is another draw of it."""

    def __call__(self, view: int = 0) -> Features: ...


class Passes(NamedTuple):
    """What a step or a prediction costs, in forward passes. A backward pass counts as one more."""

    image: float  # for each image
    text: float  # over all the classes' sentences, for the whole batch


class Candidate(NamedTuple):
    """A method that `m3pl.fit` tries by itself."""

    rank: int  # the lower, the simpler and cheaper
    settings: Mapping[str, Any] = {}  # its own, for images that are encoded once
    several_labels: bool = False  # whether its `fit` takes marks (N, C) as labels
    keeps_images: bool = False  # whether it grows with them, and so suits only a few thousand


class LineageFormat(NamedTuple):
    """How a method's tensors lie in the checkpoints of its authors' code."""

    settings: Callable[[Mapping[str, Tensor]], dict[str, Any] | None]  # what saved tensors imply; None if another's
    views: Callable[[Any], dict[str, Tensor] | None]  # of a method's tensors, under the authors' keys


# Further loss terms, by name, from a part of the batch, its image features (b, E) and their pair.
Terms = Callable[[Part, Tensor, int], dict[str, Tensor]]


class Objective:
    """Loss terms that can join any prompt method's own. Its running state lies in the method's buffers."""

    class Settings(AnySettings):
        pass

    purpose: ClassVar[str] = ""  # for `m3pl list`, of a method that it is added to
    node: ClassVar[str] = ""  # its keys start with TRAINER.<node>, if they are not among the method's own
    uses_unlabelled: ClassVar[bool] = False
    replayable: ClassVar[bool] = False
    image_passes: ClassVar[int] = 0  # further ones, for each image of a step

    def __init__(self, method: Method, settings: Any, class_count: int) -> None:
        self.method, self.settings = method, settings

    def fit(self, classes: Classes, train: Callable[[], Features]) -> None:
        """Learn from frozen features, before any step."""

    def terms(self, step: Step, text: Tensor) -> Terms:
        """Called once a step, with its held text features (M, C, E)."""
        return lambda *_: {}


class Method(nn.Module):
    """Owns its learnt tensors and nothing else: the backbone is not a submodule, and class names are an input."""

    class Settings(AnySettings):
        """The keys under TRAINER.<NODE>."""

        PREC: str = setting("fp16", choices=PRECISIONS, role=Role.PRECISION)

    purpose: ClassVar[str] = ""  # for `m3pl list`
    candidate: ClassVar[Candidate | None] = None  # this is not inherited
    judges_classes_together: ClassVar[bool] = False  # whether a class's logit depends on the others that are asked for
    defaults: ClassVar[dict[str, Any]] = {}  # a short way to write `Settings`, without types or bounds
    node: ClassVar[str] = ""  # if it is not the class's name in capitals
    folder: ClassVar[str] = "prompt_learner"  # of its checkpoints
    default_recipe: ClassVar[str] = "default"  # used without --config-file
    recipes: ClassVar[Recipes] = Recipes()
    lineage: ClassVar[LineageFormat | None] = None
    objective_types: ClassVar[tuple[type[Objective], ...]] = ()
    iterative: ClassVar[bool] = True  # False if `fit` is all the learning there is
    learns: ClassVar[bool] = True
    uses_unlabelled: ClassVar[bool] = False  # whether its steps read DATASET.UNLABELLED
    # A CUDA graph repeats a step's kernels. A class sets this, which is not inherited, if its step reads nothing that
    # changes but `step.branch` and tensors on the device: not `step.generator`, `step.host_labels` or Python's state.
    replayable: ClassVar[bool] = False
    is_default: ClassVar[bool] = False  # used without --trainer
    keeps_phrase: ClassVar[bool] = False  # whether the rest of CTX_INIT stays as fixed words before the name
    other_keys: ClassVar[dict[str, Any]] = {}  # that its authors' configs have outside its node, with their defaults
    search_space: ClassVar[dict[str, Sequence[Any]]] = {}  # for `m3pl search`, by its settings' names
    ignored_keys: ClassVar[tuple[str, ...]] = ("SCHEDULER.MIN_LR", "SCHEDULER.WARMUP_STEPS")

    clip: Backbone
    wording: Wording | None = None
    step_number = 0  # of the step that is being taken, from 0; for `draw`
    step_count = sys.maxsize  # of the whole run, once a trainer has said it
    memory_share = 1.0  # what a step holds for an image, over what a backward pass through the whole tower would
    views = 0  # if above 0, training repeats so many views of each image, the first without augmentation

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "defaults" in vars(cls):
            names = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.Settings"}  # for pickle
            untyped = type("Settings", (Method.Settings,), names)
            vars(untyped)["fields"].update(_untyped_fields(cls.defaults, cls.Settings.fields))
            type.__setattr__(cls, "Settings", untyped)
        cls.defaults = defaults_of(cls.Settings.fields)

    def __init__(self, clip: Backbone, settings: Any, class_count: int) -> None:
        super().__init__()
        object.__setattr__(self, "clip", clip)
        self.settings, self.text_cache, self.recordings = settings, TextCache(clip), Recordings(clip.device)
        self.objectives: list[Objective] = []  # made once the method is whole

    # What a method is

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        """Whether it edits the vision tower. If not, a ResNet backbone will do."""
        return False

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        """Why the method cannot predict classes that it was not trained on; empty if it can."""
        return ""

    @classmethod
    def cost(cls) -> str:
        """Of training, for `m3pl list`."""
        if not cls.iterative:
            return "frozen passes only" if cls.learns else "no training"
        towers = "both towers" if cls.prompts_vision(cls.defaults) else "the text tower"
        return f"steps through {towers}"

    @classmethod
    def one_pair(cls, config: Mapping[str, Any]) -> dict[str, Any] | None:
        """For distilling: the trainer, with its keys, that has the shape of one of this run's several pairs."""
        return None

    def planned_steps(self, labels: Tensor, batch: int) -> int:
        """How many steps to take on images with these labels, where OPTIM.MAX_EPOCH is 0; 0 if it goes by epochs."""
        return 0

    def passes(self, batch: int, *, training: bool) -> Passes:
        """For the estimate of a run's time."""
        vision, text = self.vision_edits(), self.text_edits()
        if training:
            return Passes(2 * pair_count(vision) if vision else 1, 2 * pair_count(text) if text else 0)
        return Passes(pair_count(vision), 0)

    # Inference

    def text_prompts(self) -> Tensor | None:
        """(M, J, n, Dt), to fill `wording`; None for the data set's fixed prompt."""
        return None

    def vision_prompts(self) -> Tensor | None:
        """(M, J, n, Dv); None to leave the vision tower alone."""
        return None

    def text_edits(self) -> Edits:
        """By block. Without a `wording`, they act on the data set's fixed prompt."""
        return prompt_edits(self.text_prompts())

    def vision_edits(self) -> Edits:
        return prompt_edits(self.vision_prompts())

    def image_features(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, M, E), normalised."""
        if edits := self.vision_edits():
            return F.normalize(self.clip.vit.encode_pairs(images, edits), dim=-1)
        return self.adapt(self.clip.vision(images))

    def attention(self, images: Tensor) -> Tensor | None:
        """(B, M, rows, columns): where each pair looks, for `m3pl analyze`. None if as the frozen model does."""
        if not (edits := self.vision_edits()):
            return None
        hidden, each = self.clip.vit.shared(images, edits), range(pair_count(edits))
        return torch.stack([self.clip.vit.attention(hidden, of_pairs(edits, slice(m, m + 1))) for m in each], dim=1)

    def frozen_features(self, images: Tensor, keys: Sequence[Hashable] | None = None) -> Tensor:
        """(B, E), for `fit`. A method that records more of this pass keeps that under the images' ``keys``."""
        features: Tensor = self.clip.vision(images)
        return features

    def frozen_and_own_features(self, images: Tensor, keys: Sequence[Hashable] | None = None) -> tuple[Tensor, Tensor]:
        """`frozen_features` and `image_features`, from one pass where that can be."""
        frozen = self.frozen_features(images, keys)
        return frozen, self.adapt(frozen) if self.reads_frozen_features else self.image_features(images)

    @property
    def reads_frozen_features(self) -> bool:
        """Whether `adapt` gives what `image_features` does, so that the backbone's own features can be cached."""
        is_plain = getattr(self.image_features, "__func__", None) is Method.image_features
        return is_plain and not self.vision_edits()

    def adapt(self, frozen: Tensor) -> Tensor:
        """Without vision edits: the backbone's own features (B, E), which are cached -> (B, M, E)."""
        return F.normalize(frozen, dim=-1)[:, None]

    def text_features(self, classes: Classes) -> Tensor:
        """(M, C, E), normalised."""
        if edits := self.text_edits():
            return self.encode_classes(classes, edits)
        return self.frozen_text_features(classes.template, classes.names)[None]

    def prepare(self, classes: Classes) -> Any:
        """All that `logits` needs of the classes. An evaluation calls it once."""
        return self.text_features(classes)

    def logits(self, features: Tensor, prepared: Any) -> Tensor:
        """(B, M, C), scaled. Pair m's image features meet only pair m's text features."""
        return self.clip.logit_scale * torch.einsum("bme,mce->bmc", features, prepared)

    # Training

    def batches(self, labels: Tensor, order: Tensor, size: int, generator: torch.Generator) -> Sequence[Tensor]:
        """An epoch's rows, from all rows in shuffled ``order``. Every epoch must have as many batches."""
        count = max(1, len(order) // size)  # an incomplete one is dropped, unless it is the only one
        return torch.split(order, size)[:count]

    def draw(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        """A step's random choices, made on the CPU from the whole batch's labels. They arrive as `step.drawn`."""
        return torch.empty(0)

    def branch(self, drawn: Tensor, generator: torch.Generator) -> Hashable:
        """A choice that decides which kernels run. It arrives as `step.branch`, and each value gets a CUDA graph."""
        return None

    def train_step(self, step: Step) -> None:
        text = step.hold(self.text_features)
        further = self.objective_terms(step, text)
        for part in step.parts():
            features = self.image_features(part.images)
            ce = F.cross_entropy(self.logits(features, text)[:, 0], part.labels)
            part.backward(ce=ce, **further(part, features[:, 0], 0))

    def fit(self, classes: Classes, train: Shots, val: Callable[[], Features] | None) -> None:
        """Learn from frozen features, before any step. Random draws are seeded."""

    def end_epoch(self, done: int, epochs: int) -> None:
        """Called after the last step of epoch ``done``, counted from 1. Keep running state in buffers."""

    def optimizer(self, cfg: CfgNode) -> torch.optim.Optimizer:
        return optim.build_optimizer(list(self.parameters()), cfg.OPTIM)

    def rate(self, cfg: CfgNode, step: int, steps_per_epoch: int) -> float:
        """OPTIM.LR as scheduled for ``step``, from 0. A group with a rate of its own follows in proportion."""
        return optim.epoch_rate(cfg.OPTIM, step // steps_per_epoch)

    def group_rate(self, cfg: CfgNode, own: float, step: int, steps_per_epoch: int) -> float:
        """For a parameter group that started at the rate ``own``."""
        scheduled, configured = self.rate(cfg, step, steps_per_epoch), cfg.OPTIM.LR
        return scheduled if own == configured else own * (scheduled / configured if configured else 1)

    # Helpers for subclasses

    def objective_terms(self, step: Step, text: Tensor) -> Terms:
        each = [objective.terms(step, text) for objective in self.objectives]
        return lambda *inputs: {name: term for terms in each for name, term in terms(*inputs).items()}

    def encode_classes(
        self, classes: Classes, edits: Edits | Tensor, wording: Wording | None = None, *, recompute: bool = False
    ) -> Tensor:
        """Normalised text features (M, C, E) under edits or prompts (M, J, n, D), by default in its own wording."""
        edits = prompt_edits(edits) if isinstance(edits, Tensor) else edits
        first = self.clip.text.first_edited(edits, 0) if edits else 0
        sentences = self.text_cache.sentences(classes, wording or self.wording, first)
        return F.normalize(self.clip.text(sentences, edits, recompute=recompute), dim=-1)

    def frozen_text_features(self, template: str, names: tuple[str, ...]) -> Tensor:
        """(C, E), normalised, and computed once."""
        return self.text_cache.frozen_features(template, names)


def _untyped_fields(defaults: Mapping[str, Any], inherited: Mapping[str, Setting]) -> dict[str, Setting]:
    """A whole-number default says nothing of the type, so it takes any number."""
    return {
        name: replace(inherited[name], default=value)
        if name in inherited
        else Setting(value, role=_LINEAGE_DEPTHS.get(name), fractional=name not in _LINEAGE_DEPTHS)
        for name, value in defaults.items()
    }
