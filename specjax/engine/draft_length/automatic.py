"""Automatic N from round to round: it applies the latest choice, and learns from what follows."""

from __future__ import annotations

import functools
import math
import time
import weakref
from collections import Counter
from collections.abc import Sequence

import numpy as np

from specjax.decoding.budget import MATCHED, UNGRADED, DraftBudget
from specjax.decoding.plan import PAUSED, blank_budget
from specjax.engine.draft_length.acceptance import Acceptance, RequestAcceptance
from specjax.engine.draft_length.choice import Batch, Choice, choose, overhead_seconds, pays_alone
from specjax.engine.draft_length.costs import initial_costs, profile_path
from specjax.engine.draft_length.exploration import Exploration
from specjax.engine.draft_length.fixed import Decision, DraftLength, Outcome
from specjax.engine.scheduler import Schedule, Slot
from specjax.engine.startup.loading import LoadedModel
from specjax.engine.stats import AcceptanceWatch
from specjax.engine.timing import Timing

# Choosing and timing take some of the host's time, so both are rarer while the drafter clearly does not pay.
_ROUNDS_PER_CHOICE, _ROUNDS_PER_IDLE_CHOICE = 12, 128
_ROUNDS_PER_CLOSE_CHOICE, _CLOSE = 4, 1.3  # A speedup below this may soon turn into a loss.
_SECONDS_PER_TIMING, _SECONDS_PER_IDLE_TIMING = 0.4, 2
_FIRST_TIMINGS, _SECONDS_PER_SAVE = 24, 30
_PROMPTS_PER_TRIAL = 8  # A drafter that does not pay reads one prompt in so many, for fair trial drafts.
# A few odd requests can make a good drafter look useless, and single trials would take long to undo that. So
# after these numbers of requests without a gain, the next one starts with several trials in a row.
_SECOND_CHANCES, _TRIALS_PER_CHANCE = {0, *(_PROMPTS_PER_TRIAL**power for power in range(1, 8))}, 6
_GAIN_AT_MATCHES = 1.5  # Text that repeats is easy for the drafter too, which there beats its mean gain.
_NEVER = 2.0  # A threshold that no survival reaches.


class AutomaticDraftLength(DraftLength):
    """Chooses how much to draft and to verify. With a given N and adaptive verification, only the latter."""

    _choice: Choice  # The latest one, which was made for `_slots`.
    _by_grade: np.ndarray  # The acceptance of each of those slots at that time.

    def __init__(
        self, loaded: LoadedModel, buckets: Sequence[int], watch: AcceptanceWatch | None = None
    ) -> None:
        super().__init__(loaded)
        self._buckets, self._profile = buckets, profile_path(loaded)
        self.costs, self._acceptance = initial_costs(loaded), Acceptance(self.layout.max_drafter_drafts)
        self.costs.load(self._profile)
        self._requests: weakref.WeakKeyDictionary[Slot, RequestAcceptance] = weakref.WeakKeyDictionary()
        self._exploration = Exploration(self.layout, watch)
        self._slots: list[Slot] = []
        # By range of temperature: the requests in a row for which the drafter did not seem to pay.
        self._hopeless: Counter[int] = Counter()
        self._budgets: dict[object, DraftBudget] = {}  # Those that were made from the latest choice.
        self._rounds_left = 0  # Until the next choice.
        self._matched_rows = 0  # The last round's promising drafts by the lookup or a grammar.
        self._next_timing = self._next_save = -math.inf  # On the clock of `time.monotonic`.

    def draft_rows(self) -> int:
        # Where padding is skipped, spare rows are free, and a round's drafts may be far better than expected.
        expected = self._choice.rows * (1 + self.layout.ops.skips_padding) if self._slots else 0
        return expected + self._matched_rows + (self._exploration.trial is not None)

    def decide(self, schedule: Schedule, load: int) -> Decision:
        allowed = super().decide(schedule, load)
        timed = self.costs.observations < _FIRST_TIMINGS or time.monotonic() > self._next_timing
        slots = [slot for slot, _, max_gain in schedule.entries if max_gain]
        trial, self._exploration.trial = self._exploration.trial, None
        unread = self._judge_arrivals(schedule) if self.layout.policy.automatic else {}
        if not slots:  # The round has only the early chunks of prompts.
            return Decision({}, unread, timed=timed) if self.layout.policy.automatic else allowed
        self._rounds_left -= 1
        if self._rounds_left <= 0 or slots != self._slots:
            self._choose(slots, [allowed.max_drafter_drafts[slot] for slot in slots], load)

        if not self.layout.policy.automatic:
            decision = allowed
        elif self._choice.rows:
            own = dict(zip(slots, self._choice.max_drafts.tolist(), strict=True))
            decision = allowed._replace(max_drafter_drafts=own)
        else:
            decision = self._exploration.decide(schedule, allowed, has_match=self._matched_rows > 0)
        for slot, paused in unread.items():
            decision.max_drafter_drafts[slot] = decision.max_drafter_drafts.get(slot) or paused
        if not (self.layout.policy.automatic and decision.is_plain(schedule)):
            decision = decision._replace(budget=self._budget(schedule, trial))
        return decision._replace(timed=timed or bool(trial or self._exploration.trial))

    def learn(self, outcomes: list[Outcome]) -> None:
        self._matched_rows = 0
        for slot, tokens, verified, accepted, drafts, grades in outcomes:
            if not grades or grades[0] == UNGRADED:
                continue
            choice, by_drafter = self._choice, grades[0] < MATCHED
            made = grades.index(UNGRADED) if UNGRADED in grades else len(grades)
            # The target's own token also judges the first unverified draft, unless they had separate noise.
            judged = verified + (not by_drafter or self.layout.policy.draft_method != "probabilistic")
            for position in range(min(accepted + 1, judged, made, len(tokens))):
                hit = position < accepted or (position == verified and tokens[position] == drafts[position])
                self._acceptance.update(self._request(slot), grades[position], position, hit)
            if by_drafter and not choice.rows and tokens[0] == drafts[0]:
                self._rounds_left = 0
                self._exploration.try_again()
            if not by_drafter and slot in self._slots:
                survival = self._by_grade[self._slots.index(slot), grades[:made]].cumprod()
                self._matched_rows += int((survival > np.maximum(choice.row_costs[:made], 0.2)).sum())
                # A batch may end with its slowest request. Then a token saves only the time of its own row.
                value = 1 if len(self._slots) == 1 else (1 + min(choice.row_costs[0], 1)) / 2
                gain = value * accepted - choice.row_costs[:verified].sum()
                self._exploration.extend_lookup(gain / choice.rate)

    def learn_timing(self, timing: Timing) -> None:
        pause = _SECONDS_PER_TIMING if self._slots and self._choice.rows else _SECONDS_PER_IDLE_TIMING
        self._next_timing, seconds = time.monotonic() + pause, timing.verify_seconds
        if rows := timing.rows if self.layout.ops.skips_padding else timing.width:
            # Half of the overhead is the device's. The host's half lies outside the timing.
            seconds -= timing.budgeted * overhead_seconds(self.layout, timing.requests, seconds) / 2
            self.costs.saw_verify(seconds, rows, timing.requests, timing.prompt_rows)
        if steps := max(timing.drafted, default=0):
            self.costs.saw_draft(timing.draft_seconds, sum(timing.drafted) / steps, steps)

    def forget_acceptance(self) -> None:
        self._acceptance, self._rounds_left = Acceptance(self.layout.max_drafter_drafts), 0

    def save(self) -> None:
        if self.costs.observations >= _FIRST_TIMINGS and time.monotonic() > self._next_save:
            self.costs.save(self._profile)
            self._next_save = time.monotonic() + _SECONDS_PER_SAVE

    def _judge_arrivals(self, schedule: Schedule) -> dict[Slot, int]:
        """Pause the drafter for most of the requests that it could not speed up even if they ran alone.

        That saves its share of their prefill, unless the device computes padding rows anyway. A few of those
        requests are its second chances instead.
        """
        if not (schedule.prompt_rows and self.layout.max_drafter_drafts):
            return {}

        @functools.cache
        def pays(temperature: float) -> bool:
            _, [by_position] = self._acceptance.of([RequestAcceptance(temperature)])
            return pays_alone(self.layout, self.costs, by_position)

        may_skip = self.layout.policy.lags and self.layout.ops.skips_padding
        for slot in schedule.admitted:
            request = RequestAcceptance(temperature := slot.sample.request.params.temperature)
            before = self._hopeless.pop(request.temperature_range, 0)
            if pays(temperature):
                continue
            self._hopeless[request.temperature_range] = before + 1
            slot.unread = may_skip and before % _PROMPTS_PER_TRIAL > 0
            if before in _SECOND_CHANCES:
                self._acceptance.doubt(request)
                self._exploration.try_again(_TRIALS_PER_CHANCE)
        return {slot: PAUSED for slot, _, _ in schedule.entries if slot.unread}

    def _request(self, slot: Slot) -> RequestAcceptance:
        if slot not in self._requests:
            self._requests[slot] = RequestAcceptance(slot.sample.request.params.temperature)
        return self._requests[slot]

    def _choose(self, slots: list[Slot], max_drafts: list[int], load: int) -> None:
        """Make a new choice from the latest estimates."""
        policy, arrivals = self.layout.policy, sum(slot not in self._requests for slot in slots)
        requests = [self._request(slot) for slot in slots]
        self._by_grade, by_position = self._acceptance.of(requests)
        left = np.array([slot.sample.request.max_length - len(slot.sample.tokens) for slot in slots])
        lags = [slot.drafter_lag if policy.lags and policy.catches_up else 0 for slot in slots]
        catch_up = self.costs.catch_up_seconds(np.array(lags))
        batch = Batch(load, by_position, np.array(max_drafts), left, catch_up)
        self._choice = choose(self.layout, self._buckets, self.costs, batch)
        self._budgets.clear()
        self._exploration.prepare(slots, batch, self.costs, arrivals)
        for request, drafts in zip(requests, self._choice.max_drafts, strict=True):
            if not drafts:
                request.fade()
        may_change = self._choice.rows or self._exploration.looks_up or any(r.is_low for r in requests)
        self._slots, self._rounds_left = slots, _ROUNDS_PER_CHOICE if may_change else _ROUNDS_PER_IDLE_CHOICE
        plain_rate = load / self.costs.verify_seconds(np.array(load), load)
        if policy.automatic and self._choice.rows and self._choice.rate < _CLOSE * plain_rate:
            self._rounds_left = _ROUNDS_PER_CLOSE_CHOICE

    def _budget(self, schedule: Schedule, trial: Slot | None) -> DraftBudget:
        """Put the choice in the device's terms. `trial` is a slot whose one draft has to be verified."""
        layout, entries = self.layout, schedule.entries
        # Drafts may fill what is left of the pass's bucket. Those rows are free where padding is computed.
        rows = schedule.rows - schedule.draft_rows
        width = next(width for width in self._buckets if width >= schedule.rows)
        logits = sum(count if slot.scores_prompt and count > gain else 1 for slot, count, gain in entries)
        room = max(min(width - rows, layout.max_logit_rows - logits), schedule.draft_rows)
        # Most rounds repeat the one before, and on a CPU the host's time is taken from the kernels.
        if (key := (rows, room, trial, self._exploration.trial)) not in self._budgets:
            self._budgets[key] = self._new_budget(*key)
        return self._budgets[key]

    def _new_budget(self, rows: int, room: int, trial: Slot | None, next_trial: Slot | None) -> DraftBudget:
        layout, choice = self.layout, self._choice
        budget, indices = blank_budget(layout), [slot.index for slot in self._slots]
        budget.acceptance[indices] = self._by_grade
        budget.drafter_gain[indices] = _GAIN_AT_MATCHES * choice.drafter_gain
        budget.stop_below[indices, : choice.stop_below.shape[1]] = choice.stop_below
        budget.row_costs[:] = choice.row_costs
        budget.thresholds[room:] = _NEVER
        if layout.ops.skips_padding:
            budget.thresholds[:room] = np.maximum.accumulate(choice.next_row[rows : rows + room]).clip(
                max=0.97
            )
        if trial:
            budget.acceptance[trial.index, :MATCHED] = 1
            budget.thresholds[0] = min(budget.thresholds[0], 0.99)
        if next_trial:  # The lookup must not take the place of the next trial draft.
            budget.drafter_gain[next_trial.index] = np.inf
        return budget
