#!/usr/bin/env bash
# Test the model of xd_train on another data set, or on a shifted one.
LINEAGE_TRAINER=IVLP exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script LPT xd_test "DATASET SEED [CFG] [GPU]" "$@"
