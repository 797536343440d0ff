"""What a drafter gains by learning from traffic, for SmolLM2-135M with the example EAGLE-3.

    python benchmarks/learning.py gain TRAFFIC JUDGED [OTHER...]
    python benchmarks/learning.py shift OUT.svg TRAFFIC...

`gain` answers 300 prompts of TRAFFIC and learns for at most ten minutes. It then gives the accepted length on
the other files, and the speed on JUDGED. `shift` answers each file in turn, learns whenever a server would,
and draws the accepted length beside that of the unchanged drafter.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import EXAMPLES, SMALL, encode_sets, load, loops, machine, spread

from specjax import LLM, Completion, SamplingParams, SpeculationStats
from specjax.bench.measure import Run, run_jobs
from specjax.engine import Engine
from specjax.learning.background import is_due

ORIGINAL = f"{EXAMPLES}-eagle3"
SETTINGS: dict[str, Any] = {"quantization": "int8", "max_model_len": 2048}
REQUESTS, BLOCK, TIMED, REPEATS = 300, 25, 24, 3
Prompts = Sequence[list[int]]


def start(drafter: str | Path, learn_dir: str | None = None) -> LLM:
    """An engine with a fixed N, and so without the lookup."""
    config = {"model": drafter, "num_speculative_tokens": 3, "learn_dir": learn_dir}
    return LLM(SMALL, speculative_config=config, **SETTINGS)


def params(seed: int) -> SamplingParams:
    return SamplingParams(temperature=0.7, seed=seed, max_tokens=256)


def answer(llm: LLM, prompts: Prompts, first_seed: int = 0) -> list[Completion]:
    given = [params(first_seed + index) for index in range(len(prompts))]
    return [result.outputs[0] for result in llm.generate(prompts, given, use_tqdm=False)]


def accepted_length(replies: Sequence[Completion]) -> float:
    return SpeculationStats.total(x.stats for x in replies if not loops(x.token_ids)).mean_accepted_length


def gain(traffic_file: str, judged_files: list[str], folder: str) -> None:
    llm = start(ORIGINAL, folder)
    [traffic] = encode_sets(llm._loaded, [traffic_file], REQUESTS).values()
    judged = encode_sets(llm._loaded, judged_files, None)
    assert not any(prompt in traffic for prompts in judged.values() for prompt in prompts)
    served = answer(llm, traffic)
    result = llm.learn(max_seconds=600)
    print(f"{machine(llm._loaded)}\n{result.message} That took {result.seconds:.0f} s.", flush=True)
    if not result.swapped:
        return
    drafters = {"unchanged": ORIGINAL, "learned": f"{folder}/drafters/0001"}
    llms = [start(drafter) for drafter in drafters.values()]
    for name, prompts in judged.items():
        old, new = (answer(each, prompts, REQUESTS) for each in llms)
        assert [reply.token_ids for reply in old] == [reply.token_ids for reply in new]
        before, after, looping = (
            accepted_length(old),
            accepted_length(new),
            sum(loops(x.token_ids) for x in old),
        )
        left_out = f"{looping} of {len(old)} replies loop and are left out"
        print(f"{name}: {before:.2f} to {after:.2f} ({after / before - 1:+.1%}); {left_out}", flush=True)
    compare_speed(drafters, served, next(iter(judged.values()))[:TIMED])


def compare_speed(drafters: dict[str, str], served: list[Completion], prompts: Prompts) -> None:
    """Time one stream with the default settings. Each lookup has the traffic's replies to draft from."""
    loaded = {name: load(SMALL, speculative_config={"model": x}, **SETTINGS) for name, x in drafters.items()}
    engines = {"plain": Engine(loaded["unchanged"].without_drafter())}
    engines |= {name: Engine(each) for name, each in loaded.items()}
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for engine in engines.values():
        engine.warm_up()
    for repeat in range(REPEATS):
        runs = {name: Run() for name in engines}
        for engine in engines.values():
            engine.reset_prefix_cache()
            if engine._corpus:
                for reply in served:
                    engine._corpus.add(reply.token_ids, b"")
        for seed, prompt in enumerate(prompts, REQUESTS + repeat * len(prompts)):
            for name, engine in engines.items():
                runs[name].add(run_jobs(engine, [(prompt, params(seed))]))
        for name, run in runs.items():
            speeds[name].append(run.tokens_per_second)
    for name, values in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(values, speeds["unchanged"], strict=True)]
        print(f"{name}: {spread(values)} tokens/s, {spread(ratios)} of the unchanged drafter's")


def shift(out: str, files: list[str], folder: str) -> None:
    llms = {"Learning": start(ORIGINAL, folder), "Unchanged": start(ORIGINAL)}
    learning, lengths = llms["Learning"], {name: list[float]() for name in llms}
    kinds, swaps, served = {}, [], 0
    assert learning._learner
    for kind, prompts in encode_sets(learning._loaded, files, None).items():
        kinds[kind] = served
        for first in range(0, len(prompts) - BLOCK + 1, BLOCK):
            for name, llm in llms.items():
                lengths[name].append(accepted_length(answer(llm, prompts[first : first + BLOCK], served)))
            served += BLOCK
            print(served, kind, *(f"{values[-1]:.2f}" for values in lengths.values()), flush=True)
            learning._learner.flush()
            if is_due(learning._learner):
                print((result := learning.learn()).message, flush=True)
                swaps += [served] * result.swapped
    draw(out, lengths, kinds, swaps)


def draw(out: str, lengths: dict[str, list[float]], kinds: dict[str, int], swaps: list[int]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(8.5, 3.4), layout="constrained")
    for (name, values), colour in reversed([*zip(lengths.items(), ["#0b6bcb", "#888"], strict=True)]):
        edges = range(0, BLOCK * len(values) + 1, BLOCK)
        axes.stairs(values, edges, baseline=None, label=name, color=colour, linewidth=1.8)
    for kind, first in kinds.items():
        axes.axvline(first, color="black", linewidth=0.8)
        axes.annotate(f" {kind}", (first, 1.02), xycoords=("data", "axes fraction"))
    for index, served in enumerate(swaps):
        axes.axvline(served, color="#0b6bcb", linestyle=":", label=None if index else "A swap")
    axes.set(xlabel="Requests served", ylabel="Accepted length", xlim=(0, edges[-1]), ylim=(1, None))
    axes.grid(color="#eee")
    axes.set_axisbelow(True)
    axes.legend(loc="lower left", ncols=3)
    figure.savefig(out, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["gain", "shift"])
    parser.add_argument("first", metavar="TRAFFIC|OUT")
    parser.add_argument("files", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (gain if args.what == "gain" else shift)(args.first, args.files, folder)


if __name__ == "__main__":
    main()
