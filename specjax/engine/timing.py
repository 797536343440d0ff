"""Timing a round, for the pilot and for a tracer. The device has to wait for the host to do that."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from specjax.decoding.plan import Plan, Report
from specjax.engine.requests.request import Sample
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Schedule


class Timing(NamedTuple):
    verify_seconds: float
    draft_seconds: float
    width: int  # Of the pass, with padding.
    rows: int
    prompt_rows: int
    requests: int
    drafted: list[int]  # By the drafter, for each slot that it served.
    budgeted: bool
    compiled: bool  # Then the times are the compiler's.


class Block(NamedTuple):
    sample: Sample
    drafts: list[int]  # Those that were verified.
    accepted: int
    tokens: list[int]  # What the round added.


class RoundTrace(NamedTuple):
    verify_seconds: float  # With the lookup, and with the drafter's taking in of the pass.
    draft_seconds: float
    host_seconds: float
    prompt_rows: int
    blocks: list[Block]


def run_timed(runner: Runner, schedule: Schedule, plan: Plan, drafting: int) -> tuple[Report, Timing]:
    programs = runner.programs.num_compiled
    runner.wait()
    moments = [time.perf_counter()]
    report = runner.run(plan, schedule.rows, drafting)  # All calls are queued, as in any other round.
    report.cached.block_until_ready()
    moments.append(time.perf_counter())
    runner.wait()
    moments.append(time.perf_counter())
    wanted, counts = np.array(runner.state.wanted), np.array(runner.state.draft.counts)
    emitted, verified = np.asarray(report.emitted), np.asarray(report.verified)
    # A request that ended in the round before has a turn still, but takes no row.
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
