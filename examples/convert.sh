#!/bin/sh
# Quantise a model, check the result against its source, and run it.
# The converted model is written to smollm2-int8 in the current folder.
set -e
specjax convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2-int8 --quantize int8 --verify
specjax inspect smollm2-int8
specjax generate smollm2-int8 "What is the capital of France?" --temperature 0 --max-tokens 16
