"""Passing deltas from the engines' threads to asyncio queues."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from contextlib import suppress

from specjax.outputs import Delta

_Batch = list[tuple[asyncio.Queue[Delta], Delta]]


class Outbox:
    """Collects the deltas of a step, so that an event loop is woken once for all of its streams."""

    def __init__(self) -> None:
        self._pending: deque[tuple[asyncio.AbstractEventLoop, asyncio.Queue[Delta], Delta]] = deque()

    def post(self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Delta], delta: Delta) -> None:
        """Keep a delta for a queue of `loop`. Any thread may call this."""
        self._pending.append((loop, queue, delta))

    def flush(self) -> None:
        """Send the deltas to their loops. They stay in order if one thread at a time calls this."""
        batches: dict[asyncio.AbstractEventLoop, _Batch] = defaultdict(list)
        while self._pending:
            loop, queue, delta = self._pending.popleft()
            batches[loop].append((queue, delta))
        for loop, batch in batches.items():
            with suppress(RuntimeError):  # The loop has closed, so nothing waits for these deltas.
                loop.call_soon_threadsafe(_deliver, batch)


def _deliver(batch: _Batch) -> None:
    for queue, delta in batch:
        queue.put_nowait(delta)
