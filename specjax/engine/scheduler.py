"""The scheduler of continuous batching. It gives samples their slots and pages, and divides a round's rows.

It schedules a round while the one before is still running. It does not know yet how many drafts that round
accepts, so it works with upper bounds.
"""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from specjax.decoding.state import Layout
from specjax.engine.pages import PagePool, Snapshots, Table, extend_digests
from specjax.engine.requests.guide import Guide
from specjax.engine.requests.request import Sample
from specjax_kernels import PAGE_SIZE

STEADY_LAG = 2  # A draft model's first step takes the anchor and the token before it, so those are no lag.
_SHORT = 4  # A prompt may overtake an older one that has this many times more tokens left.
_LOOK_AHEAD = 16  # The number of waiting samples that are searched for such a prompt.


@dataclass(eq=False)
class Slot:
    """A running sample, and its place in the device's state. A preempted sample later gets a new one."""

    sample: Sample
    index: int  # Its row in the arrays of the device's state.
    tables: list[Table | None]  # One for each pool, or None if the sample is too long for that pool's cache.
    num_cached: list[int]  # The positions in each cache as last reported, or those of the prefix hit.
    num_unscheduled: int  # The known tokens that no round has been given yet. It is 0 once the slot decodes.
    scores_prompt: bool  # Whether the prompt's logprobs are still to be computed.
    snapshot: int | None = None  # The row of saved recurrent state from which it starts.
    stops: list[int] = field(default_factory=list)  # Lengths at which prefill pauses for a snapshot.
    in_flight: int = 0  # The most tokens that the rounds in flight can add.
    drafts: int = 0  # The most drafts that can be waiting for its next round.
    caught_up: int = 0  # The positions up to which a draft model has been told to catch up.
    unread: bool = False  # Whether the drafter skips its prompt.
    guide: Guide | None = None  # It is set while the slot's rows need masks from the host.
    captured: bool = False  # Whether its answer is kept for learning, with the target's likeliest tokens.

    @property
    def drafter_lag(self) -> int:
        """The tokens that a draft model has to take in before it can draft for this slot."""
        return max(len(self.sample.tokens) - self.num_cached[1] - STEADY_LAG, 0)

    @property
    def max_drafts(self) -> int:
        return self.sample.request.max_drafts

    @property
    def num_scheduled(self) -> int:
        return len(self.sample.tokens) - self.num_unscheduled


class BatchEntry(NamedTuple):
    """One slot's share of a round."""

    slot: Slot
    rows: int
    max_gain: int  # The most tokens that it can gain. It is 0 for a chunk that does not finish a prompt.


@dataclass
class Schedule:
    """What the scheduler has decided for a round."""

    new_pages: list[list[tuple[int, int, int]]]  # For each pool: slot, table index and page.
    admitted: list[Slot]
    entries: list[BatchEntry]
    snapshots: list[tuple[int, int]]  # Slots to copy after the round, and the rows to copy them to.
    rows: int  # The most rows that the pass has.
    draft_rows: int  # The rows that are kept for drafts. The device divides them between the slots.
    prompt_rows: int
    # Whether all the running samples came at once, with none behind them. Their caller waits for the last.
    together: bool = False


def _priority(sample: Sample) -> int:
    """A lower number is more urgent. Under the fcfs policy, every request has 0."""
    return sample.request.priority


class Scheduler:
    """Keeps the waiting and the running samples, and the pages that they hold."""

    def __init__(self, layout: Layout, prefix_caching: bool) -> None:
        self._layout, self._prefix_caching = layout, prefix_caching
        self.pools = [PagePool(pool.pages, pool.group.window) for pool in layout.pools]
        # These pools limit a prefix hit. A drafter that may lag takes what it finds, and limits nothing.
        self._resuming = [
            pool
            for pool, spec in zip(self.pools, layout.pools, strict=True)
            if not (spec.cache and layout.policy.lags)
        ]
        self._snapshots = Snapshots(range(layout.num_slots, layout.num_slots + layout.num_snapshots))
        self._has_windows = any(pool.window for pool in self.pools)
        # Both are in order of priority, and then oldest first.
        self.waiting: deque[Sample] = deque()
        self.running: dict[Sample, Slot] = {}
        self._free_slots = list(range(layout.num_slots))[::-1]
        self.num_preemptions = 0
        self._came_at_once = True  # It is false from a late arrival until the engine is next idle.

    def add(self, sample: Sample) -> None:
        self._came_at_once = not self.running
        bisect.insort_right(self.waiting, sample, key=_priority)

    def schedule(self, may_preempt: bool, draft_rows: int) -> Schedule | None:
        """Schedule the next round: first the slots that decode, then up to `draft_rows` drafts, then prompts.

        It returns None if nothing can run until the round in flight has been read.
        """
        layout, preemptions = self._layout, self.num_preemptions
        decoding = self._reserve_for_decoding(may_preempt)
        if decoding is None:
            return None
        entries = [BatchEntry(slot, slot.drafts + 1, slot.drafts + 1) for slot in decoding]
        admitted: list[Slot] = []
        # One row of logits is set aside for each slot, since a prompt may end in this round.
        spare_logits = layout.max_logit_rows - layout.num_slots
        draft_rows = min(draft_rows, sum(slot.drafts for slot in decoding), spare_logits)
        budget = for_prompts = layout.max_tokens - len(decoding) - draft_rows
        spare_logits -= draft_rows

        prefilling = deque(slot for slot in self.running.values() if slot.num_unscheduled)
        for_short = budget // 2  # The rows for prompts that overtake a much longer one.
        while budget:
            may_admit = self.num_preemptions == preemptions
            if for_short and (slot := self._take_short(prefilling, for_short, budget, may_admit, admitted)):
                most = for_short
            elif prefilling:
                slot, most, for_short = prefilling.popleft(), budget, 0
            elif may_admit and self.waiting and (slot := self._admit(self.waiting[0], budget)):
                admitted.append(slot)
                most, for_short = budget, 0
            else:
                break
            rows = min(slot.num_unscheduled, most, *(stop - slot.num_scheduled for stop in slot.stops))
            if slot.scores_prompt:
                rows = min(rows, 1 + spare_logits)
                spare_logits -= rows - 1
            if self._has_windows and not self._grow(slot, 1 + rows - slot.num_unscheduled):
                if for_short:
                    continue
                if entries or not may_preempt:
                    break
                self._preempt()
                prefilling = deque(slot for slot in self.running.values() if slot.num_unscheduled)
                continue
            slot.num_unscheduled -= rows
            budget, for_short = budget - rows, max(for_short - rows, 0)
            entries.append(BatchEntry(slot, rows, int(slot.num_unscheduled == 0)))
        if not entries:
            return None
        for slot, _, max_gain in entries:
            slot.in_flight += max_gain
        sizes = (
            layout.max_tokens - budget,
            draft_rows,
            for_prompts - budget,
            self._came_at_once and not self.waiting,
        )
        return Schedule(self._map_pages(entries), admitted, entries, self._take_snapshots(entries), *sizes)

    def withdraw(self, slot: Slot, schedule: Schedule) -> None:
        """Take a slot that has been removed out of a round that has not been launched yet."""
        schedule.entries = [entry for entry in schedule.entries if entry.slot is not slot]
        if any(index == slot.index for index, _ in schedule.snapshots):  # That row would get a wrong state.
            self._snapshots.clear()

    def publish(self, slot: Slot, committed: list[int]) -> None:
        """Add a slot's committed pages to the prefix cache, and free the pages behind its windows."""
        slot.num_cached, policy = committed, self._layout.policy
        # After a gap, the rows of the drafter's cache are not at their tokens' positions.
        has_gap = policy.lags and not policy.catches_up and committed[1] < committed[0]
        self._extend_digests(slot.sample)
        for spec, pool, table in zip(self._layout.pools, self.pools, slot.tables, strict=True):
            if table and not (spec.cache and has_gap):
                pool.publish(table, slot.sample.digests, min(committed[spec.cache], len(slot.sample.tokens)))

    def remove(self, sample: Sample) -> None:
        """Free a sample's slot and pages. Later rounds may use them at once, as the device runs in order."""
        slot = self.running.pop(sample, None)
        if slot is None:
            with suppress(ValueError):  # It may fail as it is being aborted.
                self.waiting.remove(sample)
            return
        self._free_slots.append(slot.index)
        for pool, table in zip(self.pools, slot.tables, strict=True):
            if table:
                pool.release(table)

    def count_hits(self, digests: list[bytes], pools: list[PagePool] | None = None) -> int:
        """Return the length, in pages, of the longest prefix from which every pool can resume."""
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

    def _positions_needed(self, sample: Sample, max_gain: int) -> list[int]:
        """Return the positions that each pool must hold for `max_gain` more tokens and their drafts."""
        tokens = min(len(sample.tokens) + max_gain + sample.request.max_drafts, sample.request.max_length)
        return [min(tokens, spec.max_len) for spec in self._layout.pools]

    def _grow(self, slot: Slot, max_gain: int) -> bool:
        needs = zip(self.pools, slot.tables, self._positions_needed(slot.sample, max_gain), strict=True)
        return all(pool.grow(table, tokens) for pool, table, tokens in needs if table)

    def _preempt(self) -> None:
        """Send the youngest of the least urgent running samples back to the queue, to be computed again."""
        last = next(reversed(self.running))
        self.remove(last)
        bisect.insort_left(self.waiting, last, key=_priority)
        self.num_preemptions += 1

    def _reserve_for_decoding(self, may_preempt: bool) -> list[Slot] | None:
        """Give the decoding slots their pages. Return None if that needs a preemption that has to wait."""
        ready = []
        for sample, slot in list(self.running.items()):
            ends_in_flight = len(sample.tokens) + (slot.in_flight > 0) >= sample.request.max_length
            if slot.num_unscheduled or ends_in_flight:
                continue
            while sample in self.running and not self._grow(slot, slot.in_flight + slot.max_drafts + 1):
                if not may_preempt:
                    return None
                self._preempt()
            if sample in self.running:
                ready.append(slot)
        return ready

    def _take_short(
        self, prefilling: deque[Slot], most: int, budget: int, may_admit: bool, admitted: list[Slot]
    ) -> Slot | None:
        """Find a prompt that may overtake the oldest, because it has far fewer tokens left.

        Nothing overtakes a prompt that ends in this round. A prompt that shares the oldest one's prefix has
        about as much left, so it waits and then gets a prefix hit. No prompt overtakes a more urgent one.
        """
        if not prefilling or prefilling[0].num_unscheduled <= budget:
            return None
        limit, priority = prefilling[0].num_unscheduled // _SHORT, _priority(prefilling[0].sample)
        peers = (slot for slot in prefilling if _priority(slot.sample) == priority)
        if slot := next((slot for slot in peers if slot.num_unscheduled <= limit), None):
            prefilling.remove(slot)
            return slot
        searched = _LOOK_AHEAD if may_admit and self._free_slots else 0
        for sample in list(itertools.islice(self.waiting, searched)):
            if _priority(sample) > min(priority, _priority(self.waiting[0])):
                break
            left = len(sample.tokens) - PAGE_SIZE * self.count_hits(self._reusable(sample))
            if left <= limit and (slot := self._admit(sample, most)):
                admitted.append(slot)
                return slot
        return None

    def _extend_digests(self, sample: Sample) -> None:
        if self._prefix_caching:
            extend_digests(sample.digests, sample.tokens, self._layout.lookahead, sample.request.salt)

    def _reusable(self, sample: Sample) -> list[bytes]:
        """Return the digests of the pages that the prefix cache may supply.

        The last token is always computed, because its logits give the first output.
        """
        self._extend_digests(sample)
        return [] if sample.owes_prompt_logprobs else sample.digests[: (len(sample.tokens) - 1) // PAGE_SIZE]

    def _admit(self, sample: Sample, budget: int) -> Slot | None:
        """Give a waiting sample a slot, or return None if there is no room.

        It gets the pages for its whole prompt, but in a sliding window only those for its first `budget`
        rows.
        """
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
        sizes = zip(
            self.pools,
            self._positions_needed(sample, 1),
            self._positions_needed(sample, 1 + min(cached + budget - length, 0)),
            strict=True,
        )
        needs = {pool: chunk if pool.window else whole for pool, whole, chunk in sizes if pool in used}
        if not all(pool.can_start(starts[pool], tokens) for pool, tokens in needs.items()):
            return None

        tables = [pool.start(starts[pool], needs[pool]) if pool in needs else None for pool in self.pools]
        slot = Slot(
            sample,
            self._free_slots.pop(),
            tables,
            [cached, len(drafters) * PAGE_SIZE][: len(layout.caches)],
            length - cached,
            sample.owes_prompt_logprobs,
        )
        if layout.num_snapshots:
            slot.snapshot = self._snapshots.find(hits[-1]) if hits else None
            # Snapshots are taken where the prompt parts from earlier ones, and at least two tokens before
            # its end, because a draft model would take a lone last token into its state too.
            last = min((length - 2) // PAGE_SIZE, len(digests))
            slot.stops = sorted(
                {count * PAGE_SIZE for count in (min(stored, last), last) if count > len(hits)}
            )
        if sample is first and length == len(request.prompt):
            request.num_cached_tokens = cached
        if slot.scores_prompt:
            del request.prompt_logprobs[1:]  # After a preemption it scores from the start again.
        self.waiting.remove(sample)
        self.running = dict(
            sorted([*self.running.items(), (sample, slot)], key=lambda item: _priority(item[0]))
        )
        return slot

    def _take_snapshots(self, entries: list[BatchEntry]) -> list[tuple[int, int]]:
        stopped = [slot for slot, _, _ in entries if slot.stops and slot.stops[0] == slot.num_scheduled]
        return [
            (slot.index, self._snapshots.add(slot.sample.digests[slot.stops.pop(0) // PAGE_SIZE - 1]))
            for slot in stopped
        ]

    def _map_pages(self, entries: list[BatchEntry]) -> list[list[tuple[int, int, int]]]:
        """Return the pages that the device's tables do not have yet."""
        new: list[list[tuple[int, int, int]]] = [[] for _ in self.pools]
        for slot, _, _ in entries:
            for pages, table in zip(new, slot.tables, strict=True):
                while table and table.mapped < len(table.pages):
                    pages.append((slot.index, table.mapped, table.pages[table.mapped]))
                    table.mapped += 1
        return new
