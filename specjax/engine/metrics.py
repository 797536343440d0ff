"""The metrics of an `LLM`, under vLLM's names. Each is the total over all replicas."""

from __future__ import annotations

import collections
import threading
from collections.abc import Mapping, Sequence
from typing import get_args

from specjax.engine.engine import Engine
from specjax.engine.requests.request import Request
from specjax.engine.threads.worker import Load
from specjax.metrics import Counter, Gauge, Histogram, Metric, Vector
from specjax.outputs import FinishReason, SpeculationStats

# The upper bounds of the buckets in a histogram of lengths, here and in the server.
TOKEN_BOUNDS = [base * 10.0**power for power in range(7) for base in (1, 2, 5)]


class Metrics:
    """Reads the engines' counts, and keeps those of ended requests. Any thread may call the methods."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        # The garbage collector may close a stream, and so call `record`, in a thread that holds this lock.
        self._lock = threading.RLock()
        self._reasons: collections.Counter[str] = collections.Counter()
        self._prompt_lengths: collections.Counter[int] = collections.Counter()
        self._output_lengths: collections.Counter[int] = collections.Counter()

    def record(self, request: Request) -> None:
        """Count a request that has finished, or that its caller has aborted."""
        with self._lock:
            for sample in request.samples:
                self._reasons[sample.completion.finish_reason if sample.completion else "abort"] += 1
                self._prompt_lengths[len(request.prompt)] += 1
                self._output_lengths[len(sample.tokens) - len(request.prompt)] += 1

    def clear(self) -> None:
        with self._lock:
            for counts in (self._reasons, self._prompt_lengths, self._output_lengths):
                counts.clear()

    def read(self) -> list[Metric]:
        with self._lock:
            reasons, prompts = self._reasons.copy(), dict(self._prompt_lengths)
            outputs = dict(self._output_lengths)
        engines, config = self._engines, self._engines[0].loaded.config
        running, waiting, used_pages, pages = map(sum, zip(*map(Load.of, engines), strict=True))
        prompt_tokens = sum(engine.totals.prompt_tokens for engine in engines)
        labels = {"model_name": config.model}
        metrics = [
            Gauge("vllm:num_requests_running", labels, running),
            Gauge("vllm:num_requests_waiting", labels, waiting),
            Gauge("vllm:kv_cache_usage_perc", labels, used_pages / pages),
            Counter("vllm:prompt_tokens", labels, prompt_tokens),
            Counter("vllm:generation_tokens", labels, _total(outputs)),
            Counter("vllm:num_preemptions", labels, sum(each.scheduler.num_preemptions for each in engines)),
            Counter("vllm:prefix_cache_queries", labels, prompt_tokens * config.enable_prefix_caching),
            Counter("vllm:prefix_cache_hits", labels, sum(each.totals.cached_tokens for each in engines)),
            *(
                Counter("vllm:request_success", labels | {"finished_reason": reason}, reasons[reason])
                for reason in get_args(FinishReason)
            ),
            _histogram("vllm:request_prompt_tokens", labels, prompts),
            _histogram("vllm:request_generation_tokens", labels, outputs),
        ]
        if engines[0].layout.max_drafts:
            stats = SpeculationStats.total(engine.totals.speculation for engine in engines)
            name = "vllm:spec_decode_num_{}".format
            metrics += [
                Counter(name("drafts"), labels, stats.num_drafts),
                Counter(name("draft_tokens"), labels, stats.num_draft_tokens),
                Counter(name("accepted_tokens"), labels, stats.num_accepted_tokens),
                Vector(name("accepted_tokens_per_pos"), labels, list(stats.num_accepted_tokens_per_pos)),
            ]
        return metrics


def _total(lengths: Mapping[int, int]) -> int:
    return sum(length * count for length, count in lengths.items())


def _histogram(name: str, labels: dict[str, str], lengths: Mapping[int, int]) -> Histogram:
    """Make a histogram from the number of times that each length occurred."""
    count = sum(lengths.values())
    buckets = {str(top): sum(n for length, n in lengths.items() if length <= top) for top in TOKEN_BOUNDS}
    return Histogram(name, labels, count, float(_total(lengths)), buckets | {"+Inf": count})
