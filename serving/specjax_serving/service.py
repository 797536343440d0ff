"""The core of the server, which both protocols call: admission, the engines' threads, and health."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from specjax.engine import Replicas
from specjax.errors import SpecjaxError
from specjax.learning.background import learn_in_background
from specjax.outputs import Delta
from specjax_serving.errors import Failure, Invalid, Unavailable, as_failure, log
from specjax_serving.generation import Generation
from specjax_serving.metrics import Metrics
from specjax_serving.model import Model, Query
from specjax_serving.settings import ServerConfig

Result = TypeVar("Result")

_FAULT = "The engine failed during this request. Send it again."


class Service:
    """Admits queries, submits them to the replicas, and passes their output to the event loop.

    It exists before the model is loaded, so that the ports can answer from the start. It refuses queries
    until `start` gives it the model.
    """

    replicas: Replicas

    def __init__(self, config: ServerConfig) -> None:
        self.config, self.metrics, self.started = config, Metrics(), time.time()
        # Why the server takes no requests, or None while it does.
        self.not_ready: str | None = "The server is loading its model."
        # This is set when the last replica is out of service.
        self.faulted = asyncio.Event()
        self._model: Model | None = None
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(4, "specjax-text")
        # Grammars have their own threads, so that a slow one delays only other requests with grammars.
        self._compilers = ThreadPoolExecutor(2, "specjax-grammar")
        self._open: set[Generation] = set()
        self._disabled: set[int] = set()  # The ranks of the replicas that are out of service.
        self._num_samples = 0  # The number of samples in the open generations.
        # Deltas that the engines' threads have produced, and the event loop has not yet taken.
        self._undelivered: deque[tuple[Generation, Delta]] = deque()

    @property
    def model(self) -> Model:
        """The loaded model. While it is still loading, this raises `Unavailable`."""
        if self._model is None:
            raise Unavailable(f"{self.not_ready} Try again shortly.")
        return self._model

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def num_open(self) -> int:
        """The number of queries that are running or waiting."""
        return len(self._open)

    def start(self, model: Model) -> None:
        """Start a thread for each of the model's engines, and begin to take requests."""
        self._model = model
        self.replicas = Replicas(model.engines, self._after_step, self._on_fault)
        slots = len(model.engines) * model.loaded.layout.num_slots
        self._capacity = self.config.max_num_queued_reqs or max(1024, 4 * slots)
        self.metrics.watch(model.names[0], self.replicas.workers, model.learner)
        self.not_ready = None

    def start_learning(self) -> None:
        """Have the drafter learn in the background, if it has a `learn_dir`."""
        if learner := self.model.learner:
            on_each = functools.partial(self.replicas.on_each, skip_broken=True)
            learn_in_background(learner, on_each, is_busy=lambda: not self.idle)

    def stop_learning(self) -> None:
        """End any attempt to learn, and write the answers that have been captured."""
        if self._model and self._model.learner:
            self._model.learner.close()

    async def in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        """Run work whose time grows with the request off the event loop, where it would delay all streams."""
        return await self._loop.run_in_executor(self._pool, work, *args)

    @asynccontextmanager
    async def generate(self, query: Query) -> AsyncIterator[Generation]:
        """Admit and submit a query, and yield its `Generation`.

        Leaving the block, for any reason, aborts whatever the query still has running in the engine.
        """
        generation = self._admit(query)

        def listener(prompt: int) -> Callable[[Delta], None]:
            first = prompt * generation.params.n
            return lambda delta: self._undelivered.append(
                (generation, dataclasses.replace(delta, index=first + delta.index, draft_spans=[]))
            )

        try:
            pool = self._compilers if query.tools or generation.params.structured_outputs else self._pool
            generation.requests = await self._loop.run_in_executor(
                pool, self.model.prepare, query, generation.params, listener
            )
            generation.check()
            generation.on_abort = self.replicas.abort
            generation.ranks = [self.replicas.submit(request, query.rank) for request in generation.requests]
            yield generation
        finally:
            generation.abort()
            self._open.remove(generation)
            self._num_samples -= generation.size

    def reset_prefix_cache(self) -> None:
        """Have every replica forget its earlier requests, before it takes any later one."""
        for engine, worker in zip(self.model.engines, self.replicas.workers, strict=True):
            worker.call(engine.reset_prefix_cache)

    def fail_all(self, failure: Failure) -> None:
        for generation in self._open:
            generation.fail(failure)

    def disable_replica(self, rank: int, reason: str) -> None:
        """Take a broken or hung replica out of service, and fail its requests.

        If it was the last replica, the server stops.
        """
        self.replicas.workers[rank].broken = True
        if rank in self._disabled:
            return
        self._disabled.add(rank)
        log.error("Replica %d is out of service. %s", rank, reason)
        if len(self._disabled) < len(self.replicas.workers):
            for generation in (generation for generation in self._open if rank in generation.ranks):
                generation.fail(Failure(_FAULT))
        else:
            self.not_ready = "The engine has failed, and the server is stopping."
            self.fail_all(Failure(self.not_ready))
            self.faulted.set()

    def disable_hung_replicas(self) -> None:
        for rank, worker in enumerate(self.replicas.workers):
            if worker.seconds_in_step > (limit := self.config.engine_timeout):
                self.disable_replica(rank, f"A step has run for more than --engine-timeout, {limit:g} s.")

    def _admit(self, query: Query) -> Generation:
        """Check a query, and reserve room in the queue for its samples."""
        if self.not_ready:
            raise Unavailable(f"{self.not_ready} Try again shortly.")
        self.model.check_name(query.model)
        if query.rank is not None and not 0 <= query.rank < (count := len(self.model.engines)):
            raise Invalid(f"data_parallel_rank must be from 0 to {count - 1}.", "data_parallel_rank")
        if query.rank in self._disabled:
            raise Unavailable(f"Replica {query.rank} has failed. Leave data_parallel_rank out.")
        params = self.model.sampling_params(query)
        generation = Generation(params, len(query.prompts), query.stream, query.stream_interval)
        if generation.size > self._capacity:
            raise Invalid(
                f"This server holds at most {self._capacity} samples. Lower n, or split the prompts.", "n"
            )
        if self._num_samples + generation.size > self._capacity:
            self.metrics.refusals.inc()
            raise Unavailable(f"The queue is full, with {self._num_samples} requests. Try again shortly.")
        self._open.add(generation)
        self._num_samples += generation.size
        return generation

    def _after_step(self) -> None:
        """Wake the event loop if a step has produced output. This runs on an engine's thread."""
        if self._undelivered:
            self._from_engine(self._deliver)

    def _on_fault(self, error: BaseException) -> None:
        """Log an engine's error, and disable any replica that did not recover. This runs on its thread."""
        log.error("An engine failed, and so did its requests.", exc_info=error)
        for rank, worker in enumerate(self.replicas.workers):
            if worker.broken:
                self._from_engine(self.disable_replica, rank, "It failed again when it was tried.")

    def _from_engine(self, callback: Callable[..., None], *args: Any) -> None:
        """Schedule a callback on the event loop from an engine's thread."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    def _deliver(self) -> None:
        """Pass the waiting deltas to their generations and to the metrics."""
        now = time.monotonic()
        for _ in range(len(self._undelivered)):
            generation, delta = self._undelivered.popleft()
            if delta.completion and (error := generation.sample_of(delta.index).error):
                generation.fail(as_failure(error) if isinstance(error, SpecjaxError) else Failure(_FAULT))
            self.metrics.record(generation, delta, now)
            generation.put(delta)
