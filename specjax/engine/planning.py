"""Writing a round's `Plan`, from what the scheduler and the pilot have decided."""

from __future__ import annotations

import numpy as np

from specjax.decoding.plan import Plan
from specjax.decoding.state import Layout
from specjax.engine.corpus import Corpus
from specjax.engine.pilot import Drafting
from specjax.engine.scheduler import Schedule, Turn

_STEADY_LAG = 2  # The anchor and the token before it, which a draft model's first step takes along.


def write_plan(layout: Layout, schedule: Schedule, drafting: Drafting | None, corpus: Corpus | None) -> Plan:
    """Without `drafting`, the round is a plain one."""
    plan = Plan.blank(layout, plain=drafting is None)
    for seat, rows, _ in schedule.turns:
        plan.grant[seat.slot] = rows
    for pool, pages in enumerate(schedule.new_pages):
        if pages:
            plan.new_pages[pool, : len(pages)] = pages
    if drafting is None:
        return plan

    for turn in schedule.turns:
        seat, slot = turn.seat, turn.seat.slot
        plan.depth[slot] = drafting.depths.get(slot, 0)
        if plan.span is not None and drafting.looks_up:
            plan.span[slot] = seat.drafts
            if corpus and turn.gain and seat.drafts:
                corpus.excerpt(seat.sample.tokens, np.asarray(plan.excerpts)[slot])
        if plan.backlog is not None and (plan.depth[slot] > 0 or not layout.lags):
            plan.backlog[slot] = _claim_backlog(layout, turn)
    return plan._replace(steering=drafting.steering)


def _claim_backlog(layout: Layout, turn: Turn) -> int:
    """The most that a draft model will lack after this round, which from now on counts as made up.

    A lookup's tokens show only in a later report. A drafter that is behind meanwhile makes no drafts.
    """
    seat = turn.seat
    has = max(seat.held[1], seat.caught_up)
    if (turn.gain and seat.fed - has <= _STEADY_LAG) or len(seat.sample.tokens) >= layout.caches[1].max_len:
        return 0
    seat.caught_up = seat.fed + seat.ahead
    return seat.caught_up - has
