"""An engine on a thread of its own."""

from __future__ import annotations

import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from specjax.engine.engine import Engine
from specjax.engine.requests.request import Request


class Load(NamedTuple):
    running: int
    waiting: int
    used_pages: int
    pages: int


class Worker:
    """Steps its engine while there is work. Any thread may call it; the callbacks run on its own.

    A fault fails the engine's requests. If it cannot generate a token after that, it is `broken`.
    """

    def __init__(
        self, engine: Engine, after_step: Callable[[], None], on_fault: Callable[[BaseException], None]
    ) -> None:
        self.engine, self._after_step, self._on_fault = engine, after_step, on_fault
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.broken = False
        self._step_began: float | None = None
        self._submitted = self._received = 0  # Samples. The difference is on its way to the engine.
        self._thread = threading.Thread(target=self._run, name="specjax-engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> Load:
        scheduler, pages = self.engine.scheduler, self.engine.layout.num_pages
        waiting = len(scheduler.waiting) + self._submitted - self._received
        used = max(pages - pages * pool.free // pool.size for pool in scheduler.pools)  # As the fullest pool.
        return Load(len(scheduler.running), waiting, used, pages)

    @property
    def seconds_in_step(self) -> float:
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def submit(self, request: Request) -> None:
        self._submitted += len(request.samples)
        self.call(functools.partial(self._receive, request))

    def abort(self, request: Request) -> None:
        self.call(functools.partial(self.engine.abort, request))

    def call(self, order: Callable[[], None]) -> None:
        """Run `order` between two steps."""
        self._orders.put(order)

    def stop(self) -> None:
        """Wait a little for the step under way: Python aborts if it exits while a thread is in XLA."""
        self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(5)

    def _receive(self, request: Request) -> None:
        self._received += len(request.samples)
        self.engine.submit(request)

    def _run(self) -> None:
        while True:
            try:
                if not self._take_orders():
                    return
                self._step_began = time.monotonic()
                self.engine.step()
                self._after_step()
            except BaseException as error:
                self._recover(error)
            finally:
                self._step_began = None

    def _recover(self, error: BaseException) -> None:
        try:
            self.engine.try_out()
        except BaseException:
            self.broken = True
        self._on_fault(error)
        self._after_step()

    def _take_orders(self) -> bool:
        """Wait for one if the engine is idle. False once it is told to stop."""
        for _ in range(max(self._orders.qsize(), not self.engine.busy)):
            if (order := self._orders.get()) is None:
                return False
            order()
        return True
