#!/usr/bin/env bash
# Test zero-shot CLIP. CFG is one of CoOp's files, and names the backbone.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script ZeroshotCLIP zeroshot "DATASET [CFG] [GPU]" "$@"
