"""Time specjax beside vLLM, or beside another release of specjax, in turns on the same prompts.

    python benchmarks/versus.py plain PYTHON DATASET...       prefill, one stream and many, without a drafter
    python benchmarks/versus.py drafted PYTHON DATASET...     one stream and many, with the example EAGLE-3

PYTHON is that of an environment with the peer. docs/performance.md says how to make one for vLLM.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from child_engine import ChildEngine
from common import EXAMPLES, MEDIUM, SMALL, encode_sets, load, machine, spread
from peak import Peak

from specjax.engine import LoadedModel


class Workload(NamedTuple):
    batches: list[
        list[list[int]]
    ]  # The prompts of a batch run together, and the engines take turns by batch.
    max_tokens: int


def tokens_per_second(engines: dict[str, ChildEngine], workload: Workload, turn: int) -> dict[str, float]:
    """Count the prompts' tokens if only one token is generated, and otherwise the replies' tokens."""
    tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
    for index, batch in enumerate(workload.batches, turn):
        for name in list(engines)[:: -1 if index % 2 else 1]:
            answer = engines[name].run(batch, workload.max_tokens)
            tokens[name] += sum(map(len, batch if workload.max_tokens == 1 else answer["replies"]))
            seconds[name] += answer["seconds"]
    return {name: tokens[name] / seconds[name] for name in engines}


def workloads(args: argparse.Namespace, prompts: Iterator[list[int]]) -> dict[str, Workload]:
    """Return the workloads of one repeat, with prompts of their own."""
    long = list(itertools.islice(itertools.chain.from_iterable(prompts), args.prompt_tokens))
    prefill = {f"Prefill of {len(long)} tokens": Workload([[long]], 1)}
    return (prefill if args.suite == "plain" else {}) | {
        "One stream": Workload([[next(prompts)] for _ in range(args.prompts)], args.max_tokens),
        f"{args.streams} streams": Workload([list(itertools.islice(prompts, args.streams))], args.max_tokens),
    }


def prefill_operations(loaded: LoadedModel, tokens: int) -> float:
    """Return the multiplications and additions for each token of a Llama's prompt, with causal attention."""
    config = loaded.models.target.config
    heads, head = config.num_attention_heads, config.head_size
    products = config.hidden_size * (2 * (heads + config.kv_heads) * head + 3 * config.intermediate_size)
    return 2.0 * config.num_hidden_layers * (products + heads * head * tokens)


def contenders(args: argparse.Namespace) -> dict[str, tuple[str, str, dict[str, Any]]]:
    """Return the Python, the package and the `speculative_config` of each. Ratios refer to the first."""
    ours, theirs = (sys.executable, "specjax"), (args.python, args.peer)
    peer = "vLLM" if args.peer == "vllm" else "The other specjax"
    if args.suite == "plain":
        return {"specjax": (*ours, {}), peer: (*theirs, {})}
    drafter = {"model": args.drafter, "method": args.method}
    field = {
        "specjax, automatic N": (*ours, drafter),
        "specjax, N = 3": (*ours, drafter | {"num_speculative_tokens": 3}),
        "specjax, plain": (*ours, {}),
        f"{peer}, plain": (*theirs, {}),
    }
    return field | {
        f"{peer}, N = {n}": (*theirs, drafter | {"num_speculative_tokens": n}) for n in args.fixed
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["plain", "drafted"])
    parser.add_argument("python")
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--peer", choices=["vllm", "specjax"], default="vllm")
    parser.add_argument(
        "--peer-settings", type=json.loads, default={}, help="more arguments of its LLM, as JSON"
    )
    parser.add_argument("--model", help="default: SmolLM2-360M for plain, and 135M for drafted")
    parser.add_argument("--quantization", help="for both, which suits only a specjax as the peer")
    parser.add_argument("--drafter", default=f"{EXAMPLES}-eagle3")
    parser.add_argument("--method", default="eagle3")
    parser.add_argument("--fixed", type=int, nargs="+", default=[1, 2, 3], help="the peer's values of N")
    parser.add_argument("--prompt-tokens", type=int, default=900)
    parser.add_argument("--prompts", type=int, default=3, help="for one stream, in each repeat")
    parser.add_argument("--streams", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    model = args.model or (MEDIUM if args.suite == "plain" else SMALL)
    loaded = load(model, quantization=args.quantization)
    sets = encode_sets(loaded, args.datasets, None).values()
    prompts = itertools.cycle(prompt for group in zip(*sets, strict=False) for prompt in group)
    shared = {
        "model": model,
        "dtype": "bfloat16",
        "quantization": args.quantization,
        "enable_prefix_caching": False,
    }
    shared |= {"max_model_len": max(args.prompt_tokens + 16, 1024), "max_num_seqs": args.streams}
    with ExitStack() as stack:
        engines = {}
        for name, (python, package, drafter) in contenders(args).items():
            settings = shared | {"speculative_config": drafter or None}
            settings |= {} if name.startswith("specjax") else args.peer_settings
            engines[name] = stack.enter_context(ChildEngine(python, package, **settings))
        peak, peaks = Peak(Path(stack.enter_context(tempfile.TemporaryDirectory()))), []
        results: dict[str, list[dict[str, float]]] = {}
        for repeat in range(args.repeats + 1):  # The first one only warms the engines up.
            peaks.append(peak.operations_per_second(args.quantization is not None))
            for title, workload in workloads(args, prompts).items():
                results.setdefault(title, []).append(tokens_per_second(engines, workload, repeat))

    leader = next(iter(engines))
    print(
        f"{model}; {machine(loaded)}\n\n"
        f"| Tokens/s, and how many times faster {leader} is | {' | '.join(results)} |"
    )
    print("|---" * (len(results) + 1) + "|")
    for name in engines:
        cells = [
            f"{statistics.median(run[name] for run in runs):.1f}"
            + (f": {spread([run[leader] / run[name] for run in runs])}" if name != leader else "")
            for _, *runs in results.values()
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    if args.suite == "plain":
        each, [_, *runs] = prefill_operations(loaded, args.prompt_tokens), next(iter(results.values()))
        print(f"\nThe CPU's peak is {spread([rate / 1e12 for rate in peaks[1:]])} TFLOP/s.")
        for name in engines:
            shares = [run[name] * each / rate for run, rate in zip(runs, peaks[1:], strict=True)]
            print(f"{name} prefills at {spread(shares)} of it.")


if __name__ == "__main__":
    main()
