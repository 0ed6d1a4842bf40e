#!/usr/bin/env bash
# Test the prompts in WEIGHTS/seed<SEED> on another data set.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script MaPLe reproduce_xd "DATASET SEED WEIGHTS [CFG] [GPU]" "$@"
