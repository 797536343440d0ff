"""Steering each round by the latest course, and spending a little on finding out when to change it."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Sequence

import numpy as np

from specjax.decoding.budget import MATCHED, UNGRADED
from specjax.decoding.plan import blank_budget
from specjax.engine.draft_length import choice
from specjax.engine.draft_length.acceptance import Leaning
from specjax.engine.draft_length.fixed import Drafting, Outcome, Pilot
from specjax.engine.draft_length.navigator import Course, Navigator
from specjax.engine.scheduler import Schedule, Slot
from specjax.engine.startup.loading import LoadedModel
from specjax.engine.stats import AcceptanceWatch
from specjax.engine.timing import Timing

# While the batch stays the same. Deciding takes the host's time too.
_ROUNDS_PER_COURSE, _ROUNDS_PER_IDLE_COURSE = 12, 128
_FIRST_TIMINGS, _SECONDS_PER_TIMING, _SECONDS_PER_IDLE_TIMING, _SECONDS_PER_SAVE = 24, 0.4, 2, 30
_PROBING_SHARE, _LOOKING_SHARE = 0.003, 0.002  # Of the time without drafts: for the drafter, and the lookup.
_NEVER = 2.0  # A price that no survival meets.


class AutoPilot(Pilot):
    """With a given N and adaptive verification, it drafts as told and chooses only what to verify.

    While the drafter does not pay, rounds are plain ones, but for two accounts of seconds. One buys a single
    draft now and then. The other keeps the lookup going, which pays into it what its matches save.
    """

    def __init__(
        self, loaded: LoadedModel, buckets: Sequence[int], watch: AcceptanceWatch | None = None
    ) -> None:
        super().__init__(loaded)
        self._watch = watch
        self.navigator, self._buckets = Navigator(loaded, buckets), buckets
        self._leanings: weakref.WeakKeyDictionary[Slot, Leaning] = weakref.WeakKeyDictionary()
        self._course: Course | None = None
        self._rounds_left = 0
        self._prices: tuple[tuple[int, int], np.ndarray] | None = None
        self._tally = [0, 0, 0, 0]  # Since the last course: blocks, and drafts accepted, verified and made.
        self._given_rows = 0  # The last round's promising drafts by a lookup or a grammar.
        self._for_probes, self._for_lookups, self._looks = (
            0.0,
            math.inf,
            self.layout.policy.lookup is not None,
        )
        self._probe: Slot | None = None  # Its one draft is to be verified whatever its chance.
        self._probing = False
        self._timed_at = self._saved_at = -math.inf

    @property
    def wants_timing(self) -> bool:
        pause = _SECONDS_PER_TIMING if self._course and self._course.rows else _SECONDS_PER_IDLE_TIMING
        stale = time.monotonic() - self._timed_at > pause
        return stale or self._probing or self.navigator.costs.observations < _FIRST_TIMINGS

    def allot(self, decoding: list[Slot]) -> int:
        # Without padding, room is free, and a round's drafts may be far better than expected.
        own = self._course.rows * (1 + self.layout.ops.skips_padding) if self._course else 0
        room = self.layout.max_logit_rows - self.layout.num_slots
        return min(own + self._given_rows + (self._probe is not None), super().allot(decoding), room)

    def steer(self, schedule: Schedule, load: int) -> Drafting | None:
        layout, slots = self.layout, [slot for slot, _, max_gain in schedule.entries if max_gain]
        waiting = any(max_gain > 1 for _, _, max_gain in schedule.entries)
        probe, self._probe, self._probing = self._probe, None, self._probe is not None
        self.set_limits(schedule)
        if not slots and layout.policy.automatic:
            return self._plain(schedule)
        course = self._course_for(slots or [slot for slot, _, _ in schedule.entries], load)
        looks, depths = layout.policy.lookup is not None, course.depths
        if layout.policy.automatic and not course.rows:
            depths, looks = self._pick_probe(course), looks and self._affords_lookup(course)
            if not (waiting or self._probe or any(slot.guide or (looks and slot.drafts) for slot in slots)):
                for slot in slots:
                    slot.drafts = 0
                return self._plain(schedule)
            if schedule.prompt_rows:  # A prompt's pages may serve many later requests.
                depths = depths.clip(0)
            for slot, max_drafts in zip(slots, depths.tolist(), strict=True):
                slot.drafts = slot.drafts if looks or slot.guide else max(max_drafts, 0)

        draft_budget, indices = blank_budget(layout), [slot.index for slot in course.slots]
        draft_budget.chances[indices], draft_budget.worth[indices] = course.chances, course.worth
        draft_budget.floors[indices, : course.floors.shape[1]] = course.floors
        draft_budget.row_costs[:], draft_budget.prices[:] = (
            course.row_costs,
            self._price(schedule, course.rate),
        )
        if probe:
            draft_budget.chances[probe.index, :MATCHED], draft_budget.prices[0] = (
                1,
                min(draft_budget.prices[0], 0.99),
            )
        if self._probe:
            draft_budget.worth[self._probe.index] = np.inf
        chosen = dict(zip(indices, depths.tolist(), strict=True))
        return Drafting(
            chosen if layout.policy.automatic else self.most_drafts(schedule), looks, draft_budget
        )

    def learn(self, outcomes: list[Outcome]) -> None:
        course, tally, self._given_rows = self._course, self._tally, 0
        tally[0] += len(outcomes)
        for slot, tokens, verified, accepted, drafts, grades in outcomes:
            if course is None or not grades or grades[0] == UNGRADED:
                continue
            leaning, own = self._leaning(slot), grades[0] < MATCHED
            made = grades.index(UNGRADED) if UNGRADED in grades else len(grades)
            tally[1:] = tally[1] + accepted, tally[2] + verified, tally[3] + own * made
            # The target's own token judges one more draft, unless the two were drawn apart.
            judged = verified + (not own or self.layout.policy.draft_method != "probabilistic")
            for position in range(min(accepted + 1, judged, made, len(tokens))):
                hit = position < accepted or (position == verified and tokens[position] == drafts[position])
                rare = not (course.rows or leaning.discouraged)
                self.navigator.beliefs.saw(leaning, grades[position], position, hit, rare)
            if own and not course.rows and tokens[0] == drafts[0]:
                self._for_probes, self._rounds_left = math.inf, 0  # Think again, and try again.
            if not own and slot in course.slots:
                survival = course.chances[course.slots.index(slot), grades[:made]].cumprod()
                self._given_rows += int((survival > np.maximum(course.row_costs[:made], 0.2)).sum())
                # A batch ends with its slowest request, so of a token's worth only its own row is certain.
                worth = 1 if len(course.slots) == 1 else (1 + min(course.row_costs[0], 1)) / 2
                self._for_lookups += (worth * accepted - course.row_costs[:verified].sum()) / course.rate

    def timed(self, timing: Timing) -> None:
        self._timed_at, navigator, seconds = time.monotonic(), self.navigator, timing.verify_seconds
        if rows := timing.rows if self.layout.ops.skips_padding else timing.width:
            # The other half of steering is the host's, and lies outside the timing.
            seconds -= timing.budgeted * navigator.steering_seconds(timing.requests, seconds) / 2
            navigator.costs.saw_verify(seconds, rows, timing.requests, timing.prompt_rows)
        if steps := max(timing.drafted, default=0):
            navigator.costs.saw_draft(timing.draft_seconds, sum(timing.drafted) / steps, steps)

    def rest(self) -> None:
        costs = self.navigator.costs
        if costs.observations >= _FIRST_TIMINGS and time.monotonic() - self._saved_at > _SECONDS_PER_SAVE:
            costs.save(self.navigator.file)
            self._saved_at = time.monotonic()

    def _plain(self, schedule: Schedule) -> Drafting | None:
        """Prompts go through `verify`, which has the widths for them, and the drafter."""
        return Drafting({}, False, blank_budget(self.layout)) if schedule.prompt_rows else None

    def _leaning(self, slot: Slot) -> Leaning:
        if slot not in self._leanings:
            self._leanings[slot] = Leaning.at(slot.sample.request.params.temperature)
        return self._leanings[slot]

    def _course_for(self, slots: list[Slot], load: int) -> Course:
        self._rounds_left -= 1
        if self._course and self._rounds_left > 0 and slots == self._course.slots:
            return self._course
        if self._tally[0]:
            self.navigator.saw(self._tally[0], load, *self._tally[1:])
        arrivals = sum(slot not in self._leanings for slot in slots)
        leanings = [self._leaning(slot) for slot in slots]
        self._course = course = self.navigator.chart(slots, leanings, load)
        for leaning, max_drafts in zip(leanings, course.depths, strict=True):
            if max_drafts <= 0:
                leaning.fade()
        self._for_lookups += arrivals * 3 * course.steering_seconds / load
        changing = course.rows or self._looks or any(leaning.discouraged for leaning in leanings)
        self._rounds_left = _ROUNDS_PER_COURSE if changing else _ROUNDS_PER_IDLE_COURSE
        if self.navigator.costs.observations < _FIRST_TIMINGS:
            self._rounds_left = 4
        self._tally, self._prices = [0, 0, 0, 0], None
        return course

    def _price(self, schedule: Schedule, rate: float) -> np.ndarray:
        """Drafts may fill what the pass's bucket has left."""
        layout, entries, rows = self.layout, schedule.entries, schedule.rows - schedule.draft_rows
        width = next(width for width in self._buckets if width >= schedule.rows)
        if schedule.prompt_rows or self._prices is None or self._prices[0] != (rows, width):
            logits = sum(
                count if slot.scores_prompt and count > max_gain else 1 for slot, count, max_gain in entries
            )
            room = max(min(width - rows, layout.max_logit_rows - logits), schedule.draft_rows)
            seconds = self.navigator.costs.verify_seconds(rows + np.arange(room + 1), len(entries))
            prices = np.full(layout.max_logit_rows, _NEVER)
            prices[:room] = choice.row_prices(rate, seconds).clip(max=0.97) * layout.ops.skips_padding
            self._prices = (rows, 0 if schedule.prompt_rows else width), prices
        return self._prices[1]

    def _affords_lookup(self, course: Course) -> bool:
        """A match shows its worth to the host three rounds after the search, so that is the shortest try."""
        cost = course.steering_seconds
        self._for_lookups = min(self._for_lookups + _LOOKING_SHARE * course.plain_seconds, 60 * cost)
        # A promising match may run the account into debt, but only so far.
        self._looks = self._for_lookups >= cost * (-6 if self._given_rows else 0 if self._looks else 3)
        self._for_lookups -= self._looks * cost
        return self._looks

    def _pick_probe(self, course: Course) -> np.ndarray:
        """The depths, perhaps with a 1 for the request whose draft is the cheapest to try."""
        self._for_probes += _PROBING_SHARE * course.plain_seconds
        if self._watch and self._watch.undecided:
            self._for_probes = math.inf
        if not self.layout.max_drafter_drafts or self._for_probes < min(course.probe_seconds):
            return course.depths
        for index in np.argsort(course.probe_seconds).tolist():
            slot = course.slots[index]
            lasts = len(slot.sample.tokens) + 8 < slot.sample.request.max_length
            if slot.drafts and lasts and self._for_probes >= course.probe_seconds[index]:
                self._for_probes, self._probe, self._probing = 0.0, slot, True
                return np.where(np.arange(len(course.slots)) == index, 1, course.depths)
        return course.depths
