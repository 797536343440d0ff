"""Timing a round, for automatic N and for a tracer. During a timed round the host cannot run ahead."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from specjax.decoding.plan import Plan, Report
from specjax.engine.requests.request import Sample
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Schedule


class Timing(NamedTuple):
    """How long a round took, and how much work it had."""

    verify_seconds: float
    draft_seconds: float
    width: int  # The pass's rows, with padding.
    rows: int
    prompt_rows: int
    requests: int
    drafted: list[int]  # How many drafts the drafter made, for each slot that it served.
    budgeted: bool  # Whether the device selected the drafts to verify.
    compiled: bool  # Whether a program was compiled, which makes the times meaningless.


class Block(NamedTuple):
    """What one sample verified and gained in a traced round."""

    sample: Sample
    drafts: list[int]  # The drafts that were verified.
    accepted: int
    tokens: list[int]  # What the round added.


class RoundTrace(NamedTuple):
    """A round as a tracer sees it. `specjax tune` draws its report from these."""

    verify_seconds: float  # This includes the lookup and the drafter's `observe`.
    draft_seconds: float
    host_seconds: float
    prompt_rows: int
    blocks: list[Block]


def run_timed(runner: Runner, schedule: Schedule, plan: Plan, drafting: int) -> tuple[Report, Timing]:
    """Run a round like `Runner.run`, but wait for it, and time the target and the drafter apart."""
    programs = runner.programs.num_compiled
    runner.wait()
    moments = [time.perf_counter()]

    def note_end() -> None:
        runner.wait()
        moments.append(time.perf_counter())

    if runner.on_host:  # XLA may run the drafter's call in the thread that launches it.
        report = runner.run(plan, schedule.rows, drafting, note_end)
    else:  # All calls are queued, as in any other round.
        report = runner.run(plan, schedule.rows, drafting)
        report.cached.block_until_ready()
        moments.append(time.perf_counter())
    note_end()
    wanted, counts = np.array(runner.state.wanted), np.array(runner.state.draft.counts)
    emitted, verified = np.asarray(report.emitted), np.asarray(report.verified)
    # A request that ended in the round before is still scheduled, but takes no row.
    idle = sum(max_gain and not emitted[slot.index] for slot, _, max_gain in schedule.entries)
    return report, Timing(
        verify_seconds=moments[1] - moments[0],
        draft_seconds=moments[2] - moments[1],
        width=runner.programs.calls_for(plan, schedule.rows, drafting)[0].width,
        rows=int(schedule.rows - schedule.draft_rows - idle + verified.sum()),
        prompt_rows=schedule.prompt_rows,
        requests=len(schedule.entries),
        drafted=counts[wanted > 0].tolist(),
        budgeted=plan.budget is not None,
        compiled=runner.programs.num_compiled > programs,
    )
