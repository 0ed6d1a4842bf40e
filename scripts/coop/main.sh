#!/usr/bin/env bash
# Train CoOp on all classes with seeds 1 to 3.
if (($# < 6)); then
    echo "error: This script takes: DATASET CFG POSITION N_CTX SHOTS CSC, as in: dtd vit_b16 end 16 16 False" >&2
    exit 2
fi
VARIANT=nctx$4_csc$6_ctp$3 exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script CoOp few_shot "DATASET CFG SHOTS [GPU]" \
    "$1" "$2" "$5" "${@:7}" TRAINER.COOP.CLASS_TOKEN_POSITION "$3" TRAINER.COOP.N_CTX "$4" TRAINER.COOP.CSC "$6"
