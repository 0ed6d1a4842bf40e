#!/usr/bin/env bash
# Train on the source, by default ImageNet. Add DATASET.UNLABELLED imagenet_sketch for MMD.
# Add TRAINER.CRAFT.BASE PromptSRC, for instance, for another base than MaPLe.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script CRAFT dg_train "[DATASET] SEED [CFG] [GPU]" "$@"
