"""What a round costs, against one plain step of the same int8 model with 512 tokens of context.

Usage: python benchmarks/round_cost.py [MODEL]
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from common import MEDIUM, SMALL, load, machine, spread

from specjax import SamplingParams
from specjax.bench.measure import run_jobs
from specjax.decoding.plan import Plan
from specjax.drafters import Context, Draft, Memory, Pick
from specjax.drafters.lookup import NoModel
from specjax.engine import Engine, LoadedModel

CONTEXT, ROUNDS, REPEATS = 512, 32, 9
PROMPT = np.random.default_rng(0).integers(1000, 40000, CONTEXT).tolist()


class FreeDrafts(NoModel):
    """Always offers a full block of token 0, at no cost. The context then grows as in plain decoding."""

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        return draft, memory


def warm_engine(loaded: LoadedModel) -> Engine:
    engine = Engine(replace(loaded, config=loaded.config.model_copy(update={"enable_prefix_caching": True})))
    engine.warm_up()
    return engine


def through_engine(engine: Engine, **sampling: float) -> float:
    """Seconds a round, after the first output."""
    params = SamplingParams.of(
        **{"temperature": 0, **sampling}, max_tokens=ROUNDS + 16, ignore_eos=True, seed=0
    )
    [trace] = run_jobs(engine, [(PROMPT, params)]).traces
    last = min(ROUNDS, len(trace.arrivals) - 2)  # The final blocks are cut short by max_tokens.
    return (trace.arrivals[last] - trace.arrivals[0]) / last


def bare_loop(engine: Engine) -> float:
    """Seconds a round of the compiled calls alone: nothing is scheduled or read."""
    block = engine.layout.max_drafts + 1
    request = engine.prepare(PROMPT, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True))
    engine.submit(request)
    engine.step()
    slot = engine.scheduler.running[request.samples[0]]
    for pool, table in zip(engine.scheduler.pools, filter(None, slot.tables), strict=True):
        pool.grow(table, CONTEXT + (ROUNDS + 3) * block)
    engine.runner.admit(slot, engine.runner.describe(slot))  # Again, now with every page that it will need.
    plan = Plan.blank(engine.layout)
    plan.max_rows[slot.index], plan.max_drafts[slot.index] = CONTEXT - slot.num_cached[0], block - 1
    engine.runner.run(plan, int(plan.max_rows.sum()), 1)
    engine.runner.wait()
    plan.max_rows[slot.index] = block
    rounds = ROUNDS if block == 1 else ROUNDS // 3
    start = time.perf_counter()
    for _ in range(rounds):
        engine.runner.run(plan, block, 1)
    engine.runner.wait()
    seconds = (time.perf_counter() - start) / rounds
    engine.abort(request)
    engine.step()
    return seconds


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else MEDIUM
    loaded = load(
        model, quantization="int8", speculative_config={"model": SMALL, "num_speculative_tokens": 4}
    )
    alone = loaded.without_drafter()
    plain, drafted = warm_engine(alone), warm_engine(loaded)
    short = warm_engine(
        replace(alone, layout=replace(alone.layout, caches=(alone.layout.caches[0]._replace(max_len=640),)))
    )
    cases: dict[str, Callable[[], float]] = {
        "Plain step": lambda: through_engine(plain),
        "Plain step, bare loop": lambda: bare_loop(plain),
        "Plain step, max_model_len 640": lambda: through_engine(short),
        "Temperature 0.7, top_p 0.9": lambda: through_engine(plain, temperature=0.7, top_p=0.9),
        "Repetition penalty 1.1": lambda: through_engine(plain, repetition_penalty=1.1),
    }
    for tokens in (4, 8):
        free = replace(
            alone,
            layout=replace(alone.layout, max_drafts=tokens - 1),
            models=alone.models._replace(drafter=FreeDrafts()),
        )
        cases[f"Verify {tokens} tokens"] = functools.partial(through_engine, warm_engine(free))
    cases["Drafted round"] = lambda: through_engine(drafted)
    cases["Drafted round, bare loop"] = lambda: bare_loop(drafted)
    cases["Drafted round, temperature 0.7, top_p 0.9"] = lambda: through_engine(
        drafted, temperature=0.7, top_p=0.9
    )

    times: dict[str, list[float]] = {name: [] for name in cases}
    for repeat in range(REPEATS + 1):
        for name in list(cases)[:: -1 if repeat % 2 else 1]:
            times[name].append(cases[name]())
    print(f"{model}; {machine(loaded)}\n\n| | ms | Plain steps (range) |\n|---|---|---|")
    for name, seconds in times.items():  # The first repeat filled the prefix cache.
        ratios = [ours / base for ours, base in zip(seconds[1:], times["Plain step"][1:], strict=True)]
        print(f"| {name} | {statistics.median(seconds[1:]) * 1e3:.1f} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
