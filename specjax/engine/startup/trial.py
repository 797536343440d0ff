"""A card's trial, which runs the first time that specjax uses a GPU.

The trial finds out which kernels give correct results, which tilings (sets of tile sizes) are fastest, and
whether HIP graphs work. It runs in child processes (see `trial_child.py`), so a kernel that crashes or hangs
loses only its own result. The results are kept in the cache folder.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, ValidationError

from specjax.checkpoint.files import cache_folder, writing
from specjax.errors import InputError
from specjax_kernels import Backend, environment, gpu
from specjax_kernels.gpu import PallasBackend, trials
from specjax_kernels.platforms import describe_platform

log = logging.getLogger("specjax")

FORMAT_VERSION = 1
CHILD = [sys.executable, "-P", "-m", "specjax.engine.startup.trial_child"]
# A kernel's job is named "<trial>/<tiling index>". Of the two other jobs, READY checks that the device works
# at all, and GRAPHS checks HIP graphs.
READY, GRAPHS = "ready", "graphs"
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED"
_SECONDS = 600  # The time limit for all child processes together.
_TOLERANCE = 0.02  # The limit on the relative error. Rounding to bfloat16 causes less than half of it.
# The speedup that another tiling needs to replace the listed one, since timings are noisy.
_MIN_SPEEDUP = 1.03
_MAX_SLOWDOWN = 2  # A kernel that takes more than this multiple of its reference's time is turned off.


class Result(BaseModel):
    """The outcome of one job, as a child process prints it and as the cache folder keeps it."""

    job: str
    failure: str | None = None
    error: float = 0.0
    seconds: float = 0.0
    reference_seconds: float = 0.0
    # Why the reference failed. Nothing is then known about the kernel, so it stays in use.
    reference_failure: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the job did not pass, or None if it passed."""
        return self.failure or (None if self.error < _TOLERANCE else "wrong results")


class _Record(BaseModel):
    """The file in which a card's results are kept."""

    format_version: int
    results: list[Result]


def tuned(backend: Backend) -> Backend:
    """Return `backend` with the choices of its card's trial, and a line about them in its `summary`.

    Jobs that have no stored result are run first. A failed job or an unusable file raises no error.
    """
    ops, setting = cast(PallasBackend, backend), environment.graphs_setting()
    jobs = [GRAPHS] * (setting is None and environment.has_graphs(ops.card.platform))
    jobs += [
        f"{name}/{i}" for name in trials.TRIALS for i in range(len(trials.tilings(name, ops.card.tiles)))
    ]
    path, results = _record_path(ops), {}
    with suppress(OSError, ValidationError):
        record = _Record.model_validate_json(path.read_bytes())
        results = {result.job: result for result in record.results if record.format_version == FORMAT_VERSION}
    if missing := [job for job in jobs if job not in results]:
        log.warning("Trying the kernels on this %s. That takes a few minutes, once.", ops.card.name)
        results |= _run_children(missing)
        record = _Record(format_version=FORMAT_VERSION, results=list(results.values()))
        with suppress(InputError), writing(path) as partial:
            partial.write_text(record.model_dump_json(indent=1))

    changes, dropped, notes = _choose_kernels(ops, results)
    if setting is not None:
        graphs, reason = setting, "as set"
    else:
        problem = results[GRAPHS].problem if GRAPHS in results else "not tried"
        graphs, reason = problem is None, problem or "same text"
    if environment.has_graphs(ops.card.platform):
        notes.append(f"graphs {'on' if graphs else 'off'} ({reason})")
    summary = f"{ops.card.name}: {'; '.join(notes)}. The trial's figures are in {path}."
    log.log(logging.WARNING if missing or dropped else logging.INFO, "%s", summary)
    return trials.with_tiles(ops, changes, dropped=dropped, graphs=graphs, summary=summary)


def _choose_kernels(
    ops: PallasBackend, results: dict[str, Result]
) -> tuple[dict[str, Any], set[str], list[str]]:
    """Return the changes to the card's tiles, the kernels to turn off, and a few words on each choice."""
    changes: dict[str, Any] = {}
    dropped, notes, untried = set(ops.dropped), [], []
    for name, trial in trials.TRIALS.items():
        tilings = trials.tilings(name, ops.card.tiles)
        tried = {i: results[job] for i in range(len(tilings)) if (job := f"{name}/{i}") in results}
        if 0 not in tried or tried[0].reference_failure:
            untried.append(name)
            continue
        right = {
            i: result.seconds * (_MIN_SPEEDUP if i else 1)
            for i, result in tried.items()
            if not result.problem
        }
        best = min(right, key=right.__getitem__, default=0)
        too_slow = tried[best].seconds > _MAX_SLOWDOWN * tried[best].reference_seconds
        if problem := tried[best].problem or (too_slow and "slower"):
            dropped.update(trial.kernels)
            notes += [f"XLA's {name} (the kernel: {problem})"] * bool(trial.kernels)
        elif best:
            changes |= tilings[best]
            notes += [f"{name} with {field}={value}" for field, value in tilings[best].items()]
    rest = (
        "the listed tiles"
        + " otherwise" * bool(notes)
        + ", the vendor's GEMM" * ("dense_rows" not in changes)
    )
    return changes, dropped, [*notes, rest + f", not tried: {', '.join(untried)}" * bool(untried)]


def _run_children(jobs: list[str]) -> dict[str, Result]:
    """Run the jobs in a child process, and start a new child for the remaining jobs after each failure.

    A job that never ran, or that ran out of memory, gets no result, so the next start tries it again.
    """
    results: dict[str, Result] = {}
    deadline = time.monotonic() + _SECONDS
    variables = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    while jobs:
        try:
            child = subprocess.run(
                [*CHILD, READY, *jobs],
                capture_output=True,
                env=variables,
                timeout=deadline - time.monotonic(),
            )
            output, ended = child.stdout, f"its process ended with status {child.returncode}"
        except (OSError, subprocess.TimeoutExpired) as error:
            output, ended = getattr(error, "stdout", None) or b"", None
        answers = [Result.model_validate_json(line) for line in output.splitlines() if _is_answer(line)]
        if not answers or answers[0].failure:
            break
        results |= {answer.job: answer for answer in answers[1:]}
        jobs = [job for job in jobs if job not in results]
        if not (jobs and ended):
            break
        # A child stops by itself after it reports a failure. This one did not, so it died in the next job.
        if not answers[-1].failure:
            results[jobs[0]], jobs = Result(job=jobs[0], failure=ended), jobs[1:]
    return {job: result for job, result in results.items() if OUT_OF_MEMORY not in result.model_dump_json()}


def _is_answer(line: bytes) -> bool:
    """Return whether a line of a child's output is a result. GPU drivers print to the same stream."""
    return line.startswith(b'{"job":') and line.endswith(b"}")


def _record_path(ops: PallasBackend) -> Path:
    """Return the file for the results, which hold for one card, driver, jaxlib and source of the kernels."""
    sources = [file.read_text() for file in sorted(Path(gpu.__file__).parent.glob("*.py"))]
    facts = json.dumps([ops.card, describe_platform(), version("jaxlib"), sources])
    return cache_folder() / "cards" / f"{hashlib.sha256(facts.encode()).hexdigest()[:24]}.json"
