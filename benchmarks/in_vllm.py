"""Load drafters that specjax wrote in vLLM, and compare the accepted lengths.

python benchmarks/in_vllm.py VLLM_PYTHON DATASET DRAFTER...
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import SMALL, encode_sets, load

from specjax import SamplingParams, SpeculationStats
from specjax.bench.measure import run_jobs
from specjax.checkpoint import Checkpoint
from specjax.drafters import detect_method
from specjax.engine import Engine

PROMPTS, MAX_TOKENS, NUM_DRAFTS = 8, 96, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="That of an environment with vLLM.")
    parser.add_argument("dataset")
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--model", default=SMALL)
    args = parser.parse_args()

    failed = False
    for drafter in args.drafters:
        method = (found := detect_method(Checkpoint.open(drafter))) and found.name
        settings: dict[str, Any] = {
            "speculative_config": {"model": drafter, "method": method, "num_speculative_tokens": NUM_DRAFTS},
            "dtype": "bfloat16",
            "max_model_len": 512,
            "max_num_seqs": PROMPTS,
        }
        loaded = load(args.model, **settings)
        [prompts] = encode_sets(loaded, [args.dataset], PROMPTS).values()
        params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
        traces = run_jobs(Engine(loaded), [(prompt, params) for prompt in prompts], PROMPTS).traces
        ours = SpeculationStats.total(trace.stats for trace in traces).mean_accepted_length

        job = {"settings": settings | {"model": args.model}, "prompts": prompts, "max_tokens": MAX_TOKENS}
        child = [args.python, "-P", Path(__file__).with_name("vllm_child.py")]
        done = subprocess.run(child, input=json.dumps(job), capture_output=True, text=True)
        if theirs := re.search(r"Accepted length: (\S+)", done.stdout):
            print(f"{drafter}: {theirs[1]} in vLLM, {ours:.2f} in specjax", flush=True)
        else:
            print(f"{drafter} failed in vLLM:\n{done.stdout[-6000:]}{done.stderr[-2000:]}", flush=True)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
