"""What both protocols call: admission, the engines' threads, and health."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from specjax.engine import Replicas
from specjax.errors import SpecjaxError
from specjax.outputs import Delta
from specjax_serving.errors import Failure, Invalid, Unavailable, as_failure, log
from specjax_serving.generation import Generation
from specjax_serving.metrics import Metrics
from specjax_serving.model import Model, Query
from specjax_serving.settings import ServerConfig

Result = TypeVar("Result")

_FAULT = "The engine failed during this request. Send it again."


class Service:
    """It answers from the start, and is unavailable until it has been given a model."""

    replicas: Replicas

    def __init__(self, config: ServerConfig) -> None:
        self.config, self.metrics, self.started = config, Metrics(), time.time()
        self.not_ready: str | None = "The server is loading its model."  # Why it takes no requests.
        self.faulted = asyncio.Event()
        self._model: Model | None = None
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(4, "specjax-text")
        self._compilers = ThreadPoolExecutor(2, "specjax-grammar")  # Slow ones hold up only their like.
        self._open: set[Generation] = set()
        self._disabled: set[int] = set()  # The replicas that are out of service.
        self._num_samples = 0  # Their samples.
        self._undelivered: deque[tuple[Generation, Delta]] = deque()  # From the engine's thread.

    @property
    def model(self) -> Model:
        if self._model is None:
            raise Unavailable(f"{self.not_ready} Try again shortly.")
        return self._model

    @property
    def idle(self) -> bool:
        return not self._open

    def start(self, model: Model) -> None:
        self._model = model
        self.replicas = Replicas(model.engines, self._after_step, self._on_fault)
        slots = len(model.engines) * model.loaded.layout.num_slots
        self._capacity = self.config.max_num_queued_reqs or max(1024, 4 * slots)
        self.metrics.watch(model.names[0], self.replicas.workers)
        self.not_ready = None

    async def in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        """For work that grows with a request, and would hold up the other streams."""
        return await self._loop.run_in_executor(self._pool, work, *args)

    @asynccontextmanager
    async def generate(self, query: Query) -> AsyncIterator[Generation]:
        """Leaving the block, for any reason, frees what the order holds in the engine."""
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

    def fail_all(self, failure: Failure) -> None:
        for generation in self._open:
            generation.fail(failure)

    def disable_replica(self, rank: int, reason: str) -> None:
        """A replica that is broken or hangs takes no more requests. Without the last, the server stops."""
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

    def _admit(self, query: Query) -> Generation:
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
        if self._undelivered:
            self._from_engine(self._deliver)

    def _on_fault(self, error: BaseException) -> None:
        log.error("An engine failed, and so did its requests.", exc_info=error)
        for rank, worker in enumerate(self.replicas.workers):
            if worker.broken:
                self._from_engine(self.disable_replica, rank, "It failed again when it was tried.")

    def _from_engine(self, callback: Callable[..., None], *args: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    def _deliver(self) -> None:
        now = time.monotonic()
        for _ in range(len(self._undelivered)):
            generation, delta = self._undelivered.popleft()
            if delta.completion and (error := generation.sample_of(delta.index).error):
                generation.fail(as_failure(error) if isinstance(error, SpecjaxError) else Failure(_FAULT))
            self.metrics.record(generation, delta, now)
            generation.put(delta)
