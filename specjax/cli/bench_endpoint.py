"""The part of `specjax bench` that times a running server, which --endpoint selects."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from specjax.errors import InputError
from specjax_serving.load import Endpoint, Job, Result, run_load

Columns = dict[str, dict[str, str]]


def measure(
    endpoint: Endpoint, jobs: Sequence[Job], levels: Sequence[int | None], rate: float | None, repeats: int
) -> tuple[list[dict[str, Any]], Columns]:
    """Time the server at each concurrency level. Return the results for JSON, and as a table's columns."""
    if endpoint.ca_certs and not endpoint.ca_certs.is_file():
        raise InputError(f"--ca-certs {endpoint.ca_certs} is not a file.")
    reports, columns = [], {}
    for level in levels:
        batch = list(itertools.islice(itertools.cycle(jobs), repeats * max(len(jobs), level or 1)))
        result = Result.of(*asyncio.run(run_load(endpoint, batch, level, rate)))
        if result.failures == result.requests:
            raise InputError(f"{endpoint.url} failed every request: {result.first_failure}")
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
