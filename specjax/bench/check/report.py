"""Running the checks within a time limit, and describing their results."""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specjax.bench.check import kernels, models
from specjax.bench.check.rounds import Rounds
from specjax_kernels import Backend

FORMAT_VERSION = 1
# The prefixes of the environment variables that the report records.
_ENVIRONMENT = (
    "XLA_",
    "SPECJAX_HIP",
    "SPECJAX_TRIAL",
    "SPECJAX_CPU",
    "SPECJAX_NUM",
    "HIP_VISIBLE",
    "ROCR_VISIBLE",
    "CUDA_VISIBLE",
)

Report = dict[str, Any]


def run_checks(
    ops: Backend, devices: int, minutes: float, report: Report, progress: Callable[[str], None]
) -> None:
    """Run the checks for about `minutes` at most, and put their results in `report`.

    The kernels get a third of the time. `report` is updated and `progress` gets a line after every check, so
    a crash loses only the check that was running.
    """
    sizes, start, longest = models.SMALL if ops.on_host else models.QWEN3_8B, time.monotonic(), 0.0
    report |= {
        "format_version": FORMAT_VERSION,
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENT)},
        "model": sizes | {"tensor_parallel_size": devices, "num_speculative_tokens": models.NUM_DRAFTS},
        "measured_bandwidth": (measured := kernels.measure_bandwidth(ops)),
        "peak_bandwidth": ops.bandwidth,
        "checks": {},
        "finished": False,
    }

    def attempt(name: str, check: Callable[[], Report], deadline: float) -> bool:
        """Run a check if it is likely to end within `deadline` minutes of the start. Return whether it ran.

        A check that raises an error is recorded as failed, and counts as not having run.
        """
        nonlocal longest
        began = time.monotonic()
        result: Report
        try:
            result = check() if began + longest < start + 60 * deadline else {"skipped": "out of time"}
        except Exception as error:
            result = {"passed": False, "error": f"{type(error).__name__}: {error}"[:2000]}
        if "gigabytes_per_second" in result:
            result["share_of_bandwidth"] = 1e9 * result["gigabytes_per_second"] / (ops.bandwidth or measured)
        longest = max(longest, time.monotonic() - began)
        report["checks"][name], report["seconds"] = result, time.monotonic() - start
        progress(f"{name:56} {describe(result)}")
        return not result.keys() & {"error", "skipped"}

    for name, case in kernels.Bench(ops, sizes).cases():
        attempt(name, functools.partial(_as_report, case, name), minutes / 3)
    with tempfile.TemporaryDirectory() as folder:
        rounds = Rounds(ops, Path(folder), sizes, devices)
        if attempt("plain step", rounds.plain, minutes):
            attempt("dflash round", functools.partial(rounds.drafted, "dflash"), minutes)
            attempt("near-ties", rounds.flips, minutes)
            for drafter in ("dspark", "eagle3"):
                attempt(f"{drafter} round", functools.partial(rounds.drafted, drafter), minutes)
    report["finished"] = True
    report["passed"] = not ops.dropped and all(
        check.get("passed", True) for check in report["checks"].values()
    )


def _as_report(case: Callable[[str], kernels.Result], name: str) -> Report:
    fields = dataclasses.asdict(case(name))
    return {key: value for key, value in fields.items() if key != "name" and value is not None}


def describe(result: Report) -> str:
    """Describe one check's result in a line."""
    words = {
        "skipped": "skipped: {}",
        "error": "{:.200}",
        "relative_error": "error {:.0e}",
        "microseconds": "{:.0f} us",
        "xla_microseconds": "XLA {:.0f}",
        "dense_microseconds": "dense {:.0f}",
        "milliseconds": "{:.2f} ms",
        "plain_steps": "{:.2f} plain steps",
        "share_of_bandwidth": "{:.0%} of the bandwidth",
        "launches": "{} launches",
        "host_waits": "{} host waits",
        "bytes_written": "{:,} bytes written",
        "working_bytes": "{:,} bytes of working memory",
        "flips": "{} flipped",
        "tokens": "of {} tokens",
    }
    text = ", ".join(form.format(result[key]) for key, form in words.items() if key in result)
    return " ".join(text.split()) if result.get("passed", True) else f"FAILED: {' '.join(text.split())}"
