"""Steering an engine by its costs and its acceptance."""

from __future__ import annotations

import hashlib
import math
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from specjax.checkpoint.files import cache_folder
from specjax.decoding.steering import COPIED, UNGRADED
from specjax.engine.auto import policy
from specjax.engine.auto.beliefs import Beliefs, Leaning
from specjax.engine.auto.costs import Costs
from specjax.engine.loading import Parts
from specjax.engine.pilot import Outcome, Pilot
from specjax.engine.scheduler import Schedule, Seat
from specjax.engine.timing import Timing
from specjax_kernels.platforms import describe_devices

_ROUNDS_PER_COURSE = 8  # While the batch stays the same. Deciding takes host time too.
_SECONDS_PER_TIMING = 0.25  # A timed round makes the device wait for the host.
_SECONDS_PER_SAVE = 30
_PROBING_SHARE = 0.006  # Of the time without drafts, spent on trying one.
_HORIZON = 200  # The tokens that a reply is taken to have left, at most.
_BULK = 128  # Rows in a pass of a drafter that catches up.
_NEVER = 2.0  # A price that no survival meets.


class _Course(NamedTuple):
    """A decision, in the form in which plans take it."""

    slots: list[int]
    depths: np.ndarray
    rows: int  # For the drafter's drafts.
    rate: float
    chances: np.ndarray
    floors: np.ndarray
    tolls: np.ndarray
    worth: np.ndarray


class AutoPilot(Pilot):
    """With a given N and adaptive verification, it drafts as told and chooses only what to verify."""

    def __init__(self, parts: Parts, buckets: Sequence[int]) -> None:
        super().__init__(parts)
        layout = self.layout
        self._buckets, self._padded = np.array(buckets), not layout.ops.skips_padding
        self._stepwise = layout.stepwise
        self.costs = Costs(6 if layout.ops.on_host else 200, _drafter_share(parts), self._stepwise)
        self._file = _profile_of(parts)
        self.costs.load(self._file)
        self.beliefs = Beliefs(layout.reach)
        self._leanings: weakref.WeakKeyDictionary[Seat, Leaning] = weakref.WeakKeyDictionary()
        self._course: _Course | None = None
        self._seats: list[Seat] = []
        self._prices: tuple[tuple[int, int], np.ndarray] | None = None
        self._age = self._given_rows = 0
        self._pace = np.zeros(
            3
        )  # Running means, for a request in a round: drafts accepted, verified and made.
        self._tally = [0, 0, 0, 0]  # The same since the last decision, and the count.
        self._credit, self._plain_seconds = 0.0, 0.0
        self._probe: Seat | None = None  # Its one draft is to be verified whatever its chance.
        self._probing = False
        self._timed_at = self._saved_at = -math.inf

    @property
    def wants_timing(self) -> bool:
        stale = time.monotonic() - self._timed_at > _SECONDS_PER_TIMING
        return stale or self._probing or self.costs.observations < 24

    def allot(self, decoding: list[Seat]) -> int:
        # Without padding, room is free, and a round's drafts may be far better than expected.
        expected = (self._course.rows if self._course else 0) * (1 if self._padded else 2) + self._given_rows
        room = self.layout.max_logit_rows - self.layout.num_slots
        return min(expected + (self._probe is not None), super().allot(decoding), room)

    def steer(self, schedule: Schedule, load: int) -> None:
        super().steer(schedule, load)
        layout, plan, steering = self.layout, schedule.plan, schedule.plan.steering
        seats = [seat for seat, _, gain in schedule.turns if gain]
        if layout.automatic:
            limits, plan.depth[:] = plan.depth.copy(), 0
        if not seats:
            return
        self._age += 1
        if self._course is None or seats != self._seats or self._age >= _ROUNDS_PER_COURSE:
            self._course, self._seats, self._age, self._prices = self._decide(seats, load), seats, 0, None
        course = self._course
        assert steering is not None
        steering.chances[course.slots], steering.worth[course.slots] = course.chances, course.worth
        steering.floors[course.slots, : course.floors.shape[1]] = course.floors
        steering.tolls[:], steering.prices[:] = course.tolls, self._price(schedule, course.rate)

        self._probing = self._probe is not None
        if self._probe is not None:
            steering.chances[self._probe.slot, :COPIED], steering.prices[0] = 1, min(steering.prices[0], 0.99)
            self._probe = None
        if layout.automatic:
            plan.depth[course.slots] = np.minimum(course.depths, limits[course.slots])
            if layout.reach and not course.rows and (seat := self._pick_probe(seats)):
                plan.depth[seat.slot], steering.worth[seat.slot] = 1, np.inf
                self._probe, self._probing = seat, True

    def learn(self, outcomes: list[Outcome]) -> None:
        course, tally, self._given_rows = self._course, self._tally, 0
        rare = course is not None and not course.rows
        for seat, tokens, verified, accepted, drafts, grades in outcomes:
            tally[3] += 1
            if grades[0] == UNGRADED:
                continue
            leaning, own = self._leaning(seat), grades[0] < COPIED
            made = grades.index(UNGRADED) if UNGRADED in grades else len(grades)
            tally[:3] = tally[0] + accepted, tally[1] + verified, tally[2] + own * made
            for position in range(min(accepted + 1, made, len(tokens))):
                # The target's own token judges one more draft, unless the two were drawn apart.
                if position < verified or not (own and self.layout.draft_method == "probabilistic"):
                    hit = position < accepted or (
                        position == verified and tokens[position] == drafts[position]
                    )
                    self.beliefs.saw(leaning, grades[position], position, hit, rare)
            if own and rare and tokens[0] == drafts[0]:
                self._credit, self._age = math.inf, _ROUNDS_PER_COURSE  # Try again at once.
            if not own and course and seat in self._seats:
                survival = course.chances[self._seats.index(seat), grades[:made]].cumprod()
                self._given_rows += int((survival > np.maximum(course.tolls[:made], 0.2)).sum())

    def timed(self, timing: Timing) -> None:
        self._timed_at = time.monotonic()
        if rows := timing.width if self._padded else timing.rows:
            self.costs.saw_verify(timing.verify_seconds, rows, timing.requests, timing.prompt_rows)
        if steps := max(timing.drafted, default=0):
            self.costs.saw_draft(timing.draft_seconds, sum(timing.drafted) / steps, steps)

    def rest(self) -> None:
        self._seats, self._probe = [], None
        if self.costs.observations >= 24 and time.monotonic() - self._saved_at > _SECONDS_PER_SAVE:
            self.costs.save(self._file)
            self._saved_at = time.monotonic()

    def _leaning(self, seat: Seat) -> Leaning:
        if seat not in self._leanings:
            self._leanings[seat] = Leaning.at(seat.sample.request.params.temperature)
        return self._leanings[seat]

    def _verify_seconds(self, rows: int, most: int, requests: int) -> np.ndarray:
        """For a pass of `rows`, with 0 to `most` drafts more."""
        counts = rows + np.arange(most + 1)
        if self._padded:
            counts = self._buckets[np.searchsorted(self._buckets, counts).clip(max=len(self._buckets) - 1)]
        return self.costs.verify_seconds(counts, requests)

    def _catch_up_seconds(self, seats: list[Seat]) -> np.ndarray:
        if not self.layout.lags:
            return np.zeros(len(seats))
        lags = np.array([len(seat.sample.tokens) - seat.held[1] - 2 for seat in seats]).clip(0)
        return lags * self.costs.draft_seconds(_BULK, np.array(1)) / _BULK

    def _decide(self, seats: list[Seat], load: int) -> _Course:
        layout, leanings, reach = self.layout, [self._leaning(seat) for seat in seats], self.layout.reach
        chances, acceptance = self.beliefs.of(leanings)
        survival = acceptance.cumprod(axis=1) * (np.arange(reach) < [[seat.drafts] for seat in seats])
        verify = self._verify_seconds(load, min(layout.max_logit_rows - load, load * layout.depth), load)
        draft = self.costs.draft_seconds(len(seats), np.arange(reach + 1))
        if not layout.automatic:  # The drafts are made anyway.
            verify, draft = verify + draft[-1], 0 * draft
        self._plain_seconds = verify[0]
        depths, rate = policy.decide(survival, load, verify, draft)
        if layout.lags and depths.any():
            left = np.array([seat.sample.request.max_length - len(seat.sample.tokens) for seat in seats])
            saved = np.minimum(left, _HORIZON) * (verify[0] / load - 1 / rate)
            if (late := self._catch_up_seconds(seats) > saved).any():
                depths, rate = policy.decide(survival * ~late[:, None], load, verify, draft)
        for leaning, depth in zip(leanings, depths, strict=True):
            if not depth:
                leaning.fade()

        rate, rows, drafting = (
            max(rate, self._recent_rate(load, verify, draft)),
            int(depths.sum()),
            int(np.count_nonzero(depths)),
        )
        tolls, steps = self._tolls(rate, load, max(drafting, 1)), np.diff(draft) * rate / max(drafting, 1)
        gains = (survival - tolls[:reach] - steps) * (np.arange(reach) < depths[:, None])
        floors = np.zeros((len(seats), 0))
        if layout.automatic and self._stepwise and reach:
            floors = policy.floors(acceptance, tolls[:reach], steps)
            # Its confidence may take a request further, but in a batch one step holds up all the others.
            depths = np.where(depths > 0, depths + max(reach // max(drafting, 1) ** 2, 1), 0)
        slots = [seat.slot for seat in seats]
        return _Course(slots, depths, rows, rate, chances, floors, tolls, gains.sum(axis=1).clip(0))

    def _recent_rate(self, load: int, verify: np.ndarray, draft: np.ndarray) -> float:
        """Time is worth what it yields, and lookups and confidence yield more than a plan foresees."""
        *sums, count = self._tally
        if count:
            self._pace += (np.array(sums) / count - self._pace) * min(count / (32 * load), 1)
            self._tally = [0, 0, 0, 0]
        accepted, verified, made = self._pace
        seconds = np.interp(load * verified, np.arange(len(verify)), verify) + np.interp(
            made, np.arange(len(draft)), draft
        )
        return float(load * (1 + accepted) / seconds)

    def _tolls(self, rate: float, load: int, drafting: int) -> np.ndarray:
        """Padding aside: over many rounds, each row has its share in the step to a wider bucket."""
        rows = load + drafting * np.arange(self.layout.depth + 1)
        return policy.row_prices(rate, self.costs.verify_seconds(rows, load)) / drafting

    def _price(self, schedule: Schedule, rate: float) -> np.ndarray:
        """Drafts may fill what the pass's bucket has left."""
        layout, turns, rows = self.layout, schedule.turns, schedule.rows - schedule.draft_rows
        width = int(self._buckets[np.searchsorted(self._buckets, schedule.rows)])
        if self._prices is None or self._prices[0] != (rows, width):
            logits = sum(rows if seat.scores_prompt else 1 for seat, rows, _ in turns)
            room = max(min(width - rows, layout.max_logit_rows - logits), schedule.draft_rows)
            prices = np.full(layout.max_logit_rows, _NEVER)
            seconds = self.costs.verify_seconds(rows + np.arange(room + 1), len(turns))
            prices[:room] = 0 if self._padded else policy.row_prices(rate, seconds).clip(max=0.97)
            self._prices = (rows, width), prices
        return self._prices[1]

    def _pick_probe(self, seats: list[Seat]) -> Seat | None:
        """The request whose draft is the cheapest to try, once enough time has passed to pay for that."""
        self._credit += _PROBING_SHARE * self._plain_seconds
        seats = [s for s in seats if s.drafts and len(s.sample.tokens) + 8 < s.sample.request.max_length]
        if not seats or (self._age and self._credit < math.inf):
            return None
        course, waits = self._course, self._catch_up_seconds(seats)
        assert course is not None
        cost = waits.min() + self.costs.draft_seconds(1, np.array(1)) + course.tolls[0] / course.rate
        if self._credit < cost:
            return None
        self._credit = 0.0
        return seats[int(waits.argmin())]


def _drafter_share(parts: Parts) -> float:
    target, drafter = (sum(leaf.nbytes for leaf in jax.tree.leaves(model)) for model in parts.models)
    return min(max(drafter / target, 0.02), 1)


def _profile_of(parts: Parts) -> Path:
    """Costs follow from the device, the kernels and the shapes of weights and caches."""
    layout, shapes = parts.layout, [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(parts.models)]
    facts = (
        describe_devices()[0],
        layout.ops.description,
        layout.placement.split,
        shapes,
        str(layout.caches[0].dtype),
    )
    return cache_folder() / "costs" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.json"
