"""The part of `specjax bench` that times a running server, which --endpoint selects."""

from __future__ import annotations

import asyncio
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from specjax.bench.random_prompts import ordinary_tokens
from specjax.errors import CheckpointError, InputError
from specjax_serving.load import Endpoint, Job, Result, run_load, served_model

Columns = dict[str, dict[str, str]]


def check(endpoint: Endpoint) -> None:
    if endpoint.ca_certs and not endpoint.ca_certs.is_file():
        raise InputError(f"--ca-certs {endpoint.ca_certs} is not a file.")


def vocabulary(endpoint: Endpoint, tokenizer: str | None) -> Sequence[int]:
    """Return the token ids to make random prompts of. With no name given, the server is asked for one."""
    from specjax.checkpoint import Checkpoint, Tokenizer

    name = tokenizer or endpoint.model or asyncio.run(served_model(endpoint)).path
    try:
        files = Checkpoint.open(name)
        loaded = Tokenizer.load(files)
        return ordinary_tokens(loaded) if loaded else range(files.text_config["vocab_size"])
    except (CheckpointError, KeyError) as error:
        raise InputError(
            f"Random prompts need the model's vocabulary, which {name} does not give: {error} Name the "
            "model's folder or Hugging Face id with --tokenizer."
        ) from None


def measure(
    endpoint: Endpoint,
    take: Callable[[int], list[Job]],
    count: int,
    levels: Sequence[int | None],
    rate: float | None,
    repeats: int,
) -> tuple[list[dict[str, Any]], Columns]:
    """Time the server at each concurrency level. Return the results for JSON, and as a table's columns.

    A repeat has at least `count` requests, and `take` returns a given number of requests to send.
    """
    reports, columns = [], {}
    for level in levels:
        jobs = take(repeats * max(count, level or 1))
        timings, seconds = asyncio.run(run_load(endpoint, jobs, level, rate))
        result = Result.of(timings, seconds)
        if result.failures == result.requests:
            raise InputError(f"{endpoint.url} failed every request: {result.first_failure}")
        if short := sum(
            not timing.error and timing.tokens < job.sampling["max_tokens"]
            for job, timing in zip(jobs, timings, strict=True)
            if job.sampling.get("ignore_eos")
        ):
            print(f"{short} outputs ended early, as at the end of the server's context.", file=sys.stderr)
        reports.append({"concurrency": level, "request_rate": rate, **dataclasses.asdict(result)})
        columns[str(level or "any")] = _column(result)
    return reports, columns


def _column(result: Result) -> dict[str, str]:
    cells = {
        "Requests": str(result.requests),
        "Failed": str(result.failures),
        "Tokens/s": f"{result.tokens_per_second:.1f}",
    }
    for name, latency in (
        ("First token", result.time_to_first_token_ms),
        ("Per token", result.time_per_output_token_ms),
    ):
        cells[f"{name}, ms (p99)"] = f"{latency.median:.1f} ({latency.p99:.1f})" if latency else "-"
    cells["Longest gap, ms"] = f"{result.longest_gap_ms:.0f}"
    length = result.mean_accepted_length
    cells["Mean accepted length"] = f"{length:.2f}" if length else "-"
    return cells
