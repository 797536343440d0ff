"""Data parallelism: several engines, each on its own thread and devices, and the routing of requests."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from specjax.engine.engine import Engine
from specjax.engine.pages import extend_digests
from specjax.engine.requests.request import Request
from specjax.engine.threads.worker import Worker
from specjax.layers.cache_spec import pages_for

_SLACK = 4  # A replica is passed over once it has 25% more requests than the least busy one, plus this many.


class Replicas:
    """A router in front of one `Worker` for each engine. Any thread may call its methods.

    A request that one of the engines has prepared may run on any of them.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        after_step: Callable[[], None],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self.workers = [Worker(engine, after_step, on_fault) for engine in engines]
        self._lock = threading.Lock()
        self._worker_of: weakref.WeakKeyDictionary[Request, Worker] = weakref.WeakKeyDictionary()

    def submit(self, request: Request, rank: int | None = None) -> int:
        """Send a request to replica `rank`, or else to the best replica, and return the rank that got it."""
        with self._lock:
            rank = self._choose(request) if rank is None else rank
            self._worker_of[request] = self.workers[rank]
            self.workers[rank].submit(request)
        return rank

    def abort(self, request: Request) -> None:
        self._worker_of[request].abort(request)

    def on_each(self, action: Callable[[Engine], None], skip_broken: bool = False) -> None:
        """Run `action` on every engine between two of its steps, and wait for that."""

        def run(engine: Engine, result: Future[None]) -> None:
            try:
                action(engine)
                result.set_result(None)
            except Exception as error:
                result.set_exception(error)

        # The replicas take turns, so that the later ones find the compilation cache filled.
        for worker in (worker for worker in self.workers if not (skip_broken and worker.broken)):
            result: Future[None] = Future()
            worker.call(functools.partial(run, worker.engine, result))
            result.result()

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()

    def _choose(self, request: Request) -> int:
        """Return the rank of the replica that should run `request`.

        Among the replicas that have room, the longest cached prefix wins, and then the fewest requests. A
        replica has room if it has a free slot, has free pages for the prompt, and is not much busier than the
        least busy replica (see `_SLACK`). Without that last rule, a shared system prompt would fill one
        replica while the others stood idle. If no replica has room, the least busy one is chosen. A broken
        replica is chosen only if all are broken.
        """
        if len(self.workers) == 1:
            return 0
        layout, loads = self.workers[0].engine.layout, [worker.load for worker in self.workers]
        busy = [load.running + load.waiting for load in loads]
        fewest = min(
            (n for n, worker in zip(busy, self.workers, strict=True) if not worker.broken), default=0
        )
        digests: list[bytes] = []
        extend_digests(digests, request.prompt, layout.lookahead, request.salt)

        def preference(rank: int) -> tuple[bool, bool, int, int]:
            hits = self.workers[rank].engine.scheduler.count_hits(digests)
            has_slot = busy[rank] < min(layout.num_slots, fewest * 5 // 4 + _SLACK)
            has_room = (
                has_slot and pages_for(len(request.prompt) + 1) <= loads[rank].pages - loads[rank].used_pages
            )
            return not self.workers[rank].broken, has_room, hits * has_room, -busy[rank]

        return max(range(len(loads)), key=preference)
