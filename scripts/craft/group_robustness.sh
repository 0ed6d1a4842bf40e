#!/usr/bin/env bash
# Train on all images of a set with groups, and test each group.
# Add TRAINER.CRAFT.BASE PromptSRC, for instance, for another base than MaPLe.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script CRAFT groups "DATASET SEED [CFG] [GPU]" "$@"
