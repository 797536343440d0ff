"""Drivers, which step engines on behalf of callers that block until they have a result.

Both drivers have the same methods. `submit` and `abort` pass requests on, `wait` returns once a condition
holds, and `on_each` runs a function on every engine between two of its steps.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from specjax.engine.engine import Engine
from specjax.engine.requests.request import Request
from specjax.engine.threads.replicas import Replicas


class Inline:
    """The driver for a single engine. It has no thread: whichever caller is waiting steps the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.RLock()
        self.abort = engine.abort

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            for request in requests:
                self._engine.submit(request)

    def wait(self, done: Callable[[], bool]) -> None:
        while not done():
            with self._lock:
                if not done():
                    self._engine.step()

    def on_each(self, action: Callable[[Engine], None]) -> None:
        with self._lock:
            action(self._engine)


class Threaded:
    """The driver for several replicas, each on its own thread so that none waits for another.

    An exception in an engine is logged, and reaches the callers through the requests that it ended.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        # The threads must not refer to `self`, or it would never be collected and they would never end.
        self._stepped = stepped = threading.Condition()

        def notify() -> None:
            with stepped:
                stepped.notify_all()

        def report(error: BaseException) -> None:
            logging.getLogger("specjax").error("A replica failed and aborted its requests: %r", error)

        self._replicas = Replicas(engines, notify, report)
        self.abort = self._replicas.abort
        weakref.finalize(self, self._replicas.stop)

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._replicas.submit(request)

    def wait(self, done: Callable[[], bool]) -> None:
        with self._stepped:
            self._stepped.wait_for(done)

    def on_each(self, action: Callable[[Engine], None]) -> None:
        def run(engine: Engine, result: Future[None]) -> None:
            try:
                action(engine)
                result.set_result(None)
            except Exception as error:
                result.set_exception(error)

        # The replicas take turns, so that the later ones find the compilation cache filled.
        for worker in self._replicas.workers:
            result: Future[None] = Future()
            worker.call(functools.partial(run, worker.engine, result))
            result.result()
