#!/usr/bin/env bash
# Test the model of base2new_train on the new classes.
LINEAGE_TRAINER=IVLP exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script LPT base2new_test "DATASET SEED [CFG] [GPU]" "$@"
