#!/bin/sh
# Quantises a model once, checks the result against its source, and runs it. It writes into the current folder.
set -e
specjax convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2-int8 --quantize int8 --verify
specjax inspect smollm2-int8
specjax generate smollm2-int8 "What is the capital of France?" --temperature 0 --max-tokens 16
