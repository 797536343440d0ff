"""The server's Prometheus metrics, under vLLM's names, and its periodic log line of statistics."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import jax.monitoring
import prometheus_client as prom
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from specjax.engine.metrics import TOKEN_BOUNDS
from specjax.engine.stats import CONTEXT_RANGES
from specjax.engine.threads.worker import Worker
from specjax.learning.learner import Learner
from specjax.outputs import Delta, FinishReason, SpeculationStats
from specjax_serving.generation import Generation

_LABELS = ["model_name", "engine"]
_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 1.5, 2.5, 4, 5, 7.5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first output.",
    "inter_token_latency_seconds": "Between outputs, each of which is a whole accepted block.",
    "request_time_per_output_token_seconds": "From the first token to the last, over the tokens less one.",
    "e2e_request_latency_seconds": "From arrival to the last output.",
    "request_queue_time_seconds": "From arrival until first scheduled.",
    "request_prefill_time_seconds": "From first scheduled to the first output.",
    "request_decode_time_seconds": "From the first output to the last.",
    "request_inference_time_seconds": "From first scheduled to the last output.",
    "request_prompt_tokens": "The length of prompts.",
    "request_generation_tokens": "The length of outputs.",
}


class Snapshot(NamedTuple):
    """The load at one moment, and the counts from the server's start until then."""

    time: float
    running: int
    waiting: int
    cache_usage: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    speculation: SpeculationStats


class _Vector(NamedTuple):
    """A metric that has a number for each value of one more label."""

    label: str
    numbers: Mapping[Any, int]


class Metrics:
    """The Prometheus registry, and a collector for the engines' counts.

    Latencies are recorded as deltas arrive. Counts are read from the engines when the metrics are asked for,
    so they already include a request by the time that its reply ends.
    """

    def __init__(self) -> None:
        prom.disable_created_metrics()
        self.registry = registry = prom.CollectorRegistry()
        prom.ProcessCollector(registry=registry)
        self.refusals = prom.Counter(
            "specjax:queue_refusals", "Requests that met a full queue.", registry=registry
        )
        self.executables = self.executables_from_cache = 0
        jax.monitoring.register_event_listener(self._count_cache_hit)
        jax.monitoring.register_event_duration_secs_listener(self._count_executable)

    def watch(self, model: str, workers: Sequence[Worker], learner: Learner | None) -> None:
        """Register the metrics of each replica, once the model is loaded."""
        self._model, self._workers, self._output_tokens = model, workers, [0] * len(workers)
        self._learner = learner
        histograms = {
            name: prom.Histogram(
                f"vllm:{name}",
                text,
                _LABELS,
                buckets=[round(edge, 6) for edge in (_SECONDS if name.endswith("seconds") else TOKEN_BOUNDS)],
                registry=self.registry,
            )
            for name, text in _HISTOGRAMS.items()
        }
        ended = prom.Counter(
            "vllm:request_success",
            "Requests that ended.",
            [*_LABELS, "finished_reason"],
            registry=self.registry,
        )
        ranks = range(len(workers))
        self._histograms = [
            {name: family.labels(model, rank) for name, family in histograms.items()} for rank in ranks
        ]
        self._ended = [
            {why: ended.labels(model, rank, why) for why in get_args(FinishReason)} for rank in ranks
        ]
        self.registry.register(self)

    def record(self, generation: Generation, delta: Delta, now: float) -> None:
        """Update the histograms and counters for a delta that arrived at the time `now`."""
        index, seen = delta.index, {}
        rank = generation.ranks[index // generation.params.n]
        if delta.token_ids:
            self._output_tokens[rank] += len(delta.token_ids)
            if index in generation.first_output:
                seen["inter_token_latency_seconds"] = now - generation.last_output[index]
            else:
                generation.first_output[index] = now
                seen["time_to_first_token_seconds"] = now - generation.arrival
            generation.last_output[index] = now
        if done := delta.completion:
            self._ended[rank][done.finish_reason].inc()
        if done and done.finish_reason != "abort":
            request, first = generation.request_of(index), generation.first_output[index]
            scheduled = request.samples[done.index].first_scheduled or generation.arrival
            seen |= {
                "e2e_request_latency_seconds": now - generation.arrival,
                "request_queue_time_seconds": scheduled - generation.arrival,
                "request_prefill_time_seconds": first - scheduled,
                "request_decode_time_seconds": now - first,
                "request_inference_time_seconds": now - scheduled,
                "request_prompt_tokens": len(request.prompt),
                "request_generation_tokens": len(done.token_ids),
            }
            if len(done.token_ids) > 1:
                seen["request_time_per_output_token_seconds"] = (now - first) / (len(done.token_ids) - 1)
        for name, value in seen.items():
            self._histograms[rank][name].observe(value)

    def snapshot(self, rank: int | None = None) -> Snapshot:
        """Read the load and counts of the replica `rank`, or of all the replicas together."""
        chosen = slice(None) if rank is None else slice(rank, rank + 1)
        loads, engines = zip(*((worker.load, worker.engine) for worker in self._workers[chosen]), strict=True)
        return Snapshot(
            time.monotonic(),
            sum(load.running for load in loads),
            sum(load.waiting for load in loads),
            sum(load.used_pages for load in loads) / sum(load.pages for load in loads),
            sum(engine.totals.prompt_tokens for engine in engines),
            sum(engine.totals.cached_tokens for engine in engines),
            sum(self._output_tokens[chosen]),
            sum(engine.scheduler.num_preemptions for engine in engines),
            SpeculationStats.total(engine.totals.speculation for engine in engines),
        )

    def collect(self) -> Iterable[Metric]:
        """Yield the counters and gauges. prometheus_client calls this for each scrape."""
        families: dict[str, Any] = {}
        for rank in range(len(self._workers)):
            for name, text, value in self._read(rank):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                label, numbers = value if isinstance(value, _Vector) else (None, {"": value})
                family = families.setdefault(
                    name, kind(name, text, labels=[*_LABELS, *filter(None, [label])])
                )
                for key, number in numbers.items():
                    family.add_metric([self._model, str(rank), str(key)], number)
        for name, text, value in (
            self._learner.readings() if self._learner else ()
        ):  # The replicas share these.
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families[name] = kind(name, text, labels=_LABELS[:1])
            families[name].add_metric([self._model], value)
        yield from families.values()
        yield CounterMetricFamily(
            "specjax:executables", "Programs compiled, or read from the cache.", self.executables
        )
        yield CounterMetricFamily(
            "specjax:executables_from_cache", "Those that were read.", self.executables_from_cache
        )

    def _read(self, rank: int) -> Iterator[tuple[str, str, Any]]:
        """Yield the name, help text and value of each of a replica's counters and gauges."""
        now, engine = self.snapshot(rank), self._workers[rank].engine
        asked = now.prompt_tokens * engine.loaded.config.enable_prefix_caching
        yield "vllm:num_requests_running", "Requests that have a slot.", now.running
        yield "vllm:num_requests_waiting", "Requests that wait for one.", now.waiting
        yield "vllm:kv_cache_usage_perc", "The share of pages that requests hold, up to 1.", now.cache_usage
        yield "vllm:prompt_tokens_total", "Prompt tokens taken in.", now.prompt_tokens
        yield "vllm:generation_tokens_total", "Tokens generated.", now.output_tokens
        yield "vllm:num_preemptions_total", "Requests that gave up their pages for a while.", now.preemptions
        yield "vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache.", asked
        yield "vllm:prefix_cache_hits_total", "Tokens found there.", now.cached_tokens
        if engine.layout.max_drafts:
            stats, name = now.speculation, "vllm:spec_decode_num_{}_total".format
            yield name("drafts"), "Rounds in which a request had drafts.", stats.num_drafts
            yield name("draft_tokens"), "Draft tokens that were verified.", stats.num_draft_tokens
            yield name("verified_tokens"), "Proposals that the target scored.", stats.num_draft_tokens
            yield name("accepted_tokens"), "Proposals that stood.", stats.num_accepted_tokens
            totals = engine.totals
            for kind, counts in ("verified", totals.verified_per_pos), ("accepted", totals.accepted_per_pos):
                vector = _Vector("position", dict(enumerate(counts)))
                yield name(f"{kind}_tokens_per_pos"), f"The {kind} tokens, by their position.", vector
            # `vllm bench serve` would add these to its own figures if they had vLLM's prefix.
            for kind, counts in (
                ("drafts", totals.drafts_by_context),
                ("accepted_tokens", totals.accepted_by_context),
            ):
                vector = _Vector("context_from", dict(zip(CONTEXT_RANGES, counts, strict=True)))
                yield f"specjax:spec_decode_{kind}_by_context_total", "By the length of the context.", vector

    def _count_cache_hit(self, event: str, **_: Any) -> None:
        self.executables_from_cache += event.endswith("compilation_cache/cache_hits")

    def _count_executable(self, event: str, duration_secs: float, **_: Any) -> None:
        self.executables += event.endswith("backend_compile_duration")


def describe_interval(before: Snapshot, now: Snapshot) -> str | None:
    """Return the log line for the time between two snapshots, or None if the server was idle."""
    prompt, output = now.prompt_tokens - before.prompt_tokens, now.output_tokens - before.output_tokens
    if not (prompt or output or now.running or now.waiting):
        return None
    seconds = now.time - before.time
    line = (
        f"Prompts {prompt / seconds:.1f} tokens/s, output {output / seconds:.1f} tokens/s, "
        f"{now.running} running, {now.waiting} waiting, KV cache {now.cache_usage:.0%}, "
        f"prefix hits {(now.cached_tokens - before.cached_tokens) / max(prompt, 1):.0%}."
    )
    old, new = before.speculation, now.speculation
    if drafts := new.num_drafts - old.num_drafts:
        pairs = zip(old.num_accepted_tokens_per_pos, new.num_accepted_tokens_per_pos, strict=True)
        stats = SpeculationStats(drafts, 0, tuple(b - a for a, b in pairs))
        rates = " ".join(f"{rate:.2f}" for rate in stats.per_position_acceptance_rate)
        line += f" Mean accepted length {stats.mean_accepted_length:.2f}; by position {rates}."
    return line
