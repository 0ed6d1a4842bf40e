"""What a set of weights needs around it: shapes, activation, pooling, causality and preprocessing."""

from __future__ import annotations

from dataclasses import dataclass

from .errors import InputError


@dataclass(frozen=True)
class TowerSpec:
    width: int
    layers: int
    heads: int
    activation: str = "quick_gelu"  # or gelu, or gelu_tanh
    eps: float = 1e-5


@dataclass(frozen=True)
class ResNetSpec:
    width: int
    layers: tuple[int, ...]
    heads: int


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    interpolation: str = "bicubic"
    squash: bool = False  # resize both sides to `size`, instead of cropping the centre


@dataclass(frozen=True)
class Spec:
    """The defaults are CLIP's. SigLIP differs in both."""

    vision: TowerSpec | ResNetSpec
    text: TowerSpec
    preprocessing: Preprocessing
    class_token: bool = True  # if not, a learnt probe pools the image's tokens
    causal: bool = True  # if not, text is padded to its full length, and read at the last position


def unsupported(name: str, reason: str) -> InputError:
    return InputError(
        f"Backbone {name} is not supported: {reason}. Use a CLIP of OpenAI's structure, such as ViT-B/16, "
        "or a fixed-resolution SigLIP, such as siglip."
    )
