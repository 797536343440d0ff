"""From starting Python to the first token, and the peak memory, each in a fresh process.

"Cold" has an empty compilation cache and "warm" a full one; the weights are on disk either way.

Usage: python benchmarks/startup.py
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
CHAT = [{"role": "user", "content": "Why is the sky blue? Answer in one paragraph, for a ten-year-old."}]
CACHE_ALL = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}  # As specjax sets for its own cache.
CASES: dict[str, dict[str, Any]] = {
    "360M bfloat16": {"model": MEDIUM},
    "360M int8": {"model": MEDIUM, "quantization": "int8"},
    "1.7B int8, drafted": {"model": LARGE, "quantization": "int8", "speculative_config": {"model": SMALL}},
}


def run_specjax(settings: dict[str, Any]) -> dict[str, float]:
    import jax

    from specjax import LLM, SamplingParams

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    llm, params = LLM(**settings), SamplingParams(temperature=0, max_tokens=32)
    first = min(time.time() for _ in llm.stream(CHAT, params))
    used = sum(event.endswith("backend_compile_duration") for event in compiled)
    llm.reset_prefix_cache()
    start = time.time()
    again = min(time.time() for _ in llm.stream(CHAT, params)) - start
    llm.warm_up()
    # A full batch of long prompts, for the largest temporaries.
    llm.generate([{"prompt_token_ids": [100 + i] * 64} for i in range(16)], SamplingParams(max_tokens=8))
    layout, pool = llm._loaded.layout, llm._engine.scheduler.pools[0]
    return {
        "first": first,
        "again": again,
        "executables": used,
        "all executables": sum(event.endswith("backend_compile_duration") for event in compiled),
        "weights": sum(leaf.nbytes for leaf in jax.tree.leaves(llm._loaded.models)),
        # The cache takes memory only as it is written, so the pages never used are left out.
        "cache": (layout.num_pages - len(pool._blank)) * sum(pool.page_bytes for pool in layout.pools),
    }


def run_transformers(settings: dict[str, Any]) -> dict[str, float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    model = AutoModelForCausalLM.from_pretrained(settings["model"], dtype=settings["dtype"])
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    first = time.time()
    model.generate(**inputs, max_new_tokens=1)
    return {"first": first, "again": time.time() - first}


def measure(engine: str, settings: dict[str, Any], cache: str) -> dict[str, float]:
    start = time.time()
    command = [sys.executable, __file__, "--child", engine, json.dumps(settings)]
    output = subprocess.check_output(
        command, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache} | CACHE_ALL
    )
    result = json.loads(output)
    return result | {"first": result["first"] - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        result = (run_specjax if args.child[0] == "specjax" else run_transformers)(json.loads(args.child[1]))
        print(json.dumps(result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))
        return

    runs: dict[str, list[dict[str, float]]] = {}
    for _ in range(args.repeats):
        for name, settings in CASES.items():
            with tempfile.TemporaryDirectory() as cache:
                for state in ("cold", "warm"):
                    runs.setdefault(f"specjax {name}, {state}", []).append(
                        measure("specjax", settings, cache)
                    )
        for model in (MEDIUM, LARGE):
            for dtype in ("bfloat16", "float32"):
                name = f"transformers {model.split('-')[1]} {dtype}"
                runs.setdefault(name, []).append(
                    measure("transformers", {"model": model, "dtype": dtype}, "")
                )

    print("| | First token, s | Once loaded, ms | Peak GB | Weights + cache in use, GB | Executables (all) |")
    print("|---" * 6 + "|")
    for name, results in runs.items():
        m = {key: statistics.median(result[key] for result in results) for key in results[0]}
        row = f"| {name} | {m['first']:.1f} | {m['again'] * 1e3:.0f} | {m['peak'] / 1e9:.2f} |"
        if "weights" not in m:
            print(row, "| |")
            continue
        sizes = f"{m['weights'] / 1e9:.2f} + {m['cache'] / 1e9:.2f}"
        print(row, f"{sizes} | {m['executables']:.0f} ({m['all executables']:.0f}) |")


if __name__ == "__main__":
    main()
