"""No run is lost: kills, signals, full disks, divergence, and folders that are busy or someone else's."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from m3pl.runs.store import read_checkpoint
from m3pl.support.stopping import postponing_stop, request_stop
from m3pl.training import periodic
from tests.helpers import (
    FASHION,
    REPOSITORY,
    assert_identical,
    at_step,
    cli,
    interrupt,
    learnt,
    picture,
    refusal,
    results,
    train,
    words,
)

SMALL = "DATASET.NUM_SHOTS 4 DATALOADER.TRAIN_X.BATCH_SIZE 8 DATASET.SUBSAMPLE_CLASSES base TEST.SPLIT val"


def command(trainer, folder, epochs=4):
    return f"--trainer {trainer} {FASHION} --seed 1 --output-dir {folder} {SMALL} OPTIM.MAX_EPOCH {epochs}"


def saved(folder):
    return sorted(path.name for path in Path(folder).glob("*/*model-*"))


@pytest.mark.parametrize(
    ("trainer", "more"),
    [
        ("M3PL", "TRAINER.M3PL.N_PROMPTS 3"),
        ("PromptSRC", "TRAINER.PROMPTSRC.GPA_MEAN 2"),
        ("ProDA", "OPTIM.NAME adamw TEST.FINAL_MODEL best_val"),
    ],
)
def test_a_resumed_run_is_bit_identical_whatever_the_worker_count(trainer, more, monkeypatch):
    train(command(trainer, "whole"), more, "DATALOADER.NUM_WORKERS 2")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 5, interrupt)
        train(command(trainer, "broken"), more)
    assert "Resuming after epoch 2 of 4" in cli("train", command(trainer, "broken"), more)
    assert_identical(learnt("broken"), learnt("whole"))
    assert Path("broken/predictions.csv").read_text() == Path("whole/predictions.csv").read_text()
    assert Path("broken/log.txt").read_text().count("epoch [1/4]") == 1


def terminate(images):
    request_stop(signal.SIGTERM)
    return images


THREE_STEPS_AN_EPOCH = "DATALOADER.TRAIN_X.BATCH_SIZE 6 DATASET.TEST_SHOTS 4"


@pytest.mark.parametrize(
    ("trainer", "more", "stop_in", "position"),
    [
        ("M3PL", "TRAINER.M3PL.N_PROMPTS 3", 1, "0+2"),
        ("MaPLe+CRAFT", "TEST.FINAL_MODEL best_val", 1, "0+2"),  # it has fitted anchors, and no best model yet
        ("PromptSRC", "TRAINER.PROMPTSRC.GPA_MEAN 1", 2, "0+3"),  # the epoch's end is still to come
        ("CLIPLoRA", "", 5, "1+2"),  # it has dropout, and a fourth step an epoch
    ],
)
def test_a_run_that_is_stopped_within_an_epoch_ends_as_an_unbroken_one(trainer, more, stop_in, position, monkeypatch):
    train(command(trainer, "whole", 2), THREE_STEPS_AN_EPOCH, more)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, stop_in, terminate)
        train(command(trainer, "broken", 2), THREE_STEPS_AN_EPOCH, more)
    assert f"model-{position}.safetensors" in saved("broken")
    train(command(trainer, "broken", 2), THREE_STEPS_AN_EPOCH, more)
    assert_identical(learnt("broken"), learnt("whole"))
    assert saved("broken") == saved("whole")
    assert read_checkpoint("broken").steps_by_precision == read_checkpoint("whole").steps_by_precision


def stop_in_the_first_epoch(arguments, monkeypatch):
    """Steps count as long ones, so each is saved and the signal waits for none."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(periodic, "SECONDS_BETWEEN_SAVES", 0)
        at_step(patch, 1, terminate)
        train(arguments)


ON_SHAPES = (
    "--trainer IVLP --backbone pocket --seed 1 --data {} --output-dir {} "
    "DATALOADER.TRAIN_X.BATCH_SIZE 4 OPTIM.MAX_EPOCH 2"
)


def test_a_run_resumes_from_another_path_with_its_images_elsewhere(shapes, monkeypatch):
    train(ON_SHAPES.format("shapes", "whole"))
    stop_in_the_first_epoch(ON_SHAPES.format("shapes", "run"), monkeypatch)
    assert saved("run") == ["model-0+1.safetensors"]
    Path("elsewhere").mkdir()
    shutil.move("run", "elsewhere/resumed")
    shutil.move(shapes, "elsewhere/images")
    printed = cli("train", ON_SHAPES.format("elsewhere/images", "elsewhere/resumed"))
    assert "Resuming after step 1 of epoch 1 of 2" in printed
    assert_identical(learnt("elsewhere/resumed"), learnt("whole"))


def test_results_say_that_the_precision_changed_on_the_way(monkeypatch):
    stop_in_the_first_epoch(command("CoOp", "run", 2), monkeypatch)
    monkeypatch.setattr("m3pl.methods.building.choose_dtype", lambda *_: torch.bfloat16)
    assert "in float32 so far, and goes on in bfloat16" in cli("train", command("CoOp", "run", 2))
    assert results("run")["precision"] == {"training_steps": {"float32": 1, "bfloat16": 3}, "test": "bfloat16"}


def test_a_state_within_the_first_epoch_is_kept_from_other_settings_and_checked_for_damage(monkeypatch):
    stop_in_the_first_epoch(command("CoOp", "run"), monkeypatch)
    state = Path("run/prompt_learner/model-0+1.safetensors")
    content = state.read_bytes()
    assert "OPTIM.MAX_EPOCH was 4 and is now 5" in refusal("train", command("CoOp", "run", 5))
    assert "stopped after step 1 of epoch 1" in refusal("train --eval-only --model-dir run --output-dir test")
    assert state.read_bytes() == content

    one_bit_flipped = content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]
    state.write_bytes(one_bit_flipped)
    message = refusal("train", command("CoOp", "run"))
    assert "model-0+1.safetensors is damaged" in message and "delete it to resume" in message
    assert state.read_bytes() == one_bit_flipped

    state.unlink()
    cli("train", command("CoOp", "run"))
    cli("train", command("CoOp", "whole"))
    assert_identical(learnt("run"), learnt("whole"))


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, *words(arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )


def test_kill_9_in_mid_save_loses_nothing():
    dies_in_third_save = """
import glob, os, sys
from m3pl.cli.main import main
def fsync(file):
    if glob.glob('killed/*/.model-3*'):
        os.ftruncate(file, 100)
        os.kill(os.getpid(), 9)
os.fsync = fsync
main(sys.argv[1:])
"""
    process = start(["-c", dies_in_third_save], "train", command("CoOp", "killed"))
    train(command("CoOp", "whole"))
    assert process.wait(200) == -signal.SIGKILL
    assert len(saved("killed")) == 2
    train(command("CoOp", "killed"))
    assert_identical(learnt("killed"), learnt("whole"))
    assert saved("killed") == ["model-4.safetensors"]


def test_a_stop_waits_for_the_end_of_the_outermost_block_that_postpones_it():
    reached = []
    with pytest.raises(KeyboardInterrupt), postponing_stop():
        with postponing_stop():
            request_stop(signal.SIGTERM)
        reached.append("the end")
    assert reached == ["the end"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_process_group_stops_a_run_cleanly(number):
    process = start(REPOSITORY / "train.py", command("CoOp", "run", 5000), "DATALOADER.NUM_WORKERS 1")
    while not list(Path("run").glob("*/model-*")) and process.poll() is None:
        time.sleep(0.1)
    os.killpg(process.pid, number)
    said = process.communicate(timeout=60)[1].decode()
    assert said == "Stopped. The same command goes on from the last checkpoint.\n", said
    assert process.returncode == 128 + number
    assert learnt("run")["context"].isfinite().all()


def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(monkeypatch, 4, lambda images: monkeypatch.setattr(os, "fsync", full) or images)
    assert "No space left on device at run/prompt_learner/model-3" in refusal("train", command("CoOp", "run"))
    assert saved("run") == ["model-2.safetensors"] and learnt("run")


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch):
    at_step(monkeypatch, 4, lambda images: images * float("nan"))
    message = refusal("train", command("IVLP", "run"))
    assert "non-finite in epoch 3" in message and "model-2.safetensors" in message
    assert all(tensor.isfinite().all() for tensor in learnt("run").values())
    assert "stopped after epoch 2" in refusal("train --eval-only --model-dir run --output-dir test")


def test_old_checkpoints_are_pruned_unless_asked_for():
    train(command("CoOp", "run", 5), "TRAIN.CHECKPOINT_FREQ 2")
    assert saved("run") == [f"model-{epoch}.safetensors" for epoch in (2, 4, 5)]


def test_a_busy_folder_is_refused():
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "Another run is using" in refusal("train", command("CoOp", "run"))


def test_other_settings_are_refused_and_shown():
    train(command("CoOp", "run", 1), "OPTIM.LR 0.5")
    before = results("run")
    assert "OPTIM.LR was 0.5 and is now 0.25" in refusal("train", command("CoOp", "run", 1), "OPTIM.LR 0.25")
    assert "TRAINER.NAME was 'CoOp'" in refusal("train", command("VPT", "run", 1))
    assert results("run") == before


def test_other_images_are_refused(shapes):
    arguments = "--trainer CoOp --backbone pocket --data shapes --output-dir run OPTIM.MAX_EPOCH 1"
    train(arguments)
    (shapes / "grass/0.png").unlink()
    picture(shapes / "grass/new.png")
    assert "shots.json" in refusal("train", arguments)
