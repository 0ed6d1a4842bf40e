#!/usr/bin/env bash
# Test the model of domain_shift_train on a shifted set.
# Add TRAINER.CRAFT.BASE PromptSRC, for instance, for another base than MaPLe.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script CRAFT dg_test "DATASET SEED [CFG] [EPOCH] [GPU]" "$@"
