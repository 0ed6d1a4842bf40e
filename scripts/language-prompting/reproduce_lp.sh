#!/usr/bin/env bash
# Test the prompts in WEIGHTS/base/seed<SEED> on base and new classes.
LINEAGE_TRAINER=IVLP exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script LPT reproduce_base2new "DATASET SEED WEIGHTS [CFG] [GPU]" "$@"
