#!/usr/bin/env bash
# Train on all classes of the source, by default ImageNet.
LINEAGE_TRAINER=IVLP exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script LPT xd_train "[DATASET] SEED [CFG] [GPU]" "$@"
