"""Prometheus metrics under vLLM's names, and the periodic log line."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.monitoring
import prometheus_client as prom
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from specjax.engine import Worker
from specjax.outputs import Delta, SpeculationStats
from specjax_serving.generation import Generation

_LABELS = ["model_name", "engine"]
_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 1.5, 2.5, 4, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(7) for base in (1, 2, 5)]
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
    time: float
    running: int
    waiting: int
    cache_usage: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    speculation: SpeculationStats


class Metrics:
    """Counts are read from the engine when asked for, so they are up to date before a reply ends."""

    def __init__(self) -> None:
        prom.disable_created_metrics()
        self.registry = registry = prom.CollectorRegistry()
        prom.ProcessCollector(registry=registry)
        self.refusals = prom.Counter(
            "specjax:queue_refusals", "Requests that met a full queue.", registry=registry
        )
        self.executables = self.executables_from_cache = self._output_tokens = 0
        jax.monitoring.register_event_listener(self._count_cache_hit)
        jax.monitoring.register_event_duration_secs_listener(self._count_executable)

    def watch(self, model: str, worker: Worker) -> None:
        self._labels, self._worker = [model, "0"], worker
        self._histograms = {
            name: prom.Histogram(
                f"vllm:{name}",
                text,
                _LABELS,
                buckets=[round(edge, 6) for edge in (_SECONDS if name.endswith("seconds") else _TOKENS)],
                registry=self.registry,
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        ended = prom.Counter(
            "vllm:request_success",
            "Requests that ended.",
            [*_LABELS, "finished_reason"],
            registry=self.registry,
        )
        self._ended = {reason: ended.labels(*self._labels, reason) for reason in ("stop", "length", "abort")}
        self.registry.register(self)

    def record(self, generation: Generation, delta: Delta, now: float) -> None:
        index, seen = delta.index, {}
        if delta.token_ids:
            self._output_tokens += len(delta.token_ids)
            if index in generation.first_output:
                seen["inter_token_latency_seconds"] = now - generation.last_output[index]
            else:
                generation.first_output[index] = now
                seen["time_to_first_token_seconds"] = now - generation.arrival
            generation.last_output[index] = now
        if done := delta.completion:
            self._ended[done.finish_reason].inc()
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
            self._histograms[name].observe(value)

    def snapshot(self) -> Snapshot:
        load, engine = self._worker.load, self._worker.engine
        return Snapshot(
            time.monotonic(),
            load.running,
            load.waiting,
            load.used_pages / load.pages,
            engine.totals.prompt_tokens,
            engine.totals.cached_tokens,
            self._output_tokens,
            engine.scheduler.num_preemptions,
            engine.totals.speculation,
        )

    def collect(self) -> Iterator[Metric]:
        now, engine = self.snapshot(), self._worker.engine
        gauges = {
            "vllm:num_requests_running": ("Requests that have a slot.", now.running),
            "vllm:num_requests_waiting": ("Requests that wait for one.", now.waiting),
            "vllm:kv_cache_usage_perc": (
                "The share of pages that requests hold, from 0 to 1.",
                now.cache_usage,
            ),
        }
        asked = now.prompt_tokens * engine.parts.config.enable_prefix_caching
        counters = {
            "vllm:prompt_tokens": ("Prompt tokens taken in.", now.prompt_tokens),
            "vllm:generation_tokens": ("Tokens generated.", now.output_tokens),
            "vllm:num_preemptions": ("Requests that gave up their pages, to resume later.", now.preemptions),
            "vllm:prefix_cache_queries": ("Tokens looked up in the prefix cache.", asked),
            "vllm:prefix_cache_hits": ("Tokens found there.", now.cached_tokens),
            "specjax:executables": ("Programs compiled, or read from the compile cache.", self.executables),
            "specjax:executables_from_cache": ("Those that were read.", self.executables_from_cache),
        }
        if engine.layout.depth:
            stats, prefix = now.speculation, "vllm:spec_decode_num"
            counters |= {
                f"{prefix}_drafts": ("Rounds in which a request had drafts.", stats.num_drafts),
                f"{prefix}_draft_tokens": ("Tokens proposed.", stats.num_draft_tokens),
                f"{prefix}_verified_tokens": ("Proposals that the target scored.", stats.num_draft_tokens),
                f"{prefix}_accepted_tokens": ("Proposals that stood.", stats.num_accepted_tokens),
            }
            yield self._by_position(f"{prefix}_accepted_tokens_per_pos", stats.num_accepted_tokens_per_pos)
            yield self._by_position(f"{prefix}_verified_tokens_per_pos", engine.totals.verified_per_pos)
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (text, value) in values.items():
                family = kind(name, text, labels=_LABELS)
                family.add_metric(self._labels, value)
                yield family

    def _by_position(self, name: str, counts: Iterable[int]) -> Metric:
        family = CounterMetricFamily(name, "By position in the draft.", labels=[*_LABELS, "position"])
        for position, count in enumerate(counts):
            family.add_metric([*self._labels, str(position)], count)
        return family

    def _count_cache_hit(self, event: str, **_: Any) -> None:
        self.executables_from_cache += event.endswith("compilation_cache/cache_hits")

    def _count_executable(self, event: str, duration_secs: float, **_: Any) -> None:
        self.executables += event.endswith("backend_compile_duration")


def describe_interval(before: Snapshot, now: Snapshot) -> str | None:
    """None if nothing happened."""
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
