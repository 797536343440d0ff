"""Each number format: its size, its distance from float32, its speed, and how well a drafter does with it.

Usage: python benchmarks/formats.py DATASET...
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import MEDIUM, SMALL, encode_sets, load, machine
from gguf_export import export
from llama_cpp_peer import LlamaCpp
from transformers import AutoModelForCausalLM

from specjax import SamplingParams, SpeculationStats
from specjax.bench.forward import forward
from specjax.bench.measure import run_jobs
from specjax.engine import Engine, LoadedModel
from specjax_convert.run import convert
from specjax_convert.settings import ConvertConfig

NUM_DRAFTS, TIMED = 4, 32


def our_speed(engine: Engine, prompt: list[int]) -> float:
    params = SamplingParams(temperature=0, max_tokens=TIMED, ignore_eos=True)
    return 1 / (run_jobs(engine, [(prompt, params)]).seconds_per_round or float("nan"))


def peer_speed(peer: LlamaCpp, prompt: list[int]) -> float:
    times = [time.perf_counter() for _ in zip(range(TIMED), peer.blocks(prompt), strict=False)]
    return (TIMED - 1) / (times[-1] - times[0])


def accepted_length(chosen: list[np.ndarray], drafted: list[np.ndarray]) -> float:
    """Of greedy drafts along the given texts: a draft stands where both models have the same top token."""
    rounds = []
    for ours, theirs in zip(chosen, drafted, strict=True):
        agrees = (ours == theirs).tolist()
        while len(agrees) > NUM_DRAFTS:
            count = [*agrees[:NUM_DRAFTS], False].index(False)
            rounds.append(SpeculationStats(1, NUM_DRAFTS, tuple(int(k < count) for k in range(NUM_DRAFTS))))
            agrees = agrees[count + 1 :]
    return SpeculationStats.total(rounds).mean_accepted_length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--drafter", default=SMALL)
    parser.add_argument("--prompts", type=int, default=2, help="of each data set")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    ours: dict[str, LoadedModel] = {}
    sizes = {}
    for format in (None, "int8", "fp8", "int4", "mxfp4"):
        with tempfile.TemporaryDirectory() as folder:
            name, out = f"specjax {format or 'bfloat16'}", Path(folder) / "model"
            sizes[name] = sum(
                convert(ConvertConfig.of(source=args.model, out=out, quantize=format))["bytes"].values()
            )
            ours[name] = load(str(out), max_model_len=1024)
    peers = {
        f"llama.cpp {kind}": LlamaCpp(args.model, kind, flash_attention=True) for kind in ("Q8_0", "Q4_0")
    }
    sizes |= {name: export(args.model, name.split()[1]).stat().st_size for name in peers}

    first = ours["specjax bfloat16"]
    prompts = [
        prompt for group in encode_sets(first, args.datasets, args.prompts).values() for prompt in group
    ]
    greedy = SamplingParams(temperature=0, max_tokens=128)
    answers = run_jobs(Engine(first), [(prompt, greedy) for prompt in prompts], concurrency=16).traces
    oracle = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    drafter = load(args.drafter, quantization="int8", max_model_len=1024)

    distances: dict[str, list[np.ndarray]] = {name: [] for name in sizes}
    tops: dict[str, list[np.ndarray]] = {name: [] for name in (*sizes, "truth", "drafter")}
    for prompt, answer in zip(prompts, answers, strict=True):
        text, count = prompt + answer.token_ids[:-1], len(answer.token_ids)
        truth = oracle(torch.tensor([text])).logits[0, -count:].double().log_softmax(1)
        logits = {
            name: forward(loaded, text)[0][-count:] for name, loaded in (ours | {"drafter": drafter}).items()
        }
        for name, peer in peers.items():
            peer.truncate(0)
            logits[name] = peer.feed(text, count)
        for name, rows in (logits | {"truth": truth.numpy()}).items():
            tops[name].append(rows.argmax(axis=1))
        for name in sizes:
            distances[name].append(
                (truth.exp() * (truth - torch.tensor(logits[name]).double().log_softmax(1))).sum(1).numpy()
            )

    engines, prompt = {name: Engine(loaded) for name, loaded in ours.items()}, min(prompts, key=len)
    speeds: dict[str, list[float]] = {name: [] for name in sizes}
    for _ in range(1 + args.repeats):  # The first turn compiles.
        for name in sizes:
            speeds[name].append(
                peer_speed(peers[name], prompt) if name in peers else our_speed(engines[name], prompt)
            )

    print(f"{args.model}; {machine(first)}; {sum(map(len, tops['truth']))} positions\n")
    print(
        "| | MB | Mean KL, nats (standard error) | Same top token | Tokens/s | Accepted length |\n"
        + "|---" * 6
        + "|"
    )
    for name, size in sizes.items():
        kl, rates = np.concatenate(distances[name]), speeds[name][1:]
        same = np.mean(np.concatenate(tops[name]) == np.concatenate(tops["truth"]))
        print(
            f"| {name} | {size / 1e6:.0f} | {kl.mean():.2g} ({kl.std() / len(kl) ** 0.5:.0g}) | {same:.1%} | "
            f"{statistics.median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f}) | "
            f"{accepted_length(tops[name], tops['drafter']):.2f} |"
        )


if __name__ == "__main__":
    main()
