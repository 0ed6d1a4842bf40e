#!/usr/bin/env bash
# Test the model of base2new_train on the new classes.
# Add TRAINER.CRAFT.BASE PromptSRC, for instance, for another base than MaPLe.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script CRAFT base2new_test "DATASET SEED [CFG] [EPOCH] [GPU]" "$@"
