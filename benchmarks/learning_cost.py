"""What learning costs a server, for SmolLM2-135M with the example EAGLE-3.

Usage: python benchmarks/learning_cost.py TRAFFIC

First two engines, of which one captures, take turns at the same requests. Then an engine answers one request
after another beside an attempt to learn, which is paced as in a server that is never idle.
"""

import argparse
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from common import encode_sets, machine, spread
from learning import ORIGINAL, REQUESTS, Prompts, answer, params, start

from specjax import LLM
from specjax.bench.measure import Run, run_jobs
from specjax.learning.process import Pace

REPEATS, SECONDS_TO_START = 9, 45


def capture_cost(capturing: LLM, plain: LLM, prompts: Prompts) -> None:
    assert capturing._learner
    for streams in (1, 16):
        ratios = []
        for repeat in range(REPEATS):
            runs, first = {capturing: Run(), plain: Run()}, 32 * repeat
            jobs = [(prompt, params(seed)) for seed, prompt in enumerate(prompts[first : first + 32], first)]
            for turn, batch in enumerate(
                [[job] for job in jobs[:8]] if streams == 1 else [jobs[:16], jobs[16:]]
            ):
                for llm in list(runs)[:: 1 if turn % 2 else -1]:
                    llm.reset_prefix_cache()
                    began, run = time.perf_counter(), run_jobs(llm._engine, batch, streams)
                    if llm is capturing:
                        capturing._learner.flush()  # Writing must not fall in the other's turn.
                    runs[llm].add(Run(time.perf_counter() - began, run.traces))
            ratios.append(100 * runs[capturing].tokens_per_second / runs[plain].tokens_per_second)
        print(f"{streams} streams: with capture, {spread(ratios)}% of the tokens a second", flush=True)
    assert capturing._learner.store.num_dropped == 0


def latencies(llm: LLM, prompts: Prompts) -> np.ndarray:
    """The median time to the first token, the mean time per token and the 99th percentile of gaps, in ms."""
    llm.reset_prefix_cache()
    traces = run_jobs(llm._engine, [(prompt, params(seed)) for seed, prompt in enumerate(prompts)]).traces
    gaps = np.concatenate([np.diff(trace.arrivals) for trace in traces])
    first = statistics.median(trace.arrivals[0] - trace.start for trace in traces)
    per_token = gaps.sum() / sum(len(trace.token_ids) - 1 for trace in traces)
    return 1000 * np.array([first, per_token, np.percentile(gaps, 99)])


def training_cost(learning: LLM, serving: LLM, prompts: Prompts) -> None:
    """One attempt goes on throughout, and only its share of time changes."""
    learner = learning._learner
    assert learner
    pace = Pace(lambda: True, 1)
    attempt = threading.Thread(target=learner.learn, args=(learning._driver.on_each, None, pace))
    attempt.start()
    time.sleep(SECONDS_TO_START)
    figures: dict[float, list[np.ndarray]] = {0: [], 0.1: [], 0.5: []}
    for _ in range(5):
        for share, rows in figures.items():
            pace.share = share
            rows.append(latencies(serving, prompts))
    assert learner.is_learning
    learner.close()
    attempt.join()
    print("| Share | First token, ms | Per token, ms | 99th percentile of gaps, ms |")
    for share, rows in figures.items():
        print(f"| {share} | {' | '.join(spread(column) for column in np.transpose(rows))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traffic", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        capturing, plain = start(ORIGINAL, folder), start(ORIGINAL)
        [prompts] = encode_sets(plain._loaded, [str(parser.parse_args().traffic)], REQUESTS).values()
        print(machine(plain._loaded))
        for llm in (capturing, plain):
            llm.warm_up()
            answer(llm, prompts[:4])
        capture_cost(capturing, plain, prompts)
        training_cost(capturing, plain, prompts[:8])


if __name__ == "__main__":
    main()
