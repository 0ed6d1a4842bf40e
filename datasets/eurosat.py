"""EuroSAT (Helber et al., 2019)."""

from m3pl.data.dataset import Counts, register
from m3pl.data.download import Download, Source
from m3pl.data.split_file import SplitFileDataset

from ._sources import mirror, published_split


@register
class EuroSAT(SplitFileDataset):
    config = "eurosat"
    folder = "eurosat"
    image_folder = "2750"
    template = "a centered satellite photo of {}."
    suite = "paper"
    counts = Counts(classes=10, train=13500, val=5400, test=8100)
    downloads = (
        Download(
            (
                Source(
                    "https://huggingface.co/datasets/torchgeo/eurosat/resolve/"
                    "c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
                    "md5:c8fa014336c82ac7804f0398fcb19387",
                ),
                Source("http://madm.dfki.de/files/sentinel/EuroSAT.zip", "md5:c8fa014336c82ac7804f0398fcb19387"),
                mirror(folder),
            ),
            {image_folder: image_folder},
        ),
        published_split(
            "EuroSAT",
            "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o",
            "541503a77d0b26b735d85ec7a3e672804fe0aa466c2e5f07da772cc6c0af8ad2",
        ),
    )
