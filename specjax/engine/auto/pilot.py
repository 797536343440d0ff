"""Steering each round by the latest course, and spending a little on finding out when to change it."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Sequence

import numpy as np

from specjax.decoding.plan import blank_steering
from specjax.decoding.steering import COPIED, UNGRADED
from specjax.engine.auto import policy
from specjax.engine.auto.beliefs import Leaning
from specjax.engine.auto.navigator import Course, Navigator
from specjax.engine.loading import Parts
from specjax.engine.pilot import Drafting, Outcome, Pilot
from specjax.engine.scheduler import Schedule, Seat
from specjax.engine.timing import Timing
from specjax.engine.watch import AcceptanceWatch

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

    def __init__(self, parts: Parts, buckets: Sequence[int], watch: AcceptanceWatch | None = None) -> None:
        super().__init__(parts)
        self._watch = watch
        self.navigator, self._buckets = Navigator(parts, buckets), buckets
        self._leanings: weakref.WeakKeyDictionary[Seat, Leaning] = weakref.WeakKeyDictionary()
        self._course: Course | None = None
        self._rounds_left = 0
        self._prices: tuple[tuple[int, int], np.ndarray] | None = None
        self._tally = [0, 0, 0, 0]  # Since the last course: blocks, and drafts accepted, verified and made.
        self._given_rows = 0  # The last round's promising drafts by a lookup or a grammar.
        self._for_probes, self._for_lookups, self._looks = 0.0, math.inf, self.layout.lookup is not None
        self._probe: Seat | None = None  # Its one draft is to be verified whatever its chance.
        self._probing = False
        self._timed_at = self._saved_at = -math.inf

    @property
    def wants_timing(self) -> bool:
        pause = _SECONDS_PER_TIMING if self._course and self._course.rows else _SECONDS_PER_IDLE_TIMING
        stale = time.monotonic() - self._timed_at > pause
        return stale or self._probing or self.navigator.costs.observations < _FIRST_TIMINGS

    def allot(self, decoding: list[Seat]) -> int:
        # Without padding, room is free, and a round's drafts may be far better than expected.
        own = self._course.rows * (1 + self.layout.ops.skips_padding) if self._course else 0
        room = self.layout.max_logit_rows - self.layout.num_slots
        return min(own + self._given_rows + (self._probe is not None), super().allot(decoding), room)

    def steer(self, schedule: Schedule, load: int) -> Drafting | None:
        layout, seats = self.layout, [seat for seat, _, gain in schedule.turns if gain]
        waiting = any(gain > 1 for _, _, gain in schedule.turns)
        probe, self._probe, self._probing = self._probe, None, self._probe is not None
        self.set_limits(schedule)
        if not seats and layout.automatic:
            return self._plain(schedule)
        course = self._course_for(seats or [seat for seat, _, _ in schedule.turns], load)
        looks, depths = layout.lookup is not None, course.depths
        if layout.automatic and not course.rows:
            depths, looks = self._pick_probe(course), looks and self._affords_lookup(course)
            if not (waiting or self._probe or any(seat.guide or (looks and seat.drafts) for seat in seats)):
                for seat in seats:
                    seat.drafts = 0
                return self._plain(schedule)
            if schedule.prompt_rows:  # A prompt's pages may serve many later requests.
                depths = depths.clip(0)
            for seat, depth in zip(seats, depths.tolist(), strict=True):
                seat.drafts = seat.drafts if looks or seat.guide else max(depth, 0)

        steering, slots = blank_steering(layout), [seat.slot for seat in course.seats]
        steering.chances[slots], steering.worth[slots] = course.chances, course.worth
        steering.floors[slots, : course.floors.shape[1]] = course.floors
        steering.tolls[:], steering.prices[:] = course.tolls, self._price(schedule, course.rate)
        if probe:
            steering.chances[probe.slot, :COPIED], steering.prices[0] = 1, min(steering.prices[0], 0.99)
        if self._probe:
            steering.worth[self._probe.slot] = np.inf
        chosen = dict(zip(slots, depths.tolist(), strict=True))
        return Drafting(chosen if layout.automatic else self.most_drafts(schedule), looks, steering)

    def learn(self, outcomes: list[Outcome]) -> None:
        course, tally, self._given_rows = self._course, self._tally, 0
        tally[0] += len(outcomes)
        for seat, tokens, verified, accepted, drafts, grades in outcomes:
            if course is None or not grades or grades[0] == UNGRADED:
                continue
            leaning, own = self._leaning(seat), grades[0] < COPIED
            made = grades.index(UNGRADED) if UNGRADED in grades else len(grades)
            tally[1:] = tally[1] + accepted, tally[2] + verified, tally[3] + own * made
            # The target's own token judges one more draft, unless the two were drawn apart.
            judged = verified + (not own or self.layout.draft_method != "probabilistic")
            for position in range(min(accepted + 1, judged, made, len(tokens))):
                hit = position < accepted or (position == verified and tokens[position] == drafts[position])
                rare = not (course.rows or leaning.discouraged)
                self.navigator.beliefs.saw(leaning, grades[position], position, hit, rare)
            if own and not course.rows and tokens[0] == drafts[0]:
                self._for_probes, self._rounds_left = math.inf, 0  # Think again, and try again.
            if not own and seat in course.seats:
                survival = course.chances[course.seats.index(seat), grades[:made]].cumprod()
                self._given_rows += int((survival > np.maximum(course.tolls[:made], 0.2)).sum())
                # A batch ends with its slowest request, so of a token's worth only its own row is certain.
                worth = 1 if len(course.seats) == 1 else (1 + min(course.tolls[0], 1)) / 2
                self._for_lookups += (worth * accepted - course.tolls[:verified].sum()) / course.rate

    def timed(self, timing: Timing) -> None:
        self._timed_at, navigator, seconds = time.monotonic(), self.navigator, timing.verify_seconds
        if rows := timing.rows if self.layout.ops.skips_padding else timing.width:
            # The other half of steering is the host's, and lies outside the timing.
            seconds -= timing.steered * navigator.steering_seconds(timing.requests, seconds) / 2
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
        return Drafting({}, False, blank_steering(self.layout)) if schedule.prompt_rows else None

    def _leaning(self, seat: Seat) -> Leaning:
        if seat not in self._leanings:
            self._leanings[seat] = Leaning.at(seat.sample.request.params.temperature)
        return self._leanings[seat]

    def _course_for(self, seats: list[Seat], load: int) -> Course:
        self._rounds_left -= 1
        if self._course and self._rounds_left > 0 and seats == self._course.seats:
            return self._course
        if self._tally[0]:
            self.navigator.saw(self._tally[0], load, *self._tally[1:])
        arrivals = sum(seat not in self._leanings for seat in seats)
        leanings = [self._leaning(seat) for seat in seats]
        self._course = course = self.navigator.chart(seats, leanings, load)
        for leaning, depth in zip(leanings, course.depths, strict=True):
            if depth <= 0:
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
        layout, turns, rows = self.layout, schedule.turns, schedule.rows - schedule.draft_rows
        width = next(width for width in self._buckets if width >= schedule.rows)
        if schedule.prompt_rows or self._prices is None or self._prices[0] != (rows, width):
            logits = sum(count if seat.scores_prompt and count > gain else 1 for seat, count, gain in turns)
            room = max(min(width - rows, layout.max_logit_rows - logits), schedule.draft_rows)
            seconds = self.navigator.costs.verify_seconds(rows + np.arange(room + 1), len(turns))
            prices = np.full(layout.max_logit_rows, _NEVER)
            prices[:room] = policy.row_prices(rate, seconds).clip(max=0.97) * layout.ops.skips_padding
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
        if not self.layout.reach or self._for_probes < min(course.probe_seconds):
            return course.depths
        for index in np.argsort(course.probe_seconds).tolist():
            seat = course.seats[index]
            lasts = len(seat.sample.tokens) + 8 < seat.sample.request.max_length
            if seat.drafts and lasts and self._for_probes >= course.probe_seconds[index]:
                self._for_probes, self._probe, self._probing = 0.0, seat, True
                return np.where(np.arange(len(course.seats)) == index, 1, course.depths)
        return course.depths
