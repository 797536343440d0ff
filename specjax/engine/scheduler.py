"""Continuous batching: who has a slot, their pages, and each round's share of the token budget.

The scheduler plans a round while the one before is still running, so it works with upper bounds.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from specjax.decoding.round import Plan
from specjax.decoding.state import Layout
from specjax.engine.pages import PagePool, Table, extend_digests
from specjax.engine.request import Sample
from specjax_kernels import PAGE_SIZE


@dataclass(eq=False)
class Seat:
    """A sample's stay in a slot. After preemption it gets a new one."""

    sample: Sample
    slot: int
    tables: list[Table | None]  # None for a cache whose context the sample had outgrown on arrival.
    digests: list[bytes]
    cached: int  # Tokens that the prefix cache supplied.
    unfed: int  # Known tokens that no planned round has taken yet. 0 once it is decoding.
    scores_prompt: bool
    ahead: int = 0  # The most tokens that the rounds in flight can add.

    @property
    def depth(self) -> int:
        return self.sample.request.depth


class Turn(NamedTuple):
    seat: Seat
    rows: int
    gain: int  # The most tokens that it can add; 0 for a chunk that does not finish its prompt.


@dataclass
class Schedule:
    plan: Plan
    admitted: list[Seat] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)


class Scheduler:
    def __init__(self, layout: Layout, prefix_caching: bool) -> None:
        self._layout, self._prefix_caching = layout, prefix_caching
        self.pools = [PagePool(layout.num_pages) for _ in layout.caches]
        self._lookahead = layout.lookahead
        self.waiting: deque[Sample] = deque()
        self.running: dict[Sample, Seat] = {}  # Oldest first.
        self._free_slots = list(range(layout.num_slots))[::-1]
        self.num_preemptions = 0

    def schedule(self, may_preempt: bool) -> Schedule | None:
        """The next round, or None if there is none until the round in flight has been read."""
        layout, preemptions = self._layout, self.num_preemptions
        decoding = self._reserve_for_decoding(may_preempt)
        if decoding is None:
            return None
        turns, admitted = [Turn(seat, seat.depth + 1, seat.depth + 1) for seat in decoding], []
        budget = layout.max_tokens - sum(turn.rows for turn in turns)
        # One row of logits is set aside for each other slot, in case its prompt ends in this round.
        spare_logits = layout.max_logit_rows - layout.num_slots - sum(seat.depth for seat in decoding)

        prefilling = deque(seat for seat in self.running.values() if seat.unfed)
        while budget:
            if not prefilling:
                if self.num_preemptions > preemptions or not (seat := self._admit()):
                    break
                admitted.append(seat)
                prefilling.append(seat)
            seat = prefilling.popleft()
            rows = min(seat.unfed, budget)
            if seat.scores_prompt:
                rows = min(rows, 1 + spare_logits)
                spare_logits -= rows - 1
            seat.unfed -= rows
            budget -= rows
            turns.append(Turn(seat, rows, int(seat.unfed == 0)))
        return Schedule(self._write_plan(turns), admitted, turns) if turns else None

    def publish(self, seat: Seat, committed: list[int]) -> None:
        """Offer a seat's pages to later prompts, as far as each cache has committed them."""
        if self._prefix_caching:
            extend_digests(seat.digests, seat.sample.tokens, self._lookahead)
            for pool, table, length in zip(self.pools, seat.tables, committed, strict=True):
                if table:
                    pool.publish(table, seat.digests, min(length, len(seat.sample.tokens)))

    def remove(self, sample: Sample) -> None:
        """Free a sample's slot and pages. The device runs in order, so later rounds may have them at once."""
        seat = self.running.pop(sample, None)
        if seat is None:
            self.waiting.remove(sample)
            return
        self._free_slots.append(seat.slot)
        for pool, table in zip(self.pools, seat.tables, strict=True):
            if table:
                pool.release(table)

    def _reach(self, sample: Sample, gain: int) -> list[int]:
        """The positions that each cache needs if the text grows by `gain` and is then drafted for."""
        tokens = min(len(sample.tokens) + gain + sample.request.depth, sample.request.max_length)
        return [min(tokens, spec.max_len) for spec in self._layout.caches]

    def _grow(self, seat: Seat, gain: int) -> bool:
        needs = zip(self.pools, seat.tables, self._reach(seat.sample, gain), strict=True)
        return all(pool.grow(table, tokens) for pool, table, tokens in needs if table)

    def _reserve_for_decoding(self, may_preempt: bool) -> list[Seat] | None:
        ready = []
        for sample, seat in list(self.running.items()):
            ends_in_flight = len(sample.tokens) + (seat.ahead > 0) >= sample.request.max_length
            if seat.unfed or ends_in_flight:
                continue
            while sample in self.running and not self._grow(seat, seat.ahead + seat.depth + 1):
                if not may_preempt:
                    return None
                youngest = next(reversed(self.running))
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                self.num_preemptions += 1
            if sample in self.running:
                ready.append(seat)
        return ready

    def _admit(self) -> Seat | None:
        if not self.waiting or not self._free_slots:
            return None
        sample = self.waiting[0]
        request, length = sample.request, len(sample.tokens)
        first = request.samples[0]
        digests: list[bytes] = []
        if self._prefix_caching:
            extend_digests(digests, sample.tokens, self._lookahead)
        if digests and first in self.running and len(first.tokens) == len(request.prompt):
            return None  # Its sibling is about to put their prompt into the prefix cache.

        used = [length < spec.max_len for spec in self._layout.caches]
        # The last token is always computed: its logits give the first output.
        hits = [] if sample.owes_prompt_logprobs else digests[: (length - 1) // PAGE_SIZE]
        hits = hits[: min(pool.count_hits(hits) for pool, on in zip(self.pools, used, strict=True) if on)]
        needs = list(zip(self.pools, self._reach(sample, 1), used, strict=True))
        if not all(pool.can_start(hits, tokens) for pool, tokens, on in needs if on):
            return None

        cached = len(hits) * PAGE_SIZE
        tables = [pool.start(hits) if on else None for pool, _, on in needs]
        seat = Seat(
            sample,
            self._free_slots.pop(),
            tables,
            digests,
            cached,
            length - cached,
            sample.owes_prompt_logprobs,
        )
        self._grow(seat, 1)
        for table in filter(None, tables):
            table.mapped = len(table.pages)  # Admission sends the whole table.
        if sample is first and length == len(request.prompt):
            request.num_cached_tokens = cached
        if seat.scores_prompt:
            del request.prompt_logprobs[1:]  # After a preemption it scores from the start again.
        self.running[self.waiting.popleft()] = seat
        return seat

    def _write_plan(self, turns: list[Turn]) -> Plan:
        grant, depth, new_pages = Plan.blank(self._layout)
        for seat, rows, gain in turns:
            seat.ahead += gain
            grant[seat.slot], depth[seat.slot] = rows, seat.depth
            for cache, table in enumerate(seat.tables):
                if table and table.mapped < len(table.pages):
                    entries = list(enumerate(table.pages[table.mapped :], table.mapped))
                    new_pages[cache, seat.slot, : len(entries)] = entries
                    table.mapped = len(table.pages)
        return Plan(grant, depth, new_pages)
