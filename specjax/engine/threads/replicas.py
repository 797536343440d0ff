"""Engines that each run on their own thread and devices, and the choice between them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

from specjax.engine.engine import Engine
from specjax.engine.pages import extend_digests
from specjax.engine.requests.request import Request
from specjax.engine.threads.worker import Worker
from specjax.layers.cache_spec import pages_for

_LEAD = 4  # Requests by which a replica may be busier than the idlest, and still count as having room.


class Replicas:
    """Any thread may call it. A request that one engine has prepared may run on any."""

    def __init__(
        self,
        engines: Sequence[Engine],
        after_step: Callable[[], None],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self.workers = [Worker(engine, after_step, on_fault) for engine in engines]
        self._lock = threading.Lock()
        self._homes: weakref.WeakKeyDictionary[Request, Worker] = weakref.WeakKeyDictionary()

    def submit(self, request: Request, rank: int | None = None) -> int:
        """Returns the replica that has it."""
        with self._lock:
            rank = self._choose(request) if rank is None else rank
            self._homes[request] = self.workers[rank]
            self.workers[rank].submit(request)
        return rank

    def abort(self, request: Request) -> None:
        self._homes[request].abort(request)

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()

    def _choose(self, request: Request) -> int:
        """Of those with room, the one with the longest cached prefix; then the least busy.

        Without the limit on a lead, a shared system prompt would fill one replica while the rest stood idle.
        """
        if len(self.workers) == 1:
            return 0
        layout, loads = self.workers[0].engine.layout, [worker.load for worker in self.workers]
        busy = [load.running + load.waiting for load in loads]
        idlest = min(
            (n for n, worker in zip(busy, self.workers, strict=True) if not worker.broken), default=0
        )
        digests: list[bytes] = []
        extend_digests(digests, request.prompt, layout.lookahead)

        def merit(rank: int) -> tuple[bool, bool, int, int]:
            hits = self.workers[rank].engine.scheduler.count_hits(digests)
            has_slot = busy[rank] < min(layout.num_slots, idlest * 5 // 4 + _LEAD)
            has_room = (
                has_slot and pages_for(len(request.prompt) + 1) <= loads[rank].pages - loads[rank].used_pages
            )
            return not self.workers[rank].broken, has_room, hits * has_room, -busy[rank]

        return max(range(len(loads)), key=merit)
