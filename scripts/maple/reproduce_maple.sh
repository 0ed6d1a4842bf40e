#!/usr/bin/env bash
# Test the prompts in WEIGHTS/base/seed<SEED> on base and new classes.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script MaPLe reproduce_base2new "DATASET SEED WEIGHTS [CFG] [GPU]" "$@"
