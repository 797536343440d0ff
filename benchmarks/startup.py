"""From starting Python to the first token, and the peak memory, each in a fresh process.

"Cold" has an empty cache folder, and "warm" the one that the cold start left. The checkpoint is on disk.
The engines take turns within a case, and the last column tells whether the system kept their files in memory.

Usage: python benchmarks/startup.py
"""

import argparse
import itertools
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
CHAT = [{"role": "user", "content": "Why is the sky blue? Answer in one paragraph, for a ten-year-old."}]
# These would share a cache between the cases, or keep Python from caching its bytecode.
_OWN_VARIABLES = "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"
CASES: dict[str, dict[str, Any]] = {
    "360M bfloat16": {"model": MEDIUM},
    "360M int8": {"model": MEDIUM, "quantization": "int8"},
    "1.7B int8, drafted": {"model": LARGE, "quantization": "int8", "speculative_config": {"model": SMALL}},
}


def run_specjax(settings: dict[str, Any]) -> dict[str, float]:
    from specjax import LLM, SamplingParams

    llm, params = LLM(**settings), SamplingParams(temperature=0, max_tokens=32)
    first = min(time.time() for _ in llm.stream(CHAT, params))
    llm.reset_prefix_cache()
    start = time.time()
    again = min(time.time() for _ in llm.stream(CHAT, params)) - start
    llm.warm_up()
    # A full batch of long prompts, for the largest temporaries.
    llm.generate([{"prompt_token_ids": [100 + i] * 64} for i in range(16)], SamplingParams(max_tokens=8))
    weights = sum(array.nbytes for array in llm._engine.runner.programs.weights)
    return {"first": first, "again": again, "weights": weights}


def run_transformers(settings: dict[str, Any]) -> dict[str, float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    model = AutoModelForCausalLM.from_pretrained(settings["model"], dtype=settings["dtype"])
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    first = time.time()
    model.generate(**inputs, max_new_tokens=1)
    return {"first": first, "again": time.time() - first}


def run_vllm(settings: dict[str, Any]) -> dict[str, float]:
    from vllm import LLM, SamplingParams

    llm = LLM(**settings, max_model_len=1024, max_num_seqs=12, enable_prefix_caching=False)
    llm.chat(CHAT, SamplingParams(max_tokens=1))
    first = time.time()
    llm.chat(CHAT, SamplingParams(max_tokens=1))
    return {"first": first, "again": time.time() - first}


def measure(
    python: str, engine: str, settings: dict[str, Any], variables: dict[str, str]
) -> dict[str, float]:
    variables = variables | {name: x for name, x in os.environ.items() if name not in _OWN_VARIABLES}
    command, start = [python, "-P", __file__, "--child", engine, json.dumps(settings)], time.time()
    lines = subprocess.check_output(command, env=variables, text=True).splitlines()
    [result] = (json.loads(line) for line in lines if line.startswith('{"first"'))
    return result | {"first": result["first"] - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--other", metavar="PYTHON", help="that of another specjax, to time it too")
    parser.add_argument("--vllm", metavar="PYTHON", help="that of vLLM, which is timed once, with its cache")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run = {"specjax": run_specjax, "transformers": run_transformers, "vllm": run_vllm}[args.child[0]]
        result = run(json.loads(args.child[1]))
        usage = resource.getrusage(resource.RUSAGE_SELF)
        print(json.dumps(result | {"peak": usage.ru_maxrss * 1024, "read": usage.ru_inblock * 512}))
        return

    from child_engine import vllm_environment
    from huggingface_hub.constants import HF_HOME

    runs: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
    pythons = {"specjax": sys.executable} | ({"the other specjax": args.other} if args.other else {})
    with tempfile.TemporaryDirectory() as caches:
        for (case, settings), repeat in itertools.product(CASES.items(), range(args.repeats + 1)):
            for name, python in pythons.items():
                variables = {"XDG_CACHE_HOME": f"{caches}/{name} {case}", "HF_HOME": HF_HOME}
                result = measure(python, "specjax", settings, variables)
                runs[f"{name} {case}, {'warm' if repeat else 'cold'}"].append(result)
            plain = {"model": settings["model"], "dtype": "bfloat16"}
            result = measure(sys.executable, "transformers", plain, {})
            runs[f"transformers {case.split()[0]} bfloat16"] += [result] if repeat else []
    if args.vllm:
        settings = {"model": MEDIUM, "dtype": "bfloat16"}
        runs["vLLM 360M bfloat16"] = [measure(args.vllm, "vllm", settings, vllm_environment(args.vllm))]

    print("| | First token, s | Once loaded, ms | Peak, GB | Weights, GB | Read from disk, MB |")
    print("|---" * 6 + "|")
    for name, results in sorted(runs.items()):
        middle = {key: statistics.median(result[key] for result in results) for key in results[0]}
        times = [result["first"] for result in results]
        print(
            f"| {name} | {middle['first']:.2f} ({min(times):.2f}-{max(times):.2f}) "
            f"| {middle['again'] * 1e3:.0f} | {middle['peak'] / 1e9:.2f} "
            f"| {middle.get('weights', math.nan) / 1e9:.2f} | {middle['read'] / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
