"""Noticing when drafts pay again.

While the drafter is too slow or too wrong to help, rounds run without it, and so learn nothing. About 0.5% of
their time therefore goes to single trial drafts and to short runs of the lookup.
"""

from __future__ import annotations

import math

import numpy as np

from specjax.decoding.plan import PAUSED
from specjax.decoding.state import Layout
from specjax.engine.draft_length.choice import Batch, overhead_seconds
from specjax.engine.draft_length.costs import Costs
from specjax.engine.draft_length.fixed import Decision
from specjax.engine.scheduler import Schedule, Slot
from specjax.engine.stats import AcceptanceWatch

_TRIAL_SHARE, _LOOKUP_SHARE = 0.003, 0.002
_SHORTEST_LOOKUP = 3  # The host learns whether a match was accepted this many rounds after the search.
_LONGEST_LOOKUP = 60  # The lookup stops at the latest this many rounds after its last success.
_LEAD, _NEAR_END = 8, 200  # In tokens. See `_leaders`.


def _leaders(schedule: Schedule) -> set[Slot]:
    """Return the slots of a batch that will reach their length limit well before its slowest slot does.

    The batch takes as long as that slot, which more rows for the others would only delay. Far from its limit,
    any slot may be the last to stop.
    """
    left = {slot: slot.sample.request.max_length - len(slot.sample.tokens) for slot, _, _ in schedule.entries}
    bound = min(max(left.values()) - _LEAD, _NEAR_END) if schedule.together else 0
    return {slot for slot, tokens in left.items() if tokens < bound}


class Exploration:
    """Decides the rounds in which the drafter does not pay. It counts time in such rounds."""

    # `prepare` sets these for each choice.
    _cheapest: Slot
    _overhead: float
    _trial_interval: float
    _lookup_interval: float

    def __init__(self, layout: Layout, watch: AcceptanceWatch | None) -> None:
        self._layout, self._watch = layout, watch
        self.trial: Slot | None = None  # The slot for which the latest round made a trial draft.
        self._round, self._last_trial, self._lookup_until = 0, 0.0, float(_LONGEST_LOOKUP)
        self._trials_due = 0

    @property
    def looks_up(self) -> bool:
        return self._round < self._lookup_until

    def prepare(self, slots: list[Slot], batch: Batch, costs: Costs, arrivals: int) -> None:
        """Find the batch's cheapest trial, and how often it and the lookup can be afforded."""
        plain, with_draft = costs.verify_seconds(batch.load + np.arange(2), batch.load)
        self._overhead = overhead_seconds(self._layout, batch.load, plain)
        can_draft = (batch.max_drafts > 0) & (batch.tokens_left > 8)
        catch_up = np.where(can_draft, batch.catch_up_seconds, math.inf)
        # A trial takes a drafting step and a row, and it has two rounds with overhead that are both timed.
        trial = catch_up.min() + costs.draft_seconds(1, np.array(1)) + with_draft - plain + 4 * self._overhead
        # Of equally cheap slots, one whose prompt the drafter has read shows better what it can do.
        self._cheapest = slots[np.lexsort(np.array([[slot.unread for slot in slots], catch_up]))[0]]
        self._trial_interval = float(trial / (_TRIAL_SHARE * plain))
        self._lookup_interval = float(_SHORTEST_LOOKUP * self._overhead / (_LOOKUP_SHARE * plain))
        if 4 * arrivals >= batch.load:  # New requests may repeat text, although the ones before did not.
            self._lookup_until = max(self._lookup_until, self._round + _SHORTEST_LOOKUP)

    def decide(self, schedule: Schedule, allowed: Decision, has_match: bool) -> Decision:
        """Cut the drafts that the settings allow down to a trial, the lookup's and those of grammars."""
        is_due = self._trials_due > 0 or (self._watch and self._watch.undecided)
        if is_due or self._round - self._last_trial > self._trial_interval:
            self.trial, self._last_trial = self._cheapest, self._round
            self._trials_due -= 1
        if self._round - self._lookup_until > self._lookup_interval:
            self._lookup_until = self._round + _SHORTEST_LOOKUP
        grace = 2 * _SHORTEST_LOOKUP if has_match else 0  # A promising match gets time to prove itself.
        looks_up = self._layout.policy.lookup is not None and self._round < self._lookup_until + grace
        self._round += 1
        # The drafter still takes in prompts, because their pages may serve many later requests.
        own = dict.fromkeys(allowed.max_drafts, 0 if schedule.prompt_rows else PAUSED)
        trial = {self.trial: 1} if self.trial else {}
        searching = allowed.max_drafts.keys() - _leaders(schedule) if looks_up else set()
        others = {slot: most for slot, most in allowed.max_drafts.items() if slot in searching or slot.guide}
        return Decision(trial | others, own | trial, looks_up)

    def try_again(self, trials: int = 1) -> None:
        """Make the next trials at once."""
        self._trials_due = max(self._trials_due, trials)

    def extend_lookup(self, seconds: float) -> None:
        """Let the lookup run on for as many rounds as `seconds` pay for. A loss shortens its run."""
        until = self._lookup_until + seconds / self._overhead
        self._lookup_until = min(until, self._round + _LONGEST_LOOKUP)
