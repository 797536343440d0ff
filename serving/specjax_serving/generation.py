"""The output of a running query, buffered between the engine and the code that sends it to the client."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import time
from collections.abc import AsyncIterator, Callable, Sequence

from specjax.config import SamplingParams
from specjax.engine import Request, Sample
from specjax.outputs import Completion, Delta, Logprob, Logprobs, SpeculationStats, ToolCallDelta
from specjax_serving.errors import Failure

# The fields of a `Delta` that are concatenated when two deltas are joined, besides its ids and logprobs.
_JOINED = ("text", "reasoning", "content", "tool_calls", "tool_call_deltas")


class Generation:
    """A running query. The service puts deltas in, and the protocol's handler iterates over them.

    It is used only from the event loop. Its samples are numbered across all the prompts, so sample `j` of
    prompt `i` has the index `i * n + j`.

    The engine never waits for a reader. Unread output is joined into one delta for each sample, so a client
    that stops reading takes up no more memory than its reply.
    """

    def __init__(self, params: SamplingParams, prompts: int, stream: bool, interval: int = 1) -> None:
        self.params, self.size, self.arrival = params, prompts * params.n, time.monotonic()
        self.requests: list[Request] = []
        self.ranks: list[int] = []  # The replica that runs each request.
        self.output_tokens = 0  # The number of tokens in the deltas that have been read.
        # When each sample's first and latest tokens arrived, for the metrics.
        self.first_output: dict[int, float] = {}
        self.last_output: dict[int, float] = {}
        self.aborted = False
        # The service sets this when it submits the requests to the engine.
        self.on_abort: Callable[[Request], None] | None = None
        self._stream, self._interval = stream, interval
        self._begun: set[int] = set()
        self._failure: Failure | None = None
        self._unread: dict[int, Delta] = {}
        self._completions: dict[int, Completion] = {}
        self._changed = asyncio.Event()

    def request_of(self, index: int) -> Request:
        return self.requests[index // self.params.n]

    def sample_of(self, index: int) -> Sample:
        return self.request_of(index).samples[index % self.params.n]

    @property
    def finished(self) -> bool:
        """Whether the last delta of every sample has been read."""
        return len(self._completions) == self.size

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    @property
    def cached_tokens(self) -> int:
        return sum(request.num_cached_tokens for request in self.requests)

    @property
    def stats(self) -> SpeculationStats:
        """The acceptance counts of the samples whose last delta has been read."""
        return SpeculationStats.total(done.stats for done in self._completions.values())

    def put(self, delta: Delta) -> None:
        """Add a delta from the engine, joining it to the same sample's unread delta if there is one."""
        if earlier := self._unread.get(delta.index):
            earlier.token_ids.extend(delta.token_ids)
            if earlier.logprobs is not None:
                earlier.logprobs.extend(delta.logprobs or [])
            joined = {name: getattr(earlier, name) + getattr(delta, name) for name in _JOINED}
            delta = dataclasses.replace(earlier, completion=delta.completion, **joined)
        self._unread[delta.index] = delta
        if self._stream or delta.completion:
            self._changed.set()

    def abort(self) -> None:
        """Abort the engine's requests. The reader still gets the output so far, finished as `abort`."""
        if not self.aborted and self.on_abort:
            self.aborted = True
            for request in self.requests:
                if not request.finished:
                    self.on_abort(request)

    def fail(self, failure: Failure) -> None:
        """Abort the requests, and make the reader raise `failure`. Of several failures, the first counts."""
        self._failure = self._failure or failure
        self._changed.set()
        self.abort()

    def check(self) -> None:
        """Raise the generation's failure, if it has one."""
        if self._failure:
            raise self._failure

    async def __aiter__(self) -> AsyncIterator[Delta]:
        """Yield deltas until every sample has finished. Without streaming, each sample is one delta."""
        while not self.finished:
            self.check()
            index = next(filter(self._is_ready, self._unread), None)
            if index is None:
                self._changed.clear()
                await self._changed.wait()
                continue
            delta = self._unread.pop(index)
            self._begun.add(index)
            self.output_tokens += len(delta.token_ids)
            if delta.completion:
                self._completions[index] = delta.completion
            yield delta

    async def whole(self) -> list[Delta]:
        """Wait for a query that is not streamed, and return one delta for each sample, in order."""
        return sorted([delta async for delta in self], key=lambda delta: delta.index)

    def _is_ready(self, index: int) -> bool:
        """Whether the unread delta of a sample may be given to the reader."""
        # A reply may start with the prompt's logprobs. The prompt's first sample computes those, so any other
        # sample that is ahead of it must wait.
        scored = self.aborted or not self.request_of(index).samples[0].owes_prompt_logprobs
        delta = self._unread[index]
        is_due = index not in self._begun or len(delta.token_ids) >= self._interval
        return scored and ((self._stream and is_due) or delta.completion is not None)


def likeliest(position: Logprobs, count: int) -> list[tuple[int, Logprob]]:
    """Return the `count` likeliest tokens at a position, with their logprobs, likeliest first."""
    return sorted(position.items(), key=lambda entry: -entry[1].logprob)[:count]


def join_pieces(pieces: Sequence[ToolCallDelta]) -> list[ToolCallDelta]:
    """Join the pieces of each tool call into one."""
    joined = []
    for _, group in itertools.groupby(pieces, lambda piece: piece.index):
        own = list(group)
        joined.append(dataclasses.replace(own[0], arguments="".join(piece.arguments for piece in own)))
    return joined
