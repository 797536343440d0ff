"""Running an attempt to learn as a child process, which is stopped and continued to share the device."""

from __future__ import annotations

import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

COMMAND = [sys.executable, "-P", "-m", "specjax.learning.attempt"]
OUTCOME_MARK = "specjax outcome: "  # GPU drivers print to the same stream.
_TICK_SECONDS, _TICKS_PER_CHECK = 0.02, 25
_IDLE_SECONDS = 0.1  # A shorter gap between requests is no idle time.
_MOST_SECONDS = 7200  # A child that has run for this long is taken to hang.


class Job(BaseModel):
    """What the child is told."""

    engine: dict[str, Any]  # The settings under which the drafter is served.
    base: str | None  # The folder of the served version, or None for the original.
    training: list[Path]
    held_out: list[Path]
    out: Path
    cwd: Path | None = None  # Relative names in `engine` start here.
    rate_factor: float
    deadline: float | None  # On the clock of `time.time`.
    device: int | None  # The index of the only GPU that it may see.


class Outcome(BaseModel):
    """What the child reports. The accepted lengths are there unless it failed or was cancelled."""

    steps: int = 0
    before: float | None = None
    after: float | None = None
    is_better: bool = False
    diverged: bool = False
    cancelled: bool = False
    failure: str | None = None


class Pace:
    """Says when the child may run: while the engines are idle, and for a `share` of the time otherwise."""

    def __init__(self, is_busy: Callable[[], bool], share: float) -> None:
        self._is_busy, self.share = is_busy, share
        self._idle_seconds = self._credit = 0.0

    def may_run(self, seconds: float, ran: bool) -> bool:
        """Decide for the next tick, after one of `seconds` in which the child `ran` or stood still."""
        self._idle_seconds = 0 if self._is_busy() else self._idle_seconds + seconds
        if self._idle_seconds >= _IDLE_SECONDS:
            self._credit = 0
            return True
        self._credit += seconds * (self.share - ran)
        return self._credit > 0 or self.share == 1


def run_child(job: Job, pace: Pace | None, cancelled: Callable[[], bool]) -> Outcome:
    """Run an attempt until it ends, is `cancelled` or passes its deadline. A failure is in the outcome."""
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    theirs, ours = os.pipe()
    try:
        # In a group of its own, the child does not get the terminal's interrupt. And if this process is
        # killed while the child is stopped, the system hangs that group up.
        with subprocess.Popen(
            [*COMMAND, job.model_dump_json()],
            cwd=job.cwd,
            stdin=theirs,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            errors="replace",
            umask=0o077,
            process_group=0,
        ) as child:
            try:
                return _supervise(child, job.deadline, pace, cancelled)
            finally:
                child.kill()
    except OSError as error:
        return Outcome(failure=f"The trainer could not be started: {error}.")
    finally:
        os.close(theirs)
        os.close(ours)


def _supervise(
    child: subprocess.Popen[str], deadline: float | None, pace: Pace | None, cancelled: Callable[[], bool]
) -> Outcome:
    running, worked, last = True, 0.0, time.monotonic()
    for tick in itertools.count():
        if tick % _TICKS_PER_CHECK == 0 and cancelled():
            break
        with suppress(subprocess.TimeoutExpired):
            return _outcome(child.communicate(timeout=_TICK_SECONDS)[0], child.returncode)
        seconds, last = time.monotonic() - last, time.monotonic()
        worked += seconds * running
        if deadline is not None and time.time() > deadline:
            return Outcome(
                failure="The time ran out before a new drafter had been judged. Raise max_seconds."
            )
        if worked > _MOST_SECONDS:
            return Outcome(failure=f"The trainer was stopped after working for {_MOST_SECONDS} s.")
        if pace and pace.may_run(seconds, running) != running:
            running = not running
            child.send_signal(signal.SIGCONT if running else signal.SIGSTOP)
    return Outcome(cancelled=True)


def _outcome(output: str, status: int) -> Outcome:
    lines = output.strip().splitlines()
    for line in (line for line in lines if line.startswith(OUTCOME_MARK)):
        return Outcome.model_validate_json(line.removeprefix(OUTCOME_MARK))
    if status < 0:
        hint = " The usual cause is a lack of memory." * (-status == signal.SIGKILL)
        return Outcome(failure=f"The trainer was ended by signal {-status}.{hint}")
    return Outcome(failure=f"The trainer crashed with status {status}: {''.join(lines[-1:]):.300}")
