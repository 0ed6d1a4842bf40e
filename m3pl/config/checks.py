"""Refuse values that have the right type and still cannot work."""

from __future__ import annotations

from yacs.config import CfgNode

from clip_patch.errors import InputError, unknown_name
from m3pl.config.defaults import DASSL_ONLY, FIXED, flatten

PRECISIONS = ("fp16", "fp32", "amp", "bf16")
_CHOICES = {
    "DATASET.SUBSAMPLE_CLASSES": ("all", "base", "new"),
    "INPUT.INTERPOLATION": ("bicubic", "bilinear", "nearest"),
    "OPTIM.NAME": ("sgd", "adam", "amsgrad", "adamw", "radam", "rmsprop"),
    "OPTIM.LR_SCHEDULER": ("cosine", "single_step", "multi_step"),
    "OPTIM.WARMUP_TYPE": ("constant", "linear"),
    "SCHEDULER.NAME": ("cosine",),
    "TEST.SPLIT": ("test", "val"),
    "TEST.FINAL_MODEL": ("last_step", "best_val"),
    "TEST.METHOD": ("avg", "all", "one"),
}
_BUILTIN_CHOICES = {
    "DATALOADER.TRAIN_X.SAMPLER": ("RandomSampler", "SequentialSampler"),
    # One evaluator serves all three names. The last is what M³PL's published DTD recipe asks for.
    "TEST.EVALUATOR": ("Classification", "MultiClassification", "EnsembleClassification"),
} | {key: (value,) for key, value in DASSL_ONLY.items()}
_LEAST = {
    1: """DATALOADER.TRAIN_X.BATCH_SIZE DATALOADER.TEST.BATCH_SIZE OPTIM.MAX_EPOCH TRAIN.PRINT_FREQ
        DATASET.UNLABELLED_SHOTS""",
    0: """DATALOADER.NUM_WORKERS OPTIM.LR OPTIM.WEIGHT_DECAY OPTIM.MOMENTUM OPTIM.WARMUP_CONS_LR OPTIM.EPS
        OPTIM.WARMUP_MIN_LR SCHEDULER.MIN_LR SCHEDULER.WARMUP_STEPS TRAIN.MICRO_BATCH DATASET.VAL_PERCENT
        DATASET.TEST_PERCENT DATASET.TEST_SHOTS DATASET.SPLIT_SEED TEST.EARLY_EXIT""",
}
_LENGTHS = {"INPUT.SIZE": 2, "INPUT.RRCROP_SCALE": 2, "INPUT.PIXEL_MEAN": 3, "INPUT.PIXEL_STD": 3}
MAX_SEED = 2**32 - 1


def check_config(cfg: CfgNode) -> None:
    flat = flatten(cfg)
    for key, choices in _CHOICES.items():
        check_choice(key, flat[key], choices)
    for least, keys in _LEAST.items():
        for key in keys.split():
            check_at_least(key, flat[key], least)
    for key, length in _LENGTHS.items():
        if len(flat[key]) != length:
            raise InputError(f"{key} needs {length} numbers, and has {len(flat[key])}.")
    for key, value in FIXED.items():
        if flat[key] != value:
            raise InputError(f"{key} does not apply to prompts on a frozen CLIP. Leave it at {value!r}.")
    if not 0 < cfg.INPUT.RRCROP_SCALE[0] <= cfg.INPUT.RRCROP_SCALE[1]:
        raise InputError("INPUT.RRCROP_SCALE must be the least and the greatest area, such as (0.08, 1.0).")
    if min(cfg.INPUT.PIXEL_STD) <= 0:
        raise InputError("INPUT.PIXEL_STD must be above 0. Leave it unset to use the backbone's.")
    if cfg.DISTILL.CLASSES and not cfg.DISTILL.TEACHER:
        raise InputError("DISTILL.CLASSES needs DISTILL.TEACHER. Use `m3pl distill RUN --classes ...`.")
    if cfg.SEED > MAX_SEED:
        raise InputError(f"The seed must be at most {MAX_SEED}.")
    if cfg.DATASET.TEMPLATE and cfg.DATASET.TEMPLATE.count("{}") != 1:
        raise InputError("DATASET.TEMPLATE needs one {} for the class name, as in 'a photo of a {}.'")


def check_builtin_engine(cfg: CfgNode) -> None:
    flat = flatten(cfg)
    for key, choices in _BUILTIN_CHOICES.items():
        if flat[key] not in choices:
            allowed = " or ".join(map(str, choices))
            raise InputError(f"The built-in engine has no {key} {flat[key]}. Use {allowed}, or --engine dassl.")


def check_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise unknown_name(key, value, choices, f"The choices are {', '.join(choices)}.")


def check_at_least(key: str, value: float, least: float) -> None:
    if value < least:
        raise InputError(f"{key} must be at least {least}, but is {value}.")
