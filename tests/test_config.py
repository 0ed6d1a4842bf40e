"""Flags, files, keys and their precedence."""

import os
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from clip_patch.errors import InputError
from m3pl.config.checks import check_builtin_engine, check_config
from m3pl.config.defaults import to_node
from m3pl.config.parsing import pair_up, read_overrides, read_yaml
from m3pl.config.protocols import PROTOCOLS
from m3pl.data.dataset import DATASETS
from m3pl.methods.optim import epoch_rate
from m3pl.methods.registry import METHODS, all_defaults, whole_schema
from m3pl.support.installation import CONFIGS
from tests.helpers import FASHION, assert_identical, cli, learnt, refusal, shell, train

QUICK = f"--trainer CoOp {FASHION}"
FEW = "DATASET.NUM_SHOTS 2 OPTIM.MAX_EPOCH 2 TEST.NO_TEST True"


def test_precedence_rises_from_data_set_file_to_pairs():
    Path("data.yaml").write_text(
        "DATASET: {NAME: PocketFashion}\nSEED: 1\nOUTPUT_DIR: a\nOPTIM: {LR: 0.1, GAMMA: 0.1, MOMENTUM: 0.1}"
    )
    Path("method.yaml").write_text("SEED: 2\nOUTPUT_DIR: b\nOPTIM: {LR: 2e-1, GAMMA: 0.2}")
    cfg = train(
        "--dataset-config-file data.yaml --config-file method.yaml --trainer CoOp --backbone pocket",
        "--seed 3 --output-dir c --no-train OUTPUT_DIR d OPTIM.GAMMA 0.4",
    ).cfg
    assert (cfg.OPTIM.MOMENTUM, cfg.OPTIM.LR, cfg.SEED, cfg.OUTPUT_DIR, cfg.OPTIM.GAMMA) == (0.1, 0.2, 3, "d", 0.4)


def test_seed_zero_seeds_and_config_yaml_repeats_a_run():
    train(QUICK, "--seed 0 --output-dir a", FEW)
    train(QUICK, "--seed 0 --output-dir b", FEW)
    train(QUICK, "--output-dir unseeded", FEW)
    train("--config-file unseeded/config.yaml --output-dir repeated")
    assert_identical(learnt("a"), learnt("b"))
    assert_identical(learnt("unseeded"), learnt("repeated"))
    assert not learnt("a")["context"].equal(learnt("unseeded")["context"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"--trainer Maple {FASHION}", "Did you mean 'MaPLe'"),
        ("--backbone pocket DATASET.NAME Caltech", "Did you mean 'Caltech101'"),
        (f"{QUICK} --backbone poket", "Did you mean 'pocket'"),
        (f"{QUICK} OPTIM.MAX_EPOCHS 3", "Did you mean 'OPTIM.MAX_EPOCH'"),
        ("--dataset-config-file configs/datasets/dtdd.yaml", "Did you mean 'configs/datasets/dtd.yaml'"),
        (f"{QUICK} --config-file nowhere.yaml", "nowhere.yaml does not exist"),
        (f"{QUICK} OPTIM.LR", "KEY VALUE pairs"),
        (f"{QUICK} OPTIM.LR 0.1 --seed 1", "Put all flags first"),
        (f"{QUICK} OPTIM.LR fast", "OPTIM.LR must be a number"),
        (f"{QUICK} OPTIM.MAX_EPOCH 0", "at least 1"),
        (f"{QUICK} TRAINER.COOP.PREC fp8", "The choices are"),
        (f"{QUICK} INPUT.SIZE 224", "takes (32, 32)"),
        (f"{QUICK} DEVICE quantum", "Cannot use the device"),
        (f"--trainer IVLP {FASHION} TRAINER.IVLP.PROMPT_DEPTH_TEXT 9", "allows at most 4"),
        (f"{QUICK} --transforms cutout", "--engine dassl"),
        (f"{QUICK} --model-dir somewhere", "go with --eval-only"),
        (f"{QUICK} --eval-only --model-dir nowhere", "nowhere does not exist"),
        ("--data nowhere", "nowhere does not exist"),
        ("--trainer CoOp", "No data was named"),
        ("--dataset-config-file configs/datasets/dtd.yaml --root there", "m3pl data prepare dtd --root"),
        ("--sed 1", "m3pl --help"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message):
    said = refusal("train", arguments)
    assert message in said and said.count("\n") == 1
    assert not list(Path().glob("output/[!.]*"))


def test_keys_of_an_idle_method_draw_a_warning():
    borrowed = "--config-file configs/trainers/CoOp/pocket.yaml TRAINER.NAME ZeroshotCLIP DATASET.NAME PocketDigits"
    assert "does not read" not in cli("train --no-train", borrowed)
    assert "does not read TRAINER.MAPLE.N_CTX" in cli("train --no-train", QUICK, "TRAINER.MAPLE.N_CTX 4")
    assert "Warning" not in cli("train --no-train", QUICK)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("OPTIM:\n  LR: 1\nOPTIM:\n  GAMMA: 1", "stands twice"),
        ("OPTIM: [", "not valid YAML"),
        ("- SEED", "KEY: VALUE"),
        ("SEED: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("SEED: " + "[" * 5000 + "]" * 5000, "levels of nesting"),
        ("A: &a [1]\nB: [" + "*a, " * 30 + "]", "aliases"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=range(7),
)
def test_bad_yaml_is_refused(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_yaml(Path("bad.yaml"), whole_schema())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_from_windows_reads_the_same(encoding):
    Path("a.yaml").write_bytes("# café\r\nINPUT:\r\n  SIZE: (8, 8)\r\n".encode(encoding))
    assert read_yaml(Path("a.yaml"), whole_schema()) == {"INPUT.SIZE": (8, 8)}


@given(st.sampled_from(sorted(all_defaults())), st.text("0123456789.,-e()[]{}'\" :TrueFalsnN*&!", max_size=12))
def test_any_value_gets_the_keys_type_or_a_clean_refusal(key, text):
    try:
        value = read_overrides({key: text}, whole_schema())[key]
    except InputError as error:
        assert key in str(error)
    else:
        assert isinstance(value, type(all_defaults()[key]) | float)


def test_every_default_survives_the_command_line():
    defaults = all_defaults()
    assert (
        read_overrides(pair_up([word for key, value in defaults.items() for word in (key, str(value))]), whole_schema())
        == defaults
    )


def test_every_shipped_file_is_valid():
    for path in CONFIGS.glob("trainers/**/*.yaml"):
        cfg = to_node(all_defaults() | read_yaml(path, whole_schema()))
        check_config(cfg)
        check_builtin_engine(cfg)
    for name, dataset in DATASETS.all().items():
        assert read_yaml(CONFIGS / f"datasets/{dataset.config}.yaml", whole_schema())["DATASET.NAME"] == name
    for kind in METHODS.all().values():
        recipes = {"pocket", kind.method.default_recipe} | {
            kind.recipe(protocol, dataset.config, shots).name
            for protocol in list(PROTOCOLS.values())[:4]
            for dataset in DATASETS.all().values()
            for shots in (1, 4, 16)
        }
        assert all((CONFIGS / kind.recipe_file(name)).exists() for name in recipes)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("base2new_imagenet", (512, 30, 150, 9, 0.02, 1)),
        ("base2new_sun397", (224, 30, 126, 9, 0.01, 1)),
        ("base2new_eurosat", (16, 30, 45, 9, 0.02, 1.2)),
        ("cross_datasets", (512, 50, 500, 3, 0.1, 1)),
        ("vit_b16_p8_c2+2_d3+3_ep50_batch512_dg", (512, 50, 500, 3, 0.1, 0.1)),
    ],
)
def test_m3pl_recipes_hold_the_authors_settings(name, expected):
    cfg = to_node(all_defaults() | read_yaml(CONFIGS / f"trainers/M3PL/{name}.yaml", whole_schema()))
    own = cfg.TRAINER.M3PL
    schedule = cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.OPTIM.MAX_EPOCH, cfg.SCHEDULER.WARMUP_STEPS
    assert (*schedule, own.PROMPT_DEPTH_VISION, own.INIT_STD, own.LAMBDA) == expected
    assert (own.N_PROMPTS, cfg.OPTIM.LR, cfg.SCHEDULER.MIN_LR) == (8, 2.5e-3, 1e-6)


def test_the_lineages_own_files_load_unchanged():
    if not os.environ.get("PROMPTSRC"):
        pytest.skip("set PROMPTSRC to a checkout of muzairkhattak/PromptSRC")
    paths = list(Path(os.environ["PROMPTSRC"]).glob("configs/**/*.yaml"))
    assert len(paths) > 30
    for path in paths:
        assert read_yaml(path, whole_schema()).keys() or not yaml.safe_load(path.read_text())


def test_the_cosine_schedule_is_dassls():
    changes = {"LR": 0.002, "MAX_EPOCH": 5, "WARMUP_EPOCH": 1, "WARMUP_TYPE": "constant", "LR_SCHEDULER": "cosine"}
    settings = to_node(all_defaults() | {f"OPTIM.{key}": value for key, value in changes.items()}).OPTIM
    rates = [epoch_rate(settings, epoch) for epoch in range(5)]
    assert rates == pytest.approx([1e-5, 0.002, 0.001809, 0.001309, 0.000691], rel=1e-3)


def test_help_does_not_import_pytorch():
    code = "import sys; from m3pl.cli.main import build_parser; build_parser(); print('torch' in sys.modules)"
    assert shell([sys.executable, "-c", code]).stdout == "False\n"
