"""Timing an engine on a list of prompts, and comparing two engines in turns."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from specjax.config import SamplingParams
from specjax.engine import Engine
from specjax.outputs import Delta, SpeculationStats
from specjax.progress import progress_bar

Job = tuple[Sequence[int], SamplingParams]


@dataclass
class Trace:
    """One request: when it was submitted, and when each round's output came."""

    start: float
    arrivals: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    stats: SpeculationStats = field(default_factory=SpeculationStats)


@dataclass
class Run:
    seconds: float = 0.0
    traces: list[Trace] = field(default_factory=list)

    def add(self, other: Run) -> None:
        self.seconds += other.seconds
        self.traces += other.traces

    @property
    def tokens_per_second(self) -> float:
        return sum(len(trace.token_ids) for trace in self.traces) / self.seconds

    @property
    def seconds_per_round(self) -> float | None:
        gaps = [b - a for trace in self.traces for a, b in itertools.pairwise(trace.arrivals)]
        return statistics.fmean(gaps) if gaps else None


def run_jobs(engine: Engine, jobs: Sequence[Job], concurrency: int = 1) -> Run:
    """Keep `concurrency` requests going until all are done."""
    waiting, traces, active = deque(jobs), [], 0

    def record(trace: Trace, delta: Delta) -> None:
        nonlocal active
        trace.arrivals.append(time.perf_counter())
        trace.token_ids += delta.token_ids
        if delta.completion:
            trace.stats = delta.completion.stats
            active -= 1

    start = time.perf_counter()
    while waiting or active:
        while waiting and active < concurrency:
            traces.append(Trace(time.perf_counter()))
            engine.submit(engine.prepare(*waiting.popleft(), functools.partial(record, traces[-1])))
            active += 1
        engine.step()
    seconds = time.perf_counter() - start
    engine.runner.wait()  # The round that ran ahead must not be on the next contender's clock.
    return Run(seconds, traces)


@dataclass(frozen=True)
class Spread:
    """Over the repeats."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        return cls(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class Speed:
    tokens_per_second: Spread  # Output tokens over the whole time, prefill included.
    time_to_first_token_ms: float  # The median.
    output_tokens: int  # In one repeat.

    @classmethod
    def of(cls, runs: list[Run]) -> Speed:
        waits = [trace.arrivals[0] - trace.start for run in runs for trace in run.traces]
        tokens = sum(len(trace.token_ids) for trace in runs[0].traces)
        return cls(Spread.of([run.tokens_per_second for run in runs]), 1e3 * statistics.median(waits), tokens)


@dataclass(frozen=True)
class Level:
    """The results at one concurrency. Without a drafter, only the first three are set."""

    concurrency: int
    requests: int
    plain: Speed
    speculative: Speed | None = None
    speedup: Spread | None = None
    mean_accepted_length: float | None = None
    per_position_acceptance_rate: list[float] | None = None
    round_cost_in_plain_steps: float | None = None
    identical_outputs: int | None = None  # Requests whose tokens were plain decoding's in every repeat.


def compare(engines: Sequence[Engine], jobs: list[Job], concurrency: int, repeats: int) -> Level:
    """`engines` is the plain one, then perhaps the speculative one. They take turns at going first."""
    jobs = list(itertools.islice(itertools.cycle(jobs), max(len(jobs), concurrency)))
    batches = [[job] for job in jobs] if concurrency == 1 else [jobs]
    runs = [[Run() for _ in range(repeats)] for _ in engines]
    with progress_bar(f"Concurrency {concurrency}", repeats * len(batches)) as advance:
        for turn, (repeat, batch) in enumerate(itertools.product(range(repeats), batches)):
            for index in range(len(engines))[:: -1 if turn % 2 else 1]:
                runs[index][repeat].add(run_jobs(engines[index], batch, concurrency))
            advance(1)
    if len(engines) == 1:
        return Level(concurrency, len(jobs), Speed.of(runs[0]))

    pairs = list(zip(*runs, strict=True))
    stats = SpeculationStats.total(trace.stats for trace in runs[1][0].traces)
    rounds = [(plain.seconds_per_round, drafted.seconds_per_round) for plain, drafted in pairs]
    costs = [drafted / plain for plain, drafted in rounds if plain and drafted]
    same = [all(a.traces[i].token_ids == b.traces[i].token_ids for a, b in pairs) for i in range(len(jobs))]
    return Level(
        concurrency,
        len(jobs),
        Speed.of(runs[0]),
        Speed.of(runs[1]),
        Spread.of([drafted.tokens_per_second / plain.tokens_per_second for plain, drafted in pairs]),
        stats.mean_accepted_length,
        stats.per_position_acceptance_rate,
        statistics.median(costs) if costs else None,
        sum(same),
    )
