"""One image, in any of the forms in which a program may hold it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from clip_patch.errors import InputError
from m3pl.data.images import OVERSHOOT, as_viewed, read_image

Picture = str | Path | Image.Image | bytes | np.ndarray | Tensor
CHANNELS = (1, 3, 4)


def decode(picture: Any) -> Image.Image:
    """As a viewer shows it."""
    if isinstance(picture, dict) and (picture.get("bytes") or picture.get("path")):  # as Hugging Face stores images
        picture = picture.get("bytes") or picture["path"]
    if isinstance(picture, bytes | bytearray):
        return read_image(bytes(picture), upright=True)
    if isinstance(picture, str | os.PathLike):
        return read_image(Path(picture).expanduser(), upright=True)
    if isinstance(picture, Tensor):
        picture = picture.detach().cpu().numpy()
    if isinstance(picture, np.ndarray):
        picture = _from_array(picture)
    if not isinstance(picture, Image.Image):
        raise InputError(f"An image must be a path, a PIL image, an array or bytes, not {type(picture).__name__}.")
    return as_viewed(picture)


def is_one_picture(images: Any) -> bool:
    if not isinstance(images, np.ndarray | Tensor):
        return isinstance(images, str | os.PathLike | Image.Image | bytes | bytearray)
    if images.ndim == 3 and len(images) == 3 and images.shape[2] not in CHANNELS and isinstance(images, np.ndarray):
        raise InputError(
            f"An array of shape {images.shape} could be one colour image or three grey ones. "
            "Give [array] for one, or list(array) for three."
        )
    is_grey = images.ndim == 2 and (isinstance(images, Tensor) or images.dtype.kind in "buif")
    has_channels = images.ndim == 3 and (images.shape[2] in CHANNELS or len(images) == 3)
    return is_grey or has_channels


def _from_array(values: np.ndarray) -> Image.Image:
    if values.ndim == 3 and values.shape[2] not in CHANNELS and len(values) in CHANNELS:
        values = values.transpose(1, 2, 0)
    is_shaped = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in CHANNELS)
    if not (is_shaped and values.size and values.dtype.kind in "buif"):
        raise InputError(
            f"An array of shape {values.shape} and type {values.dtype} is no image. Give (H, W, 3) numbers."
        )
    if values.dtype != np.uint8:
        low, high = float(values.min()), float(values.max())
        white = 65535 if values.dtype == np.uint16 else 1 if values.dtype.kind in "bf" and high <= OVERSHOOT else 255
        if not (low >= 1 - OVERSHOOT and high <= OVERSHOOT * white):
            raise InputError(
                f"An array's values lie between {low:.3g} and {high:.3g}, and so are no pixels. "
                "Give 0 to 255, or floats from 0 to 1, without normalising them."
            )
        values = (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
