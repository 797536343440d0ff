"""`Worker`, which runs an engine on a thread of its own."""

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
    """How busy an engine is: its running and waiting samples, and the use of its KV cache."""

    running: int
    waiting: int
    used_pages: int
    pages: int

    @classmethod
    def of(cls, engine: Engine) -> Load:
        scheduler, pages = engine.scheduler, engine.layout.num_pages
        # The use of the fullest pool, scaled to `pages`.
        used = max(pages - pages * pool.free // pool.size for pool in scheduler.pools)
        return cls(len(scheduler.running), len(scheduler.waiting), used, pages)


class Worker:
    """A thread that steps one engine for as long as the engine has work.

    Any thread may call the methods. The callbacks `after_step` and `on_fault` run on the worker's thread.

    An exception in a step fails the engine's requests. The worker then checks that the engine can still
    generate a token, and sets `broken` if it cannot.
    """

    def __init__(
        self, engine: Engine, after_step: Callable[[], None], on_fault: Callable[[BaseException], None]
    ) -> None:
        self.engine, self._after_step, self._on_fault = engine, after_step, on_fault
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.broken = False
        self._step_began: float | None = None
        # These count samples. Their difference is the samples that are still in the queue of commands.
        self._submitted = self._received = 0
        self._thread = threading.Thread(target=self._run, name="specjax-engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> Load:
        load = Load.of(self.engine)
        return load._replace(waiting=load.waiting + self._submitted - self._received)

    @property
    def seconds_in_step(self) -> float:
        """How long the current step has been running, or 0 between steps."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def submit(self, request: Request) -> None:
        self._submitted += len(request.samples)
        self.call(functools.partial(self._receive, request))

    def abort(self, request: Request) -> None:
        self.call(functools.partial(self.engine.abort, request))

    def call(self, command: Callable[[], None]) -> None:
        """Have the worker's thread run `command` between two steps."""
        self._commands.put(command)

    def stop(self) -> None:
        """Tell the thread to stop, and wait up to five seconds for its current step to end.

        The wait is needed because Python aborts if it exits while a thread is inside XLA.
        """
        self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(5)

    def _receive(self, request: Request) -> None:
        self._received += len(request.samples)
        self.engine.submit(request)

    def _run(self) -> None:
        while True:
            try:
                if not self._run_commands():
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
            self.engine.check_health()
        except BaseException:
            self.broken = True
        self._on_fault(error)
        self._after_step()

    def _run_commands(self) -> bool:
        """Run the queued commands, waiting for one if the engine is idle. Return False when told to stop."""
        for _ in range(max(self._commands.qsize(), not self.engine.busy)):
            if (command := self._commands.get()) is None:
                return False
            command()
        return True
