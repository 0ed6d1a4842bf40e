"""The base class of every method."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from clip_patch.spec import Spec, TowerSpec
from clip_patch.errors import InputError
from clip_patch.backbone import Backbone
from clip_patch.edits import Edits, prompt_edits
from clip_patch.text import TextStates
from m3pl.config.checks import check_at_least
from m3pl.methods import optim
from m3pl.methods.step import Part, Step
from m3pl.methods.wording import Classes, Wording, check_length, template_rows
from m3pl.registry import METHODS

T = TypeVar("T")
_REMEMBERED = 16


class Recipe(NamedTuple):
    name: str  # of a file in configs/trainers/<Trainer>/
    options: tuple[str, ...] = ()  # KEY VALUE pairs on top of it
    variant: str = ""  # a further level in the output folders, where the lineage has one


class Features(NamedTuple):
    """The unprompted CLIP's unnormalised image features (N, E) without augmentation, and their labels (N,)."""

    features: Tensor
    labels: Tensor


# Further loss terms, by name, from a part of the batch, its image features (b, E) and their pair.
ExtraTerms = Callable[[Part, Tensor, int], dict[str, Tensor]]


def no_terms(part: Part, features: Tensor, pair: int) -> dict[str, Tensor]:
    return {}


class Method(nn.Module):
    """Owns its learnt tensors and nothing else: CLIP is not a submodule, and class names are an input."""

    defaults: ClassVar[dict[str, Any]] = {}  # the keys under TRAINER.<NODE>, beside PREC
    folder: ClassVar[str] = "prompt_learner"  # of its checkpoints
    default_recipe: ClassVar[str] = "default"  # used without --config-file
    iterative: ClassVar[bool] = True  # False if `fit` is all the learning there is
    learns: ClassVar[bool] = True
    uses_unlabelled: ClassVar[bool] = False  # whether its steps read DATASET.UNLABELLED
    # A CUDA graph repeats the first step's kernels. A class sets this, which is not inherited, if its step reads
    # nothing that changes but tensors on the device: not `step.generator`, `step.host_labels` or Python's state.
    replayable: ClassVar[bool] = False
    is_default: ClassVar[bool] = False  # used without --trainer
    keeps_phrase: ClassVar[bool] = False  # whether the rest of CTX_INIT stays as fixed words before the name
    counted_in_epochs: ClassVar[tuple[str, ...]] = ()  # settings that stretch with MAX_EPOCH
    ignored_keys: ClassVar[tuple[str, ...]] = ("SCHEDULER.MIN_LR", "SCHEDULER.WARMUP_STEPS")

    clip: Backbone
    wording: Wording | None = None

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__()
        object.__setattr__(self, "clip", clip)
        self.settings = settings
        self._remembered: dict[Hashable, Any] = {}

    # What a method is

    @classmethod
    def node(cls) -> str:
        return cls.__name__.upper()

    @classmethod
    def config_keys(cls) -> dict[str, Any]:
        """Every key that it reads, in full, with its default."""
        own = {"PREC": "fp16", **cls.defaults}
        return {f"TRAINER.{cls.node()}.{key}": value for key, value in own.items()}

    @classmethod
    def recipe_file(cls, name: str) -> str:
        """Below configs/."""
        return f"trainers/{cls.__name__}/{name}.yaml"

    @classmethod
    def recipe(cls, protocol: str, dataset: str, shots: int) -> Recipe:
        """The published recipe for a protocol, when training on the data set of this config name."""
        return Recipe(cls.default_recipe)

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        """If not, image features never change, and a ResNet backbone will do."""
        return False

    @classmethod
    def tied_to_classes(cls, settings: Mapping[str, Any]) -> str:
        """Why the method cannot predict classes that it was not trained on; empty if it can."""
        return ""

    @classmethod
    def depth_limits(cls, shape: Spec) -> dict[str, int]:
        """The most that each of its depth settings can be on this backbone."""
        text = shape.text.layers
        vision = shape.vision.layers if isinstance(shape.vision, TowerSpec) else text
        limits = {"PROMPT_DEPTH": min(text, vision), "PROMPT_DEPTH_TEXT": text, "PROMPT_DEPTH_VISION": vision}
        return {key: limit for key, limit in limits.items() if key in cls.defaults}

    @classmethod
    def one_pair(cls, config: Mapping[str, Any]) -> dict[str, Any] | None:
        """For distilling: the trainer, with its keys, that has the shape of one of this run's several pairs."""
        return None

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

    def adapt(self, frozen: Tensor) -> Tensor:
        """Without vision prompts: CLIP's own features (B, E), which are cached -> (B, M, E)."""
        return F.normalize(frozen, dim=-1)[:, None]

    def text_features(self, classes: Classes) -> Tensor:
        """(M, C, E), normalised."""
        if edits := self.text_edits():
            return F.normalize(self.clip.text(self.sentences(classes, self.wording), edits), dim=-1)
        return self.frozen_text_features(classes.template, classes.names)[None]

    def prepare(self, classes: Classes) -> Any:
        """All that `logits` needs of the classes. An evaluation calls it once."""
        return self.text_features(classes)

    def logits(self, features: Tensor, prepared: Any) -> Tensor:
        """(B, M, C), scaled. Pair m's image features meet only pair m's text features."""
        return self.clip.logit_scale * torch.einsum("bme,mce->bmc", features, prepared)

    # Training

    def draw(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        """A step's random choices, made on the CPU from the whole batch's labels. They arrive as `step.drawn`."""
        return torch.empty(0)

    def train_step(self, step: Step) -> None:
        text = step.hold(self.text_features)
        extra = self.extra_terms(step, text)
        for part in step.parts():
            features = self.image_features(part.images)
            ce = F.cross_entropy(self.logits(features, text)[:, 0], part.labels)
            part.backward(ce=ce, **extra(part, features[:, 0], 0))

    def extra_terms(self, step: Step, text: Tensor) -> ExtraTerms:
        """Where a plug-in adds to the loss, given the step's held text features."""
        return no_terms

    def fit(self, classes: Classes, train: Callable[[], Features], val: Callable[[], Features] | None) -> None:
        """Learn from frozen features, before any step. Random draws are seeded."""

    def end_epoch(self, done: int, epochs: int) -> None:
        """Called after the last step of epoch ``done``, counted from 1. Keep running state in buffers."""

    def optimizer(self, cfg: CfgNode) -> torch.optim.Optimizer:
        return optim.build_optimizer(list(self.parameters()), cfg.OPTIM)

    def rate(self, cfg: CfgNode, step: int, steps_per_epoch: int) -> float:
        """The learning rate for ``step``, counted from 0."""
        return optim.epoch_rate(cfg.OPTIM, step // steps_per_epoch)

    # The lineage's checkpoints

    @classmethod
    def lineage_settings(cls, tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """The settings that saved tensors imply, or None if they are not this method's."""
        return None

    def lineage_tensors(self) -> dict[str, Tensor]:
        """Views of the learnt tensors, under the lineage's keys."""
        raise InputError(f"The lineage has no checkpoint format for {type(self).__name__}. Use --format prompts.")

    # Helpers for subclasses

    def require(self, **least: float) -> None:
        """Refuse settings below these values."""
        for key, value in least.items():
            full_key = next(known for known in self.config_keys() if known.endswith(f".{key}"))
            check_at_least(full_key, self.settings[key], value)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute once what depends on no learnt tensor."""
        key = (key, self.clip.device, self.clip.text.chunk_tokens)
        if key not in self._remembered:
            if len(self._remembered) == _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[key] = compute()
        value: T = self._remembered[key]
        return value

    def encode_classes(
        self, classes: Classes, prompts: Tensor, wording: Wording | None = None, *, recompute: bool = False
    ) -> Tensor:
        """Normalised text features (M, C, E) for prompts (M, J, n, D), in the method's own wording by default."""
        sentences = self.sentences(classes, wording or self.wording)
        return F.normalize(self.clip.text(sentences, prompt_edits(prompts), recompute=recompute), dim=-1)

    def sentences(self, classes: Classes, wording: Wording | None) -> TextStates:
        """The classes in ``wording``, or without one in the data set's fixed prompt."""

        def embed() -> TextStates:
            tokenizer, names = self.clip.tokenizer, classes.names
            rows = wording.rows(classes, tokenizer) if wording else template_rows(classes.template, names, tokenizer)
            return self.pack(rows, names)

        return self.remember((wording, classes), embed)

    def encode_template(self, template: str, names: Sequence[str]) -> Tensor:
        """Unnormalised features (C, E) of a fixed prompt."""
        return self.clip.text.forward(self.pack(template_rows(template, names, self.clip.tokenizer), names))[0]

    def frozen_text_features(self, template: str, names: tuple[str, ...]) -> Tensor:
        return self.remember((template, names), lambda: F.normalize(self.encode_template(template, names), dim=-1))

    def zero_shot_logits(self, classes: Classes, frozen: Tensor) -> Tensor:
        """(N, C), from CLIP's own features (N, E)."""
        text = self.frozen_text_features(classes.template, classes.names)
        return self.clip.logit_scale * F.normalize(frozen, dim=-1) @ text.T

    def pack(self, rows: Sequence[Sequence[int]], names: Sequence[str]) -> TextStates:
        check_length(rows, names, self.clip.text)
        return self.clip.text.embed(rows)


M = TypeVar("M", bound=type[Method])


def register(method: M) -> M:
    """Make a method available as ``--trainer <class name>``."""
    METHODS.add(method)
    return method
