#!/usr/bin/env bash
# Test the prompts in WEIGHTS/<SHOTS>shot/seed1 to seed3.
exec bash "$(dirname "$0")/../run.sh" m3pl.cli.script PromptSRC reproduce_few_shot "DATASET SHOTS WEIGHTS [CFG] [GPU]" "$@"
