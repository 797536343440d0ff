"""Runs under vLLM's Python for `in_vllm.py`. It reads a job as JSON, and prints the accepted length."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    job = json.load(sys.stdin)
    llm = LLM(**job["settings"], enforce_eager=True, disable_log_stats=False)
    prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=job["max_tokens"]))
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    accepted, drafts = (counts[f"vllm:spec_decode_num_{name}"] for name in ("accepted_tokens", "drafts"))
    print(f"\nAccepted length: {1 + accepted / drafts:.2f}")
