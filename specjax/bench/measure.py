"""Timing an engine on a list of prompts, and comparing engines in interleaved runs."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from specjax.config import SamplingParams
from specjax.engine import Engine, encode_prompt
from specjax.errors import InputError
from specjax.outputs import Delta, SpeculationStats
from specjax.progress import progress_bar

# A request to time: its prompt's token ids, and its sampling parameters.
Job = tuple[Sequence[int], SamplingParams]
Item = TypeVar("Item")


def make_jobs(
    engines: Sequence[Engine],
    dataset: str,
    prompts: Sequence[Any],
    samplings: Sequence[Mapping[str, Any]],
    template_options: Mapping[str, Any],
    raw: bool,
) -> list[Job]:
    """Tokenize each prompt as a job, and check that every engine accepts it. The engines share a target."""
    loaded, jobs = engines[0].loaded, []
    for number, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True), 1):
        params = loaded.sampling_params(sampling)
        try:
            tokens = encode_prompt(loaded.tokenizer, prompt, template_options, as_chat=not raw).token_ids
            for engine in engines:
                engine.prepare(tokens, params)
        except InputError as error:
            raise InputError(f"Prompt {number} of {dataset}: {error}") from None
        jobs.append((tokens, params))
    return jobs


def at_least(count: int, items: Sequence[Item]) -> list[Item]:
    """Return all the items, repeated from the start as needed to make at least `count`."""
    return list(itertools.islice(itertools.cycle(items), max(len(items), count)))


@dataclass
class Trace:
    """The record of one request: when it was submitted, when each round's output came, and that output."""

    start: float
    arrivals: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    stats: SpeculationStats = field(default_factory=SpeculationStats)


@dataclass
class Run:
    """The traces of some requests, and the seconds that they took in all."""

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
        """The mean time between two outputs of a request, or None if no request had two."""
        gaps = [b - a for trace in self.traces for a, b in itertools.pairwise(trace.arrivals)]
        return statistics.fmean(gaps) if gaps else None


def run_jobs(engine: Engine, jobs: Sequence[Job], concurrency: int = 1) -> Run:
    """Run the jobs on an engine, keeping `concurrency` requests going until all are done."""
    waiting, traces, active = deque(jobs), [], 0

    def record(trace: Trace, delta: Delta) -> None:
        nonlocal active
        trace.arrivals.append(time.perf_counter())
        trace.token_ids += delta.token_ids
        if delta.completion:
            trace.stats = delta.completion.stats
            active -= 1

    start, requests = time.perf_counter(), []
    while waiting or active:
        while waiting and active < concurrency:
            traces.append(Trace(time.perf_counter()))
            requests.append(engine.prepare(*waiting.popleft(), functools.partial(record, traces[-1])))
            engine.submit(requests[-1])
            active += 1
        engine.step()
    seconds = time.perf_counter() - start
    # The engine runs a round ahead. Wait for that round, so that it is not timed as part of the next run.
    engine.runner.wait()
    for request in requests:
        request.check()
    return Run(seconds, traces)


@dataclass(frozen=True)
class Spread:
    """The median and the range of a measurement over its repeats."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        return cls(statistics.median(values), min(values), max(values))

    def describe(self, digits: int = 2) -> str:
        return f"{self.median:.{digits}f} ({self.low:.{digits}f}-{self.high:.{digits}f})"


@dataclass(frozen=True)
class Speed:
    """One engine's throughput and latency over the repeats."""

    tokens_per_second: Spread  # Output tokens over the whole time, prefill included.
    time_to_first_token_ms: float  # The median over all the requests.
    output_tokens: int  # The count in the first repeat.

    @classmethod
    def of(cls, runs: list[Run]) -> Speed:
        waits = [trace.arrivals[0] - trace.start for run in runs for trace in run.traces]
        tokens = sum(len(trace.token_ids) for trace in runs[0].traces)
        return cls(Spread.of([run.tokens_per_second for run in runs]), 1e3 * statistics.median(waits), tokens)


@dataclass(frozen=True)
class Level:
    """The results at one concurrency. Without a drafter, only the first three fields are set."""

    concurrency: int
    requests: int
    plain: Speed
    speculative: Speed | None = None
    speedup: Spread | None = None
    mean_accepted_length: float | None = None
    per_position_acceptance_rate: list[float] | None = None
    round_cost_in_plain_steps: float | None = None
    # The number of requests whose tokens equalled plain decoding's in every repeat.
    identical_outputs: int | None = None

    @classmethod
    def of(cls, concurrency: int, plain: list[Run], drafted: list[Run] | None = None) -> Level:
        """Summarise the runs of plain decoding and of speculation. Each list has a run for each repeat."""
        requests = len(plain[0].traces)
        if drafted is None:
            return cls(concurrency, requests, Speed.of(plain))
        pairs = list(zip(plain, drafted, strict=True))
        stats = SpeculationStats.total(trace.stats for trace in drafted[0].traces)
        rounds = [(a.seconds_per_round, b.seconds_per_round) for a, b in pairs]
        costs = [b / a for a, b in rounds if a and b]
        same = [
            all(a.traces[i].token_ids == b.traces[i].token_ids for a, b in pairs) for i in range(requests)
        ]
        return cls(
            concurrency,
            requests,
            Speed.of(plain),
            Speed.of(drafted),
            Spread.of([b.tokens_per_second / a.tokens_per_second for a, b in pairs]),
            stats.mean_accepted_length,
            stats.per_position_acceptance_rate,
            statistics.median(costs) if costs else None,
            sum(same),
        )


def run_interleaved(
    contenders: Sequence[tuple[Engine, list[Job]]], concurrency: int, repeats: int
) -> list[list[Run]]:
    """Time several engines on the same prompts, and return for each a list with a run for each repeat.

    The engines alternate, and their order is reversed each time, so that a drift in the machine's speed
    affects them alike. At concurrency 1 they alternate after every prompt.
    """
    count = len(contenders[0][1])
    batches = [slice(i, i + 1) for i in range(count)] if concurrency == 1 else [slice(count)]
    runs = [[Run() for _ in range(repeats)] for _ in contenders]
    with progress_bar(f"Concurrency {concurrency}", repeats * len(batches) * len(contenders)) as advance:
        for turn, (repeat, batch) in enumerate(itertools.product(range(repeats), batches)):
            for index in range(len(contenders))[:: -1 if turn % 2 else 1]:
                engine, jobs = contenders[index]
                # Otherwise a lookup would find the reply from the previous repeat.
                engine.reset_prefix_cache()
                runs[index][repeat].add(run_jobs(engine, jobs[batch], concurrency))
                advance(1)
    return runs


def compare(engines: Sequence[Engine], jobs: list[Job], concurrency: int, repeats: int) -> Level:
    """Measure one concurrency. `engines` has the plain engine, and then the speculative one if any."""
    contenders = [(engine, at_least(concurrency, jobs)) for engine in engines]
    return Level.of(concurrency, *run_interleaved(contenders, concurrency, repeats))
