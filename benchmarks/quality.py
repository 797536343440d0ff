"""How far each number format is from transformers in float32, over whole next-token distributions.

Usage: python benchmarks/quality.py DATASET...
"""

import argparse

import numpy as np
import torch
from common import MEDIUM, encode_sets, load, machine
from llama_cpp_peer import LlamaCpp
from transformers import AutoModelForCausalLM

from specjax import SamplingParams
from specjax.bench.forward import forward
from specjax.bench.measure import run_jobs
from specjax.engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--prompts", type=int, default=4, help="of each data set")
    args = parser.parse_args()

    ours = {name or "bfloat16": load(args.model, quantization=name) for name in (None, "int8", "mxfp4")}
    prompts = [
        prompt
        for group in encode_sets(ours["int8"], args.datasets, args.prompts).values()
        for prompt in group
    ]
    greedy = SamplingParams(temperature=0, max_tokens=128)
    answers = run_jobs(
        Engine(ours["bfloat16"]), [(prompt, greedy) for prompt in prompts], concurrency=16
    ).traces
    oracle = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    peer = LlamaCpp(args.model, "Q8_0", flash_attention=False)

    results: dict[str, list[np.ndarray]] = {}
    for prompt, answer in zip(prompts, answers, strict=True):
        text, count = prompt + answer.token_ids[:-1], len(answer.token_ids)
        truth = oracle(torch.tensor([text])).logits[0, -count:].double().log_softmax(1)
        peer.truncate(0)
        outputs = {f"specjax {name}": forward(parts, text)[0][-count:] for name, parts in ours.items()}
        for name, logits in (outputs | {"llama.cpp Q8_0": peer.feed(text, count)}).items():
            logprobs = torch.tensor(logits).double().log_softmax(1)
            kl, agrees = (truth.exp() * (truth - logprobs)).sum(1), truth.argmax(1) == logprobs.argmax(1)
            results.setdefault(name, []).append(np.stack([kl.numpy(), agrees.numpy()]))

    print(
        f"{args.model}; {machine(ours['int8'])}; {sum(len(answer.token_ids) for answer in answers)} positions"
    )
    print("\n| | Mean KL, nats | Standard error | Same top token |\n|---|---|---|---|")
    for name, chunks in results.items():
        kl, agrees = np.concatenate(chunks, axis=1)
        print(f"| {name} | {kl.mean():.2e} | {kl.std() / len(kl) ** 0.5:.0e} | {agrees.mean():.1%} |")


if __name__ == "__main__":
    main()
