"""Run a reference case through the real trainer: from image files and a checkpoint of the lineage's."""

import json

import torch
from PIL import Image

from m3pl.methods.registry import all_defaults
from m3pl.verification import authors, tiny_clip


class Case(authors.Case):
    def save(self, prefix, path):
        torch.save({"state_dict": self.under(prefix), "epoch": 1}, path)
        return path

    def arguments(self, folder, backbone, changes=None):
        """The words of a `train.py` command that repeats the case."""
        write_dataset(folder / "data", self["labels"].tolist())
        config = self.config | (changes or {})
        settings = config | {
            "DATASET.NAME": "DescribableTextures",
            "DATASET.ROOT": folder / "data",
            "DATASET.NUM_SHOTS": -1,
            "MODEL.BACKBONE.NAME": backbone,
            "MODEL.INIT_WEIGHTS": self.save("init/", folder / "init.pth.tar"),
            "DATALOADER.TRAIN_X.SAMPLER": "SequentialSampler",
            "DATALOADER.NUM_WORKERS": 0,
            "INPUT.TRANSFORMS": ["normalize"],
            "OUTPUT_DIR": folder / "run",
            "SEED": 1,
        }
        assert set(settings) <= set(all_defaults())
        (folder / "empty.yaml").touch()
        pairs = [word for key, value in settings.items() for word in (key, str(value))]
        return ["--config-file", folder / "empty.yaml", *pairs]


def write_dataset(root, labels):
    def listed(part, pixels, labels):
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            Image.fromarray(image).save(root / "dtd/images" / f"{part}{index}.png")
            yield f"{part}{index}.png", label, tiny_clip.CLASS_NAMES[label]

    (root / "dtd/images").mkdir(parents=True, exist_ok=True)
    split = {
        "train": list(listed("train", tiny_clip.images(1, 16), labels)),
        "val": [],
        "test": list(listed("test", tiny_clip.images(27, 10), [index % 6 for index in range(10)])),
    }
    (root / "dtd/split_zhou_DescribableTextures.json").write_text(json.dumps(split))


def evaluation_images():
    return [Image.fromarray(image) for image in tiny_clip.images(27, 10)]
