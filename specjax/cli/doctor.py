"""The `specjax doctor` command, which describes this machine's set-up and can test it."""

from __future__ import annotations

import json
import logging
import platform
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.cli.options import Json

_DEFAULT_REPORT = Path("specjax-check.json")


def doctor(
    check: Annotated[
        bool, typer.Option("--check", help="Also test and time the kernels and whole decoding rounds.")
    ] = False,
    output: Annotated[Path, typer.Option(help="Where --check writes its report.")] = _DEFAULT_REPORT,
    tensor_parallel_size: Annotated[
        int,
        typer.Option("--tensor-parallel-size", "-tp", min=1, help="The devices that --check's rounds use."),
    ] = 1,
    minutes: Annotated[
        float, typer.Option(min=0, help="Skip the checks that would not finish within this many minutes.")
    ] = 7.5,
    as_json: Json = False,
) -> None:
    """Show the backend, the devices and the kernels in use, and what to install for better ones."""
    import jax

    from specjax.config import EngineConfig
    from specjax.engine.startup.devices import start_backend
    from specjax_kernels.platforms import describe_devices, describe_platform

    ops = start_backend(False, EngineConfig.model_fields["gpu_memory_utilization"].default)
    devices = describe_devices()
    report: dict[str, Any] = {
        "specjax": version("specjax"),
        "python": platform.python_version(),
        "jax": version("jax"),
        "backend": describe_platform(),
        "devices": devices,
        "free_memory_gib": round(ops.memory_budget(1, jax.local_devices()[:1]) / 2**30, 1),
        "kernels": ops.description,
        "compile_cache": jax.config.values["jax_compilation_cache_dir"],
        "advice": ops.notice,
    }
    if not as_json:
        shown = report | {
            "devices": ", ".join(f"{count} x {name}" for name, count in Counter(devices).items()),
            "advice": ops.notice or "Nothing to install: these are the fastest kernels for this device.",
        }
        print(*(f"{name.replace('_', ' '):17}{value}" for name, value in shown.items()), sep="\n")
    if check:
        _check(ops, tensor_parallel_size, minutes, report, output.expanduser(), as_json)
    if as_json:
        print(json.dumps(report, indent=2))
    if not report.get("passed", True):
        raise typer.Exit(1)


def _check(
    ops: Any, devices: int, minutes: float, report: dict[str, Any], output: Path, as_json: bool
) -> None:
    """Run the checks and add their results to `report`, which is saved to `output` after each step."""
    from specjax.bench.check.report import run_checks
    from specjax.checkpoint import writing
    from specjax.engine.startup.devices import after_trial

    def progress(line: str) -> None:
        with writing(output) as partial:
            partial.write_text(json.dumps(report, indent=2))
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    def keep_notice(record: logging.LogRecord) -> bool:
        report.setdefault("notices", []).append(record.getMessage())
        return "Synthetic" not in record.getMessage()

    progress("")  # If the report cannot be written, fail before the checks take their time.
    ops = after_trial(ops)
    if ops.summary:
        report["trial"] = ops.summary
        progress(ops.summary)
    logging.getLogger("specjax").addFilter(keep_notice)
    try:
        run_checks(ops, devices, minutes, report, progress)
    finally:
        logging.getLogger("specjax").removeFilter(keep_notice)
    verdict = "Passed" if report["passed"] else "FAILED"
    progress(f"\n{verdict} in {report['seconds']:.0f} s. The report is {output}.")
