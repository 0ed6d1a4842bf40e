#!/usr/bin/env bash
# Train on all classes with seeds 1 to 3.
LINEAGE_TRAINER=IVLP exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script LPT few_shot "DATASET SHOTS [CFG] [GPU]" "$@"
