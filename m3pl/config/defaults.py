"""Every config key, with its default. Inside the project a config is flat: ``{"OPTIM.LR": 0.002}``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from yacs.config import CfgNode

from m3pl.registry import METHODS

Flat = dict[str, Any]

BACKBONE = "MODEL.BACKBONE.NAME"
TRAINER = "TRAINER.NAME"

# Dassl's keys, with Dassl's defaults. Those that describe the input follow the backbone unless set.
LINEAGE: Flat = {
    "OUTPUT_DIR": "./output",
    "RESUME": "",
    "SEED": -1,
    "USE_CUDA": True,
    "VERBOSE": True,
    "VERSION": 1,
    "INPUT.SIZE": (224, 224),
    "INPUT.INTERPOLATION": "bicubic",
    "INPUT.PIXEL_MEAN": [0.48145466, 0.4578275, 0.40821073],
    "INPUT.PIXEL_STD": [0.26862954, 0.26130258, 0.27577711],
    "INPUT.TRANSFORMS": ("normalize",),
    "INPUT.RRCROP_SCALE": (0.08, 1.0),
    "INPUT.CROP_PADDING": 4,
    "INPUT.COLORJITTER_B": 0.4,
    "INPUT.COLORJITTER_C": 0.4,
    "INPUT.COLORJITTER_S": 0.4,
    "INPUT.COLORJITTER_H": 0.1,
    "INPUT.RGS_P": 0.2,
    "INPUT.GB_P": 0.5,
    "INPUT.GB_K": 21,
    "INPUT.CUTOUT_N": 1,
    "INPUT.CUTOUT_LEN": 16,
    "INPUT.GN_MEAN": 0.0,
    "INPUT.GN_STD": 0.15,
    "INPUT.RANDAUGMENT_N": 2,
    "INPUT.RANDAUGMENT_M": 10,
    "DATASET.ROOT": "",
    "DATASET.NAME": "",
    "DATASET.NUM_SHOTS": -1,
    "DATASET.VAL_PERCENT": 0.1,
    "DATASET.SOURCE_DOMAINS": (),
    "DATASET.TARGET_DOMAINS": (),
    "DATALOADER.NUM_WORKERS": 4,
    "DATALOADER.TRAIN_X.SAMPLER": "RandomSampler",
    "DATALOADER.TRAIN_X.BATCH_SIZE": 32,
    "DATALOADER.TRAIN_X.N_DOMAIN": 0,
    "DATALOADER.TRAIN_X.N_INS": 16,
    "DATALOADER.TRAIN_U.SAME_AS_X": True,
    "DATALOADER.TRAIN_U.BATCH_SIZE": 32,
    "DATALOADER.TEST.BATCH_SIZE": 32,
    BACKBONE: "ViT-B/16",
    "MODEL.INIT_WEIGHTS": "",
    "OPTIM.NAME": "adam",
    "OPTIM.LR": 0.0003,
    "OPTIM.MAX_EPOCH": 10,
    "OPTIM.WEIGHT_DECAY": 5e-4,
    "OPTIM.MOMENTUM": 0.9,
    "OPTIM.SGD_DAMPNING": 0,
    "OPTIM.SGD_NESTEROV": False,
    "OPTIM.ADAM_BETA1": 0.9,
    "OPTIM.ADAM_BETA2": 0.999,
    "OPTIM.RMSPROP_ALPHA": 0.99,
    "OPTIM.NEW_LAYERS": (),
    "OPTIM.BASE_LR_MULT": 0.1,
    "OPTIM.LR_SCHEDULER": "single_step",
    "OPTIM.STEPSIZE": (-1,),
    "OPTIM.GAMMA": 0.1,
    "OPTIM.WARMUP_EPOCH": -1,
    "OPTIM.WARMUP_TYPE": "linear",
    "OPTIM.WARMUP_CONS_LR": 1e-5,
    "OPTIM.WARMUP_MIN_LR": 1e-5,
    "OPTIM.WARMUP_RECOUNT": True,
    "TRAIN.PRINT_FREQ": 10,
    "TRAIN.CHECKPOINT_FREQ": 0,
    "TRAIN.COUNT_ITER": "train_x",
    "TEST.EVALUATOR": "Classification",
    "TEST.SPLIT": "test",
    "TEST.FINAL_MODEL": "last_step",
    "TEST.NO_TEST": False,
    "TEST.PER_CLASS_RESULT": False,
    "TEST.COMPUTE_CMAT": False,
    TRAINER: "",
}
# Dassl's keys that the built-in engine accepts only at these values.
DASSL_ONLY: Flat = {
    "INPUT.NO_TRANSFORM": False,
    "DATALOADER.K_TRANSFORMS": 1,
    "DATALOADER.RETURN_IMG0": False,
    "DATALOADER.TEST.SAMPLER": "SequentialSampler",
}
# Dassl's keys that mean nothing for prompts on a frozen CLIP.
FIXED: Flat = {"MODEL.HEAD.NAME": "", "MODEL.BACKBONE.PRETRAINED": True, "OPTIM.STAGED_LR": False}
# What the lineage's train.py files add, then what this project adds.
ADDED: Flat = {
    "DATASET.SUBSAMPLE_CLASSES": "all",
    "SCHEDULER.NAME": "cosine",
    "SCHEDULER.MIN_LR": 0.0,
    "SCHEDULER.WARMUP_STEPS": 20,
    "OPTIM.EPS": 1e-8,
    "TEST.METHOD": "avg",
    "TEST.EARLY_EXIT": 0.0,
    "TEST.WEIGH_PAIRS": False,
    "RECIPE": "",
    "DEVICE": "",
    "DATASET.PATH": "",
    "DATASET.CLASSNAMES": "",
    "DATASET.TEMPLATE": "",
    "DATASET.SHOTS_FILE": "",
    "DATASET.TEST_SHOTS": 0,
    "DATASET.TEST_PERCENT": 0.2,
    "DATASET.SPLIT_SEED": 0,
    "DATASET.SKIP_UNREADABLE": False,
    "DATASET.UNLABELLED": "",
    "DATASET.UNLABELLED_SHOTS": 16,
    "DATASET.UNLABELLED_OVERLAP": False,
    "DISTILL.TEACHER": "",
    "DISTILL.TEACHER_SHA256": "",
    "DISTILL.CLASSES": (),
    "TRAIN.MICRO_BATCH": 0,
    "TRAIN.COMPILE": False,
    "TRAIN.CUDA_GRAPH": True,
}
# These are of an evaluation, whatever the model was trained with.
COMBINING = ("TEST.EARLY_EXIT", "TEST.WEIGH_PAIRS")
# These say where and how fast a run goes, not what it computes, and may change when it resumes.
INCIDENTAL = {
    "OUTPUT_DIR", "RESUME", "RECIPE", "USE_CUDA", "DEVICE", "VERBOSE", "DATASET.ROOT",
    "DATALOADER.NUM_WORKERS", "DATALOADER.TEST.BATCH_SIZE", "TRAIN.PRINT_FREQ", "TRAIN.CHECKPOINT_FREQ",
    "TRAIN.MICRO_BATCH", "TRAIN.COMPILE", "TRAIN.CUDA_GRAPH", "TEST.NO_TEST", "TEST.METHOD", "TEST.EVALUATOR",
    "TEST.PER_CLASS_RESULT", "TEST.COMPUTE_CMAT",
}  # fmt: skip


def method_keys() -> Flat:
    keys = {key: value for method in METHODS.all().values() for key, value in method.config_keys().items()}
    return keys | {selector.key: selector.default for selector in METHODS.selectors.values()}


def all_defaults() -> Flat:
    return LINEAGE | DASSL_ONLY | FIXED | ADDED | method_keys()


def flatten(node: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in node.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def add_missing(node: CfgNode, flat: Flat) -> CfgNode:
    """Give ``node`` each of these keys that it lacks. Nothing that it has is changed."""
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        branch = node
        for parent in parents:
            branch = branch.setdefault(parent, CfgNode())
        branch.setdefault(leaf, value)
    return node


def to_node(flat: Flat) -> CfgNode:
    node = add_missing(CfgNode(), flat)
    node.freeze()
    return node


def own_keys(cfg: CfgNode) -> Flat:
    """The config without the nodes of the methods that are not running, as it is stored."""
    running = METHODS.all().get(cfg.TRAINER.NAME)
    idle = method_keys().keys() - running.config_keys() if running else set()
    keys = {key: value for key, value in flatten(cfg).items() if key not in idle}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}
