"""ImageNet (Deng et al., 2009), and what its four shifted test sets share with it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from m3pl.data.dataset import Counts, Dataset, Images, Splits, register
from m3pl.data.download import Download, Source
from m3pl.data.images import is_stray
from m3pl.data.listing import class_folders, subfolders
from m3pl.support.logs import warn
from m3pl.support.storage import write_atomically

LOGIN = "ImageNet needs a login: sign up at https://image-net.org, open Download > ILSVRC 2012, and fetch {}."
DEVKIT = "ILSVRC2012_devkit_t12"


@cache
def openai_names() -> dict[str, str]:
    """OpenAI's name for each WordNet id, as in the lineage's classnames.txt."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data.imagenet_info import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


class ImageNetFamily(Dataset):
    suite = "paper"

    def names_by_id(self) -> dict[str, str]:
        path = self.directory / "classnames.txt"
        if not path.exists():
            return openai_names()
        names = {wnid: name for wnid, _, name in (line.partition(" ") for line in self.lines(path))}
        if names.get("n01514668", "rooster") != "rooster":  # other files of this name say "cock"
            warn(f"{path} has WordNet's names, and published figures use OpenAI's. Remove it to use OpenAI's.")
        return names

    def names_of(self, wnids: Sequence[str]) -> tuple[str, ...]:
        """By folder and never by name: two classes are called "missile", and two "sunglasses"."""
        names = self.names_by_id()
        if not wnids:
            raise self.incomplete(f"{self.image_root} has no class folders")
        if unknown := [wnid for wnid in wnids if wnid not in names]:
            raise self.incomplete(f"the folder {unknown[0]} in {self.image_root} is not in classnames.txt")
        return tuple(names[wnid] for wnid in wnids)

    def arrange(self) -> None:
        if not (path := self.directory / "classnames.txt").exists():  # for the lineage's own code
            write_atomically(path, "".join(f"{wnid} {name}\n" for wnid, name in openai_names().items()))


@register
class ImageNet(ImageNetFamily):
    config = folder = "imagenet"
    roles = ("recognition", "source")
    ensemble_template = samples_val = False
    counts = Counts(classes=1000, train=1_281_167, val=50_000, test=50_000)
    downloads = (
        Download(
            (Source("", "md5:1d675b47d978889d74fa0da5fadfb00e", "ILSVRC2012_img_train.tar"),),
            {".": "images/train"},
            inner_archives="*.tar",
            instructions=LOGIN.format("'Training images (Task 1 & 2)'"),
        ),
        Download(
            (Source("", "md5:29b22e2961454d5413ddabcf34fc5622", "ILSVRC2012_img_val.tar"),),
            {".": "images/val"},
            instructions=LOGIN.format("'Validation images (all tasks)'"),
        ),
        Download(
            (Source("", "md5:fa75699e90414af021442c21a62c3abf", f"{DEVKIT}.tar.gz"),),
            {DEVKIT: DEVKIT},
            instructions=LOGIN.format("'Development kit (Task 1 & 2)'"),
        ),
    )

    @property
    def test_place(self) -> Path:
        return self.image_root / "val"

    def read(self) -> Splits:
        wnids = subfolders(self.needed(self.image_root / "train"))
        names = self.names_of(wnids)
        train = class_folders(self.image_root, [f"train/{wnid}" for wnid in wnids])
        if flat := self._flat_val_files():
            label_of = {wnid: label for label, wnid in enumerate(wnids)}
            placed = [(f"val/{file}", wnid) for file, wnid in self._val_classes(flat).items()]
            present = subfolders(self.image_root / "val")  # where sorting into folders was interrupted
            sorted_in = class_folders(self.image_root, [f"val/{wnid}" for wnid in present])
            placed += [(path, present[label]) for path, label in zip(sorted_in.paths, sorted_in.labels, strict=True)]
            val = Images.of(
                (path, label_of[wnid]) for path, wnid in sorted(placed, key=lambda pair: pair[::-1]) if wnid in label_of
            )
        elif subfolders(self.image_root / "val") != wnids:
            raise self.incomplete(f"train/ and val/ in {self.image_root} do not have the same class folders")
        else:
            val = class_folders(self.image_root, [f"val/{wnid}" for wnid in wnids])
        return Splits(self.image_root, names, train, val, val, val_is_test=True)

    def arrange(self) -> None:
        super().arrange()
        val = self.image_root / "val"
        for file, wnid in self._val_classes(self._flat_val_files()).items():
            (val / wnid).mkdir(exist_ok=True)
            (val / file).rename(val / wnid / file)

    def _flat_val_files(self) -> list[str]:
        names = os.listdir(self.needed(self.image_root / "val"))
        return [name for name in names if name.lower().endswith((".jpeg", ".jpg")) and not is_stray(name)]

    def _val_classes(self, files: Sequence[str]) -> dict[str, str]:
        """The WordNet id of each ``ILSVRC2012_val_<number>.JPEG``."""
        by_number = self._val_labels() if files else {}
        classes = {}
        for file in files:
            match = re.search(r"(\d+)\.\w+$", file)
            if not match or int(match[1]) not in by_number:
                raise self.incomplete(f"the label file says nothing of val/{file}")
            classes[file] = by_number[int(match[1])]
        return classes

    def _val_labels(self) -> dict[int, str]:
        for folder in (self.directory, self.image_root):
            if (path := folder / "LOC_val_solution.csv").exists():  # Kaggle's
                matches = (re.match(r"\w*_(\d+),(n\d+)", line) for line in self.lines(path))
                return {int(match[1]): match[2] for match in matches if match}
            if (path := folder / "imagenet_2012_validation_synset_labels.txt").exists():  # TensorFlow's
                return dict(enumerate(self.lines(path), 1))
            if (path := folder / DEVKIT / "data").exists():  # the kit numbers the classes in an order of its own
                from scipy.io import loadmat

                synsets = loadmat(self.needed(path / "meta.mat"), squeeze_me=True)["synsets"]
                wnid_of = {str(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
                truth = self.lines(path / "ILSVRC2012_validation_ground_truth.txt")
                return {number: wnid_of.get(line, line) for number, line in enumerate(truth, 1)}
        raise self.incomplete(
            f"{self.image_root / 'val'} has no class folders, so it needs a label file. Put {DEVKIT}/, "
            f"LOC_val_solution.csv or imagenet_2012_validation_synset_labels.txt in {self.directory}"
        )
