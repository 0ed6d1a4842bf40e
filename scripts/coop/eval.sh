#!/usr/bin/env bash
# Test main.sh's three ImageNet models on another data set.
VARIANT=nctx16_cscFalse_ctpend exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script CoOp xd_test "DATASET CFG [GPU]" "$@"
