"""Find image files, and decode them to RGB."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from clip_patch.errors import InputError, first_line

MAX_PIXELS = 170_000_000  # just under where Pillow itself gives up
MAX_ASPECT_RATIO = 500  # resizing the short side enlarges the long one in proportion
# Pillow opens more, but some of its other decoders start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# A file with one of these endings is meant as an image, so failing to read it is reported.
SUFFIXES = set(".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .jp2 .heic .heif".split())
STRAYS = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is checked instead


def read_image(path: str | Path, *, upright: bool) -> Image.Image:
    """With ``upright``, as a viewer shows it; without, as the lineage reads its benchmarks."""
    try:
        with _open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
            return as_viewed(image) if upright else image.convert("RGB")
    except Image.DecompressionBombError:
        reason = f"it is over the limit of {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        reason = "it is damaged, or not JPEG, PNG, WebP, BMP, GIF, TIFF or AVIF"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
    raise InputError(f"Cannot read the image {path}: {reason}.")


def as_viewed(image: Image.Image) -> Image.Image:
    """RGB, turned as EXIF says, with 16 bits scaled down and transparency on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32)
        white = 65535 if ";16" in image.mode or values.max() > 255 else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image below ``folder``, in sorted order, whatever its name. Strays are skipped."""
    real = folder.resolve()
    if real in above:  # a link back to a parent
        return
    with os.scandir(folder) as entries:
        names = sorted((entry.name, entry.is_dir()) for entry in entries if not is_stray(entry.name))
    for name, is_folder in names:
        if is_folder:
            yield from image_files(folder / name, above | {real})
        elif is_image(folder / name):
            yield folder / name


def is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in STRAYS


def is_image(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        _open(path).close()
    except Image.DecompressionBombError:
        pass
    except (OSError, ValueError):
        return False
    return True


def _open(path: str | Path) -> Image.Image:
    if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")
    Image.init()
    return Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
