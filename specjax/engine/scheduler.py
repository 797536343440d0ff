"""Continuous batching: who has a slot, their pages, and each round's share of the token budget.

The scheduler plans a round while the one before is still running, so it works with upper bounds.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from specjax.decoding.state import Layout
from specjax.engine.guide import Guide
from specjax.engine.pages import PagePool, Table, extend_digests
from specjax.engine.request import Sample
from specjax.engine.snapshots import Snapshots
from specjax_kernels import PAGE_SIZE

_SHORT = 4  # A prompt goes ahead of one that has so many times more tokens left.
_LOOK_AHEAD = 16  # Waiting samples that are searched for such a prompt.


@dataclass(eq=False)
class Seat:
    """A sample's stay in a slot. After preemption it gets a new one."""

    sample: Sample
    slot: int
    tables: list[Table | None]  # For each pool; None if the sample had outgrown its context on arrival.
    # The positions in each cache, as last reported. At first, what the prefix cache supplied.
    held: list[int]
    unfed: int  # Known tokens that no planned round has taken yet. 0 once it is decoding.
    scores_prompt: bool
    snapshot: int | None = None  # The row of recurrent state from which it starts.
    # Lengths at which to pause its prompt and take a snapshot.
    stops: list[int] = field(default_factory=list)
    ahead: int = 0  # The most tokens that the rounds in flight can add.
    drafts: int = 0  # The most that wait for its next round.
    caught_up: int = 0  # The positions that a draft model has been ordered to catch up on.
    guide: Guide | None = None

    @property
    def depth(self) -> int:
        return self.sample.request.depth

    @property
    def fed(self) -> int:
        return len(self.sample.tokens) - self.unfed


class Turn(NamedTuple):
    seat: Seat
    rows: int
    gain: int  # The most tokens that it can add; 0 for a chunk that does not finish its prompt.


@dataclass
class Schedule:
    new_pages: list[list[tuple[int, int, int]]]  # For each pool: slot, table index and page.
    admitted: list[Seat]
    turns: list[Turn]
    snapshots: list[tuple[int, int]]  # Slots to copy after the round, and the rows to copy them to.
    rows: int  # The most that the pass has.
    draft_rows: int  # Those of them that are kept for drafts, which the device divides.
    prompt_rows: int


class Scheduler:
    def __init__(self, layout: Layout, prefix_caching: bool) -> None:
        self._layout, self._prefix_caching = layout, prefix_caching
        self.pools = [PagePool(pool.pages, pool.group.window) for pool in layout.pools]
        # A drafter that may lag takes what it finds of a prefix, and does not shorten the hit.
        self._resuming = [
            pool
            for pool, spec in zip(self.pools, layout.pools, strict=True)
            if not (spec.cache and layout.lags)
        ]
        self._snapshots = Snapshots(range(layout.num_slots, layout.num_slots + layout.num_snapshots))
        self._has_windows = any(pool.window for pool in self.pools)
        self.waiting: deque[Sample] = deque()
        self.running: dict[Sample, Seat] = {}  # Oldest first.
        self._free_slots = list(range(layout.num_slots))[::-1]
        self.num_preemptions = 0

    def schedule(self, may_preempt: bool, allot: Callable[[list[Seat]], int]) -> Schedule | None:
        """The next round, or None if there is none until the round in flight has been read."""
        layout, preemptions = self._layout, self.num_preemptions
        decoding = self._reserve_for_decoding(may_preempt)
        if decoding is None:
            return None
        turns = [Turn(seat, seat.drafts + 1, seat.drafts + 1) for seat in decoding]
        admitted: list[Seat] = []
        draft_rows = allot(decoding)
        budget = for_prompts = layout.max_tokens - len(decoding) - draft_rows
        # One row of logits is set aside for each other slot, in case its prompt ends in this round.
        spare_logits = layout.max_logit_rows - layout.num_slots - draft_rows

        prefilling = deque(seat for seat in self.running.values() if seat.unfed)
        for_short = budget // 2  # What prompts may take that go ahead of a much longer one.
        while budget:
            may_admit = self.num_preemptions == preemptions
            if for_short and (seat := self._take_short(prefilling, for_short, budget, may_admit, admitted)):
                most = for_short
            elif prefilling:
                seat, most, for_short = prefilling.popleft(), budget, 0
            elif may_admit and self.waiting and (seat := self._admit(self.waiting[0], budget)):
                admitted.append(seat)
                most, for_short = budget, 0
            else:
                break
            rows = min(seat.unfed, most, *(stop - seat.fed for stop in seat.stops))
            if seat.scores_prompt:
                rows = min(rows, 1 + spare_logits)
                spare_logits -= rows - 1
            if self._has_windows and not self._grow(seat, 1 + rows - seat.unfed):
                if for_short:
                    continue
                if turns or not may_preempt:
                    break
                self._preempt()
                prefilling = deque(seat for seat in self.running.values() if seat.unfed)
                continue
            seat.unfed -= rows
            budget, for_short = budget - rows, max(for_short - rows, 0)
            turns.append(Turn(seat, rows, int(seat.unfed == 0)))
        if not turns:
            return None
        for seat, _, gain in turns:
            seat.ahead += gain
        sizes = layout.max_tokens - budget, draft_rows, for_prompts - budget
        return Schedule(self._map_pages(turns), admitted, turns, self._take_snapshots(turns), *sizes)

    def withdraw(self, seat: Seat, schedule: Schedule) -> None:
        """Take the turn of a seat that has been removed out of a round that is yet to be launched."""
        schedule.turns = [turn for turn in schedule.turns if turn.seat is not seat]
        if any(slot == seat.slot for slot, _ in schedule.snapshots):  # Its row will hold another state.
            self._snapshots.clear()

    def publish(self, seat: Seat, committed: list[int]) -> None:
        """Offer a seat's committed pages to later prompts, and move its windows on."""
        seat.held, layout = committed, self._layout
        if self._prefix_caching:
            extend_digests(seat.sample.digests, seat.sample.tokens, self._layout.lookahead)
        for spec, pool, table in zip(self._layout.pools, self.pools, seat.tables, strict=True):
            # After a gap, a drafter's rows are not at their tokens' positions.
            gapped = spec.cache and layout.lags and not layout.catches_up and committed[1] < committed[0]
            if table and not gapped:
                pool.publish(table, seat.sample.digests, min(committed[spec.cache], len(seat.sample.tokens)))

    def remove(self, sample: Sample) -> None:
        """Free a sample's slot and pages. The device runs in order, so later rounds may have them at once."""
        seat = self.running.pop(sample, None)
        if seat is None:
            with suppress(ValueError):  # It may fail as it is being aborted.
                self.waiting.remove(sample)
            return
        self._free_slots.append(seat.slot)
        for pool, table in zip(self.pools, seat.tables, strict=True):
            if table:
                pool.release(table)

    def count_hits(self, digests: list[bytes], pools: list[PagePool] | None = None) -> int:
        """The pages of the longest prefix from which every cache can resume."""
        pools = pools or self._resuming
        for count in range(self._count_stored(digests, pools), 0, -1):
            has_state = not self._layout.num_snapshots or digests[count - 1] in self._snapshots
            if has_state and all(pool.has_window(digests, count) for pool in pools):
                return count
        return 0

    def forget_prefixes(self) -> None:
        self._snapshots.clear()
        for pool in self.pools:
            pool.forget_prefixes()

    @staticmethod
    def _count_stored(digests: list[bytes], pools: list[PagePool]) -> int:
        return min((pool.count_hits(digests) for pool in pools if not pool.window), default=len(digests))

    def _reach(self, sample: Sample, gain: int) -> list[int]:
        """The positions that each pool must hold if the text grows by `gain` and is then drafted for."""
        tokens = min(len(sample.tokens) + gain + sample.request.depth, sample.request.max_length)
        return [min(tokens, spec.max_len) for spec in self._layout.pools]

    def _grow(self, seat: Seat, gain: int) -> bool:
        needs = zip(self.pools, seat.tables, self._reach(seat.sample, gain), strict=True)
        return all(pool.grow(table, tokens) for pool, table, tokens in needs if table)

    def _preempt(self) -> None:
        youngest = next(reversed(self.running))
        self.remove(youngest)
        self.waiting.appendleft(youngest)
        self.num_preemptions += 1

    def _reserve_for_decoding(self, may_preempt: bool) -> list[Seat] | None:
        ready = []
        for sample, seat in list(self.running.items()):
            ends_in_flight = len(sample.tokens) + (seat.ahead > 0) >= sample.request.max_length
            if seat.unfed or ends_in_flight:
                continue
            while sample in self.running and not self._grow(seat, seat.ahead + seat.depth + 1):
                if not may_preempt:
                    return None
                self._preempt()
            if sample in self.running:
                ready.append(seat)
        return ready

    def _take_short(
        self, prefilling: deque[Seat], most: int, budget: int, may_admit: bool, admitted: list[Seat]
    ) -> Seat | None:
        """A prompt with far less left than the oldest, if that one will not end in this round.

        One that shares the oldest's prefix has about as much left, so it waits and gets a hit.
        """
        if not prefilling or prefilling[0].unfed <= budget:
            return None
        limit = prefilling[0].unfed // _SHORT
        if seat := next((seat for seat in prefilling if seat.unfed <= limit), None):
            prefilling.remove(seat)
            return seat
        for sample in list(
            itertools.islice(self.waiting, _LOOK_AHEAD * (may_admit and bool(self._free_slots)))
        ):
            left = len(sample.tokens) - PAGE_SIZE * self.count_hits(self._reusable(sample))
            if left <= limit and (seat := self._admit(sample, most)):
                admitted.append(seat)
                return seat
        return None

    def _reusable(self, sample: Sample) -> list[bytes]:
        """The pages that the prefix cache may supply. The last token's logits give the first output."""
        if self._prefix_caching:
            extend_digests(sample.digests, sample.tokens, self._layout.lookahead)
        return [] if sample.owes_prompt_logprobs else sample.digests[: (len(sample.tokens) - 1) // PAGE_SIZE]

    def _admit(self, sample: Sample, budget: int) -> Seat | None:
        """It gets the pages for its whole prompt, but in a window only those for its first `budget` rows."""
        if not self._free_slots:
            return None
        layout, request, length = self._layout, sample.request, len(sample.tokens)
        first, hits, digests = request.samples[0], self._reusable(sample), sample.digests
        if digests and first in self.running and len(first.tokens) == len(request.prompt):
            return None  # Its sibling is about to put their prompt into the prefix cache.

        used = [pool for pool, spec in zip(self.pools, layout.pools, strict=True) if length < spec.max_len]
        resuming = [pool for pool in used if pool in self._resuming]
        lagging = [pool for pool in used if pool not in resuming]
        stored, hits = self._count_stored(hits, resuming), hits[: self.count_hits(hits, resuming)]
        drafters = hits[: self._count_stored(hits, lagging)]
        starts = {pool: drafters if pool in lagging else hits for pool in used}
        cached = len(hits) * PAGE_SIZE
        reaches = zip(
            self.pools,
            self._reach(sample, 1),
            self._reach(sample, 1 + min(cached + budget - length, 0)),
            strict=True,
        )
        needs = {pool: chunk if pool.window else whole for pool, whole, chunk in reaches if pool in used}
        if not all(pool.can_start(starts[pool], tokens) for pool, tokens in needs.items()):
            return None

        tables = [pool.start(starts[pool], needs[pool]) if pool in needs else None for pool in self.pools]
        seat = Seat(
            sample,
            self._free_slots.pop(),
            tables,
            [cached, len(drafters) * PAGE_SIZE][: len(layout.caches)],
            length - cached,
            sample.owes_prompt_logprobs,
            guide=None if request.matcher is None else Guide(layout, sample),
        )
        if layout.num_snapshots:
            seat.snapshot = self._snapshots.find(hits[-1]) if hits else None
            # Near its end, and where it parts from earlier prompts. A drafter takes a lone last token too.
            last = min((length - 2) // PAGE_SIZE, len(digests))
            seat.stops = sorted(
                {count * PAGE_SIZE for count in (min(stored, last), last) if count > len(hits)}
            )
        if sample is first and length == len(request.prompt):
            request.num_cached_tokens = cached
        if seat.scores_prompt:
            del request.prompt_logprobs[1:]  # After a preemption it scores from the start again.
        self.waiting.remove(sample)
        self.running[sample] = seat
        return seat

    def _take_snapshots(self, turns: list[Turn]) -> list[tuple[int, int]]:
        stopped = [seat for seat, _, _ in turns if seat.stops and seat.stops[0] == seat.fed]
        return [
            (seat.slot, self._snapshots.add(seat.sample.digests[seat.stops.pop(0) // PAGE_SIZE - 1]))
            for seat in stopped
        ]

    def _map_pages(self, turns: list[Turn]) -> list[list[tuple[int, int, int]]]:
        """The pages that the device's tables do not have yet."""
        new: list[list[tuple[int, int, int]]] = [[] for _ in self.pools]
        for seat, _, _ in turns:
            for pages, table in zip(new, seat.tables, strict=True):
                while table and table.mapped < len(table.pages):
                    pages.append((seat.slot, table.mapped, table.pages[table.mapped]))
                    table.mapped += 1
        return new
