"""Find image files, and decode them to RGB."""

from __future__ import annotations

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from clip_patch.errors import InputError, first_line, refuse_lfs_pointer

MAX_PIXELS = 170_000_000  # just under where Pillow itself gives up
MAX_ASPECT_RATIO = 500  # resizing the short side enlarges the long one in proportion
# Pillow opens more, but some of its other decoders start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")
# A file with one of these endings is meant as an image, so failing to read it is reported.
SUFFIXES = set(".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .jp2 .heic .heif".split())
STRAYS = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}
DOUBT = "m3pl_doubt"  # in a decoded image's `info`: why it may not look as it was meant to
OVERSHOOT = 1.2  # filters leave floats a little outside their range
_TIFF_BITS, _TIFF_GREATEST_VALUE = 258, 281
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")

Image.init()
with contextlib.suppress(ImportError):  # the extra `heic`
    import pillow_heif

    pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is checked instead


def read_image(path: str | Path | bytes, *, upright: bool) -> Image.Image:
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
    except MemoryError:
        reason = "there is not enough memory for it; make it smaller"
    except UnidentifiedImageError:
        if not isinstance(path, bytes):
            refuse_lfs_pointer(Path(path))
        reason = "it is damaged, or not JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF or HEIC"
        with io.BytesIO(path) if isinstance(path, bytes) else open(path, "rb") as file:
            if file.read(12)[4:] in _HEIC_BRANDS and "HEIF" not in Image.OPEN:
                reason = "it is HEIC, which needs: pip install pillow-heif"
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
    raise InputError(f"Cannot read the image {'in these bytes' if isinstance(path, bytes) else path}: {reason}.")


def as_viewed(image: Image.Image) -> Image.Image:
    """RGB, turned as EXIF says, with more than 8 bits scaled down and transparency on white."""
    stated_white = _stated_white(image)
    image, doubt = ImageOps.exif_transpose(image), ""
    if image.mode.startswith("I") or image.mode == "F":
        image, doubt = _in_eight_bits(image, stated_white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info[DOUBT] = doubt
    return image


def _stated_white(image: Image.Image) -> int:
    """A TIFF can say how many of its bits it uses."""
    tags = getattr(image, "tag_v2", {})
    (greatest, *_), (bits, *_) = tags.get(_TIFF_GREATEST_VALUE, (0,)), tags.get(_TIFF_BITS, (0,))
    return int(greatest if greatest in (1023, 4095, 16383) else 4095 if bits == 12 else 0)


def _in_eight_bits(image: Image.Image, stated_white: int) -> tuple[Image.Image, str]:
    """Floats and 32-bit numbers state no range. It is judged without the extreme pixels, which may be stray."""
    values = np.asarray(image, np.float32)
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0, 0)
    whites = (65535,) if ";16" in image.mode else (1, 255, 65535)
    white = stated_white or next((each for each in whites if high <= OVERSHOOT * each), whites[-1])
    doubt = ""
    if low < (1 - OVERSHOOT) * white or high > OVERSHOOT * white:
        doubt = f"have values outside 0 to {white:,}, which are cut off. Scale them into that range"
    elif finite.size and 0 < finite.max() < white / 4:
        doubt = (
            f"use little of the range 0 to {white:,}, as 12 bits in a 16-bit file do, and so are nearly black. "
            "Scale them to fill it, or save them with 8 bits"
        )
    scaled = np.nan_to_num(values.clip(0, white)) * (255 / white)
    return Image.fromarray(scaled.round().astype(np.uint8)), doubt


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


def _open(path: str | Path | bytes) -> Image.Image:
    # Opening a pipe would wait for ever.
    if not isinstance(path, bytes) and os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a regular file")
    file = io.BytesIO(path) if isinstance(path, bytes) else path
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
