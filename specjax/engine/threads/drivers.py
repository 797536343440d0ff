"""Drivers, which step engines on behalf of callers that wait for a result.

Both drivers have the same methods. `submit` and `abort` pass requests on, `wait` returns once a condition
holds, and `on_each` runs a function on every engine between two of its steps. `threaded` returns a driver
whose engines step by themselves, as callers on an event loop need.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Sequence

from specjax.engine.engine import Engine
from specjax.engine.requests.request import Request
from specjax.engine.threads.outbox import Outbox
from specjax.engine.threads.replicas import Replicas


class Inline:
    """The driver for a single engine. It starts without a thread: whichever caller waits steps the engine.

    An event loop cannot wait in that way. So `threaded` hands the engine to a thread for good, together with
    its running requests, and from then on every method passes its work to that driver.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.RLock()
        self._handing_over = False
        self._successor: Threaded | None = None

    def threaded(self) -> Threaded:
        self._handing_over = True  # Otherwise a caller that steps could keep the lock until it is done.
        with self._lock:
            self._successor = self._successor or Threaded([self._engine])
            return self._successor

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            if not self._successor:
                for request in requests:
                    self._engine.submit(request)
                return
        self._successor.submit(requests)

    def abort(self, request: Request) -> None:
        (self._successor or self._engine).abort(request)

    def wait(self, done: Callable[[], bool]) -> None:
        while not done():
            if self._handing_over:
                return self.threaded().wait(done)
            with self._lock:
                if not done() and not self._handing_over:
                    self._engine.step()

    def on_each(self, action: Callable[[Engine], None]) -> None:
        with self._lock:
            if not self._successor:
                return action(self._engine)
        self._successor.on_each(action)


class Threaded:
    """The driver that runs each replica on its own thread, so that none waits for another.

    An exception in an engine is logged, and reaches the callers through the requests that it ended.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        # The threads must not refer to `self`, or it would never be collected and they would never end.
        self._stepped = stepped = threading.Condition()
        self.outbox = outbox = Outbox()

        def notify() -> None:
            with stepped:
                outbox.flush()
                stepped.notify_all()

        def report(error: BaseException) -> None:
            logging.getLogger("specjax").error("A replica failed and aborted its requests: %r", error)

        self._replicas = Replicas(engines, notify, report)
        # A single engine may come with running requests, of which the router has no record.
        self.abort = self._replicas.workers[0].abort if len(engines) == 1 else self._replicas.abort
        weakref.finalize(self, self._replicas.stop)

    def threaded(self) -> Threaded:
        return self

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._replicas.submit(request)

    def wait(self, done: Callable[[], bool]) -> None:
        with self._stepped:
            self._stepped.wait_for(done)

    def on_each(self, action: Callable[[Engine], None]) -> None:
        self._replicas.on_each(action)
