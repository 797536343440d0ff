"""Writing a round's `Plan`, from what the scheduler and the pilot have decided."""

from __future__ import annotations

import numpy as np

from specjax.decoding.plan import Plan
from specjax.decoding.state import Layout
from specjax.engine.draft_length.corpus import Corpus
from specjax.engine.draft_length.fixed import Drafting
from specjax.engine.scheduler import BatchEntry, Schedule

_STEADY_LAG = 2  # The anchor and the token before it, which a draft model's first step takes along.


def write_plan(layout: Layout, schedule: Schedule, drafting: Drafting | None, corpus: Corpus | None) -> Plan:
    """Without `drafting`, the round is a plain one."""
    plan = Plan.blank(layout, plain=drafting is None)
    for slot, rows, _ in schedule.entries:
        plan.max_rows[slot.index] = rows
    for pool, pages in enumerate(schedule.new_pages):
        if pages:
            plan.new_pages[pool, : len(pages)] = pages
    if drafting is None:
        return plan

    for entry in schedule.entries:
        slot, index = entry.slot, entry.slot.index
        plan.max_drafts[index] = drafting.depths.get(index, 0)
        if plan.max_lookup is not None and drafting.looks_up:
            plan.max_lookup[index] = slot.drafts
            if corpus and entry.max_gain and slot.drafts:
                corpus.excerpt(slot.sample.tokens, np.asarray(plan.excerpts)[index])
        if plan.backlog is not None and (plan.max_drafts[index] > 0 or not layout.policy.lags):
            plan.backlog[index] = _claim_backlog(layout, entry)
    return plan._replace(draft_budget=drafting.draft_budget)


def _claim_backlog(layout: Layout, entry: BatchEntry) -> int:
    """The most that a draft model will lack after this round, which from now on counts as made up.

    A lookup's tokens show only in a later report. A drafter that is behind meanwhile makes no drafts.
    """
    slot = entry.slot
    has = max(slot.num_cached[1], slot.caught_up)
    if (entry.max_gain and slot.num_scheduled - has <= _STEADY_LAG) or len(
        slot.sample.tokens
    ) >= layout.caches[1].max_len:
        return 0
    slot.caught_up = slot.num_scheduled + slot.in_flight
    return slot.caught_up - has
