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
from specjax.bench.measure import run_jobs
from specjax.learning.process import Pace

REPEATS, ROUNDS_IN_TURN, SECONDS_TO_START = 7, 16, 30


def time_turn(llm: LLM) -> float:
    """Run a few rounds. The time includes all that they leave for the threads that copy and write."""
    began = time.perf_counter()
    for _ in range(ROUNDS_IN_TURN):
        if llm._engine.busy:
            llm._engine.step()
    llm._engine.runner.wait()
    if learner := llm._learner:
        learner._captures[0].drain()
        learner.store._writer.submit(int).result()
    return time.perf_counter() - began


def capture_cost(capturing: LLM, plain: LLM, prompts: Prompts) -> None:
    """Both engines run the very same rounds, in turns so short that the machine's drift cancels."""
    assert capturing._learner
    order = [capturing, plain]
    for streams, count in (1, 16), (16, 32):
        ratios = []
        for repeat in range(REPEATS):
            seconds = {capturing: 0.0, plain: 0.0}
            for first in range(count * repeat, count * (repeat + 1), streams):
                for llm in seconds:
                    llm.reset_prefix_cache()
                    for seed in range(first, first + streams):
                        llm._engine.submit(llm._engine.prepare(prompts[seed], params(seed)))
                while any(llm._engine.busy for llm in order):
                    order.reverse()
                    for llm in order:
                        seconds[llm] += time_turn(llm)
            ratios.append(100 * seconds[plain] / seconds[capturing])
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
