"""Small data sets that ship with the package, for the pocket model. pocket_data/CREDITS.md credits them."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from clip_patch.weights.files import file_digest
from m3pl.data.dataset import Dataset, Splits, register
from m3pl.data.prepare import unpack
from m3pl.data.split_file import SplitFileDataset
from m3pl.support.storage import cache_folder

from ._groups import GroupedDataset


class Shipped(Dataset):
    """Unpacked into the cache on first use, so it needs no DATASET.ROOT."""

    folder = ""
    suite = "pocket"
    samples_val = False  # four images a class are too few to choose settings on

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        self.archive = Path(__file__).with_name("pocket_data") / f"{self.config}.zip"
        self.directory = cache_folder() / "pocket" / f"{self.config}-{file_digest(self.archive)[:12]}"

    def read(self) -> Splits:
        if not self.directory.exists():
            self.directory.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.directory.parent) as staging:
                unpack(self.archive, Path(staging, "content"))
                try:
                    Path(staging, "content").rename(self.directory)
                except OSError:
                    if not self.directory.exists():  # else another process was quicker
                        raise
        return super().read()

    def arrange(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


class PocketDataset(Shipped, SplitFileDataset):
    @property
    def split_file(self) -> Path:
        return self.directory / "split.json"


@register
class PocketBackgrounds(Shipped, GroupedDataset):
    config = "pocket_backgrounds"
    classnames, attributes = ("sandal", "sneaker"), ("on grass", "on water")
    epochs = 4


@register
class PocketFashion(PocketDataset):
    config = "pocket_fashion"


@register
class PocketDigits(PocketDataset):
    config = "pocket_digits"


@register
class PocketKinds(PocketDataset):
    config = "pocket_kinds"


@register
class PocketIcons(PocketDataset):
    config = "pocket_icons"
    roles = ("source",)


@register
class PocketEmoji(PocketDataset):
    config = "pocket_emoji"
    roles = ("shift",)


@register
class PocketPixel(PocketDataset):
    config = "pocket_pixel"
    roles = ("shift",)


@register
class PocketClipart(PocketDataset):
    config = "pocket_clipart"
    roles = ("shift",)
