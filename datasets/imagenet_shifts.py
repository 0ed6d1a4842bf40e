"""ImageNet's shifts: V2 (Recht et al., 2019), Sketch (Wang et al., 2019), A and R (Hendrycks et al., 2021)."""

from __future__ import annotations

from m3pl.data.dataset import Counts, Images, Splits, register
from m3pl.data.download import Download, Source, drive
from m3pl.data.listing import class_folders, subfolders

from ._sources import mirror
from .imagenet import ImageNetFamily

HENDRYCKS = "https://people.eecs.berkeley.edu/~hendrycks"


class Shift(ImageNetFamily):
    """Test images only. A and R are classified among their own 200 classes."""

    roles = ("shift",)

    def classes(self) -> tuple[list[str], tuple[str, ...]]:
        """Each label's folder and name."""
        wnids = subfolders(self.image_root)
        return wnids, self.names_of(wnids)

    def read(self) -> Splits:
        self.needed(self.image_root)
        folders, names = self.classes()
        return Splits(self.image_root, names, Images(), Images(), class_folders(self.image_root, folders))


@register
class ImageNetV2(Shift):
    config = folder = "imagenetv2"
    image_folder = "imagenetv2-matched-frequency-format-val"
    counts = Counts(classes=1000, train=0, val=0, test=10_000)
    downloads = (
        Download(
            (
                Source(
                    "https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/imagenetv2-matched-frequency.tar.gz"
                ),
                mirror(folder),
            ),
            {image_folder: image_folder},
        ),
    )

    def classes(self) -> tuple[list[str], tuple[str, ...]]:
        names = tuple(self.names_by_id().values())
        return [self.needed(self.image_root / str(label)).name for label in range(len(names))], names


@register
class ImageNetSketch(Shift):
    config = "imagenet_sketch"
    folder = "imagenet-sketch"
    counts = Counts(classes=1000, train=0, val=0, test=50_889)
    downloads = (
        Download(
            (drive("1Mj0i5HBthqH1p_yeXzsg22gZduvgoNeA", "ImageNet-Sketch.zip"), mirror(folder)),
            {"sketch|images": "images"},
        ),
    )


@register
class ImageNetA(Shift):
    config = "imagenet_a"
    folder = "imagenet-adversarial"
    image_folder = "imagenet-a"
    counts = Counts(classes=200, train=0, val=0, test=7500)
    downloads = (Download((Source(f"{HENDRYCKS}/imagenet-a.tar"), mirror(folder)), {image_folder: image_folder}),)


@register
class ImageNetR(Shift):
    config = "imagenet_r"
    folder = "imagenet-rendition"
    image_folder = "imagenet-r"
    counts = Counts(classes=200, train=0, val=0, test=30_000)
    downloads = (Download((Source(f"{HENDRYCKS}/imagenet-r.tar"), mirror(folder)), {image_folder: image_folder}),)
