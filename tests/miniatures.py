"""Miniature copies of the benchmarks, in their real layouts."""

import json
from pathlib import Path

from tests.helpers import picture

WNIDS = ("n01440764", "n01443537", "n03773504", "n04008634")  # tench, goldfish, missile, missile
TINTS = ((200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 40))


def imagenet(root, train=3):
    for wnid, tint in zip(WNIDS, TINTS, strict=True):
        for index in range(train):
            picture(Path(root, "imagenet/images/train", wnid, f"{wnid}_{index}.JPEG"), tint)
    for number in range(1, 9):
        label = number % 4
        picture(Path(root, "imagenet/images/val", WNIDS[label], f"ILSVRC2012_val_{number:08}.JPEG"), TINTS[label])
    return Path(root)


def split(folder="{name}/", names=("cat", "dog")):
    """A split file's content: two images of each class in every part."""
    return {
        part: [
            [f"{folder.format(name=name)}{part}_{name}{index}.jpg", label, name]
            for label, name in enumerate(names)
            for index in range(2)
        ]
        for part in ("train", "val", "test")
    }


def write_split(split_file, image_root, content):
    for path, label, _ in (entry for part in content.values() for entry in part):
        picture(Path(image_root, path), TINTS[label % 4])
    Path(split_file).parent.mkdir(parents=True, exist_ok=True)
    Path(split_file).write_text(json.dumps(content))
