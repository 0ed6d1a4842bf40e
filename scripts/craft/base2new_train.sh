#!/usr/bin/env bash
# Train on the base classes, and test on them.
# Add TRAINER.CRAFT.BASE PromptSRC, for instance, for another base than MaPLe.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script CRAFT base2new_train "DATASET SEED [CFG] [GPU]" "$@"
