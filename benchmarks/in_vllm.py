"""Load drafters that specjax wrote in vLLM, and compare the accepted lengths.

python benchmarks/in_vllm.py VLLM_PYTHON DATASET DRAFTER...
"""

import argparse
from typing import Any

from child_engine import ChildEngine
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

        options = {"model": args.model, "enforce_eager": True, "disable_log_stats": False}
        with ChildEngine(args.python, "vllm", **settings, **options) as vllm:
            counts = vllm.run(prompts, MAX_TOKENS, counts=True)["counts"]
        accepted, drafts = (counts[f"vllm:spec_decode_num_{name}"] for name in ("accepted_tokens", "drafts"))
        print(f"{drafter}: {1 + accepted / drafts:.2f} in vLLM, {ours:.2f} in specjax", flush=True)


if __name__ == "__main__":
    main()
