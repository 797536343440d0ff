"""Time specjax and its peers in turns on the same prompts: greedy, batch 1, automatic N.

    python benchmarks/peers.py plain DATASET...
    python benchmarks/peers.py speculative DATASET...
    python benchmarks/peers.py drafters DATASET...

docs/performance.md says what to install.
"""

import argparse
import atexit
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from child_engine import ChildEngine
from common import EXAMPLES, LARGE, MEDIUM, SMALL, encode_sets, load, loops, machine
from llama_cpp_peer import LlamaCpp

from specjax import SamplingParams
from specjax.bench.measure import run_jobs
from specjax.engine import Engine, LoadedModel
from specjax_kernels.cpu.library import thread_count


class Timing(NamedTuple):
    prompt: int
    output: list[int]
    first: float  # Seconds to the first token.
    total: float


Contender = Callable[[list[int], int], Timing]

METRICS: dict[str, Callable[[list[Timing]], float]] = {
    "overall": lambda runs: sum(len(run.output) for run in runs) / sum(run.total for run in runs),
    "decode": lambda runs: (
        sum(len(run.output) - 1 for run in runs) / sum(run.total - run.first for run in runs)
    ),
    "prefill": lambda runs: sum(run.prompt for run in runs) / sum(run.first for run in runs),
}


def specjax(loaded: LoadedModel) -> Contender:
    engine = Engine(loaded)
    engine.warm_up()

    def run(prompt: list[int], limit: int) -> Timing:
        engine.reset_prefix_cache()
        [trace] = run_jobs(engine, [(prompt, SamplingParams(temperature=0, max_tokens=limit))]).traces
        return Timing(
            len(prompt), trace.token_ids, trace.arrivals[0] - trace.start, trace.arrivals[-1] - trace.start
        )

    return run


def llama_cpp(blocks: Callable[[list[int]], Iterator[list[int]]], eos: frozenset[int]) -> Contender:
    def run(prompt: list[int], limit: int) -> Timing:
        start, first = time.perf_counter(), 0.0
        output: list[int] = []
        for token in (token for block in blocks(prompt) for token in block):
            first = first or time.perf_counter() - start
            output.append(token)
            if token in eos or len(output) == limit:
                break
        return Timing(len(prompt), output, first, time.perf_counter() - start)

    return run


def transformers(model: str, drafter: str | None, dtype: str) -> Contender:
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    torch.set_num_threads(thread_count())
    target, assistant = (
        name and AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (model, drafter)
    )

    class Clock(list[float]):
        """A streamer: it is given the prompt, then each round's tokens."""

        def put(self, tokens: Any) -> None:
            self.append(time.perf_counter())

        def end(self) -> None:
            pass

    def run(prompt: list[int], limit: int) -> Timing:
        clock, start = Clock(), time.perf_counter()
        [text] = target.generate(  # type: ignore[union-attr]
            torch.tensor([prompt]),
            max_new_tokens=limit,
            do_sample=False,
            assistant_model=assistant,
            streamer=clock,
        )
        return Timing(
            len(prompt), text[len(prompt) :].tolist(), clock[1] - start, time.perf_counter() - start
        )

    return run


def vllm(python: str, model: str, /, **drafter: Any) -> Contender:
    """Its offline interface gives no first token, so a run of one token stands for that."""
    sizes = {"max_model_len": 1024, "max_num_seqs": 12, "speculative_config": drafter or None}
    engine = ChildEngine(python, "vllm", model=model, dtype="bfloat16", enable_prefix_caching=False, **sizes)
    atexit.register(engine.__exit__)

    def run(prompt: list[int], limit: int) -> Timing:
        first, whole = engine.run([prompt], 1), engine.run([prompt], limit)
        return Timing(len(prompt), whole["replies"][0], first["seconds"], whole["seconds"])

    return run


def plain_field(args: argparse.Namespace) -> tuple[LoadedModel, dict[str, Contender]]:
    model = args.model or MEDIUM
    loaded = load(model, quantization="int8")
    field = {"specjax int8": specjax(loaded), "specjax bfloat16": specjax(load(model))}
    for kind in ("Q8_0", "F16"):
        peer = LlamaCpp(model, kind, args.flash_attention)
        field[f"llama.cpp {kind}"] = llama_cpp(peer.blocks, loaded.eos_token_ids)
    return loaded, field


def speculative_field(args: argparse.Namespace) -> tuple[LoadedModel, dict[str, Contender]]:
    model = args.model or LARGE
    loaded = load(model, quantization="int8", speculative_config={"model": args.drafter})
    field = {"specjax drafted": specjax(loaded), "specjax plain": specjax(loaded.without_drafter())}
    target, drafter = (LlamaCpp(name, "Q8_0", args.flash_attention) for name in (model, args.drafter))
    field["llama.cpp plain"] = llama_cpp(target.blocks, loaded.eos_token_ids)
    for setting in args.llama_drafts:
        num_drafts, _, p_min = setting.partition(":")
        blocks = functools.partial(
            target.blocks, drafter=drafter, num_drafts=int(num_drafts), p_min=float(p_min or 0)
        )
        field[f"llama.cpp drafted {setting}"] = llama_cpp(blocks, loaded.eos_token_ids)
    return loaded, field


def drafters_field(args: argparse.Namespace) -> tuple[LoadedModel, dict[str, Contender]]:
    model = args.model or SMALL
    plain = load(model, quantization="int8")
    field = {"specjax plain": specjax(plain)}
    for name in args.drafters:
        loaded = load(model, quantization="int8", speculative_config={"model": name})
        field[f"specjax {name.rpartition('-')[2]}"] = specjax(loaded)
    peer = LlamaCpp(model, "Q8_0", args.flash_attention)
    return plain, field | {"llama.cpp plain": llama_cpp(peer.blocks, plain.eos_token_ids)}


FIELDS = {"plain": plain_field, "speculative": speculative_field, "drafters": drafters_field}


def report(
    timings: dict[str, dict[str, list[Timing]]], metric: str, leader: str, as_speedup: bool = False
) -> None:
    """Tokens/s by data set, then each contender's ratio with the leader on the prompts that both ran."""
    measure, sets = METRICS[metric], list(timings[leader])
    heading, power = (f"this / {leader}", -1) if as_speedup else (f"{leader} / this", 1)
    over = "sets" if len(sets) > 1 else "prompts"
    print(f"\n| {metric}, tokens/s | {' | '.join(sets)} | all | {heading} (range over {over}) |")
    print("|---" * (len(sets) + 3) + "|")
    for name, by_set in timings.items():
        shared = {key: timings[leader][key][: len(runs)] for key, runs in by_set.items()}
        pairs = [(shared[key], by_set[key]) for key in sets]
        if over == "prompts":
            pairs = [([a], [b]) for a, b in zip(*pairs[0], strict=True)]
        ratios = [(measure(a) / measure(b)) ** power for a, b in pairs]
        ours, theirs = ([run for runs in group.values() for run in runs] for group in (shared, by_set))
        cells = " | ".join(f"{measure(runs):.1f}" for runs in [*by_set.values(), theirs])
        ratio = (measure(ours) / measure(theirs)) ** power
        print(f"| {name} | {cells} | {ratio:.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=list(FIELDS))
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", help="default: SmolLM2-360M for plain, 1.7B for speculative, else 135M")
    parser.add_argument("--drafter", default=SMALL)
    parser.add_argument(
        "--drafters",
        nargs="+",
        default=[*(f"{EXAMPLES}-{name}" for name in ("eagle3", "dflash", "dspark")), "suffix"],
    )
    parser.add_argument("--prompts", type=int, default=4, help="of each data set")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--llama-drafts", nargs="*", default=["7:0.5"], help="llama.cpp's N or N:p_min")
    parser.add_argument(
        "--flash-attention", action=argparse.BooleanOptionalAction, default=True, help="for llama.cpp"
    )
    parser.add_argument("--vllm", metavar="PYTHON", help="that of an environment with vLLM, to time it too")
    parser.add_argument("--transformers-prompts", type=int, default=2, help="0 leaves it out")
    parser.add_argument("--transformers-dtype", default="float32")
    args = parser.parse_args()

    speculative = args.suite == "speculative"
    loaded, field = FIELDS[args.suite](args)
    if args.transformers_prompts and args.suite != "drafters":
        drafter = args.drafter if speculative else None
        field["transformers" + " assisted" * speculative] = transformers(
            loaded.config.model, drafter, args.transformers_dtype
        )
    if args.vllm:
        field["vLLM bfloat16"] = vllm(args.vllm, loaded.config.model)
        if args.suite != "plain":
            own = (args.drafter, "draft_model", 5) if speculative else (f"{EXAMPLES}-eagle3", "eagle3", 3)
            settings = dict(zip(("model", "method", "num_speculative_tokens"), own, strict=True))
            field[f"vLLM bfloat16 {own[1]}, N = {own[2]}"] = vllm(args.vllm, loaded.config.model, **settings)
    sets = encode_sets(loaded, args.datasets, args.prompts)
    if args.suite == "drafters":  # The first prompts whose replies do not loop.
        for key, prompts in encode_sets(loaded, args.datasets, None).items():
            fair = (p for p in prompts if not loops(field["specjax plain"](p, args.max_tokens).output))
            sets[key] = list(itertools.islice(fair, args.prompts))
    for contender in field.values():
        contender(list(range(100, 140)), 8)

    timings: dict[str, dict[str, list[Timing]]] = {name: {key: [] for key in sets} for name in field}
    for key, prompts in sets.items():
        for index, prompt in enumerate(prompts):
            for name in list(field)[:: -1 if index % 2 else 1]:
                if index < args.transformers_prompts or not name.startswith("transformers"):
                    time.sleep(0.3)  # Until the last contender's threads have stopped spinning.
                    timings[name][key].append(field[name](prompt, args.max_tokens))

    print(f"{loaded.config.model}; {machine(loaded)}")
    for metric in ["decode", "prefill"] if args.suite == "plain" else ["overall", "decode"]:
        for leader in list(field)[: 2 if args.suite == "plain" else 1]:
            report(timings, metric, leader, as_speedup=args.suite == "drafters")
    if args.suite != "plain":
        ours = [name for name in field if not name.startswith(("llama.cpp", "transformers", "vLLM"))]
        texts = [[run.output for runs in timings[name].values() for run in runs] for name in ours]
        same = sum(all(text == group[0] for text in group) for group in zip(*texts, strict=True))
        print(f"\nspecjax's drafted text equals its plain text on {same} of {len(texts[0])} prompts.")


if __name__ == "__main__":
    main()
