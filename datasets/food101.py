"""Food-101 (Bossard et al., 2014)."""

from m3pl.data.dataset import Counts, register
from m3pl.data.download import Download, Source
from m3pl.data.split_file import SplitFileDataset

from ._sources import mirror, published_split


@register
class Food101(SplitFileDataset):
    config = "food101"
    folder = "food-101"
    template = "a photo of {}, a type of food."
    suite = "paper"
    counts = Counts(classes=101, train=50500, val=20200, test=30300)
    downloads = (
        Download(
            (
                Source("http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "md5:85eeb15f3717b99a5da872d97d918f87"),
                mirror(config),
            ),
            {"images": "images"},
        ),
        published_split("Food101", "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"),
    )
