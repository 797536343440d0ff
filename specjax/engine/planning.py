"""Writing a round's `Plan`, the host's orders to the device, from its schedule and its number of drafts."""

from __future__ import annotations

import numpy as np

from specjax.decoding.plan import Plan
from specjax.decoding.state import Layout
from specjax.engine.draft_length import Decision
from specjax.engine.draft_length.corpus import Corpus
from specjax.engine.scheduler import STEADY_LAG, BatchEntry, Schedule


def write_plan(layout: Layout, schedule: Schedule, decision: Decision, corpus: Corpus | None) -> Plan:
    """Write the plan, and note in each slot how many drafts may wait for its next round."""
    plan = Plan.blank(layout, plain=layout.policy.automatic and decision.is_plain(schedule))
    for pool, pages in enumerate(schedule.new_pages):
        if pages:
            plan.new_pages[pool, : len(pages)] = pages
    for entry in schedule.entries:
        slot, index = entry.slot, entry.slot.index
        plan.max_rows[index], slot.drafts = entry.rows, decision.max_drafts.get(slot, 0)
        plan.max_drafts[index] = decision.max_drafter_drafts.get(slot, 0)
        if plan.max_lookup is not None and decision.looks_up:
            plan.max_lookup[index] = slot.drafts
            if corpus and entry.max_gain and slot.drafts:
                corpus.excerpt(slot.sample.tokens, np.asarray(plan.excerpts)[index], slot.sample.request.salt)
        if plan.backlog is not None and (plan.max_drafts[index] > 0 or not layout.policy.lags):
            plan.backlog[index] = _claim_backlog(layout, entry)
    return plan if decision.budget is None else plan._replace(budget=decision.budget)


def _claim_backlog(layout: Layout, entry: BatchEntry) -> int:
    """Return the most positions that a draft model will lack after this round, and count them as done.

    Tokens that the lookup drafted show only in a later report. Until then the draft model is further behind
    than the host knows, and makes no drafts.
    """
    slot = entry.slot
    has = max(slot.num_cached[1], slot.caught_up)
    is_steady = entry.max_gain and slot.num_scheduled - has <= STEADY_LAG
    if is_steady or len(slot.sample.tokens) >= layout.caches[1].max_len:
        return 0
    slot.caught_up = slot.num_scheduled + slot.in_flight
    return slot.caught_up - has
