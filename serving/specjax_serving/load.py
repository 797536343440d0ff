"""A load generator, which sends requests to a running server and times the replies.

It speaks `specjax.v1` over gRPC, and the OpenAI API of any server over HTTP. `specjax bench --endpoint` uses
it.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import random
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import aiohttp
import grpc
import numpy as np

from specjax.errors import InputError
from specjax.progress import progress_bar
from specjax.replies.tools import Chat
from specjax_serving.client import bearer, build_request, open_channel
from specjax_serving.v1 import inference_pb2 as pb
from specjax_serving.v1.inference_pb2_grpc import InferenceStub

_CONNECT_SECONDS, _SILENCE_SECONDS = 10, 600


class Endpoint(NamedTuple):
    """A server to send requests to. The scheme of `url` selects the protocol."""

    url: str
    model: str | None = None  # None selects the first model that the server lists.
    api_key: str | None = None
    ca_certs: Path | None = None


class Served(NamedTuple):
    """The first model that a server lists: its name, and the Hugging Face id or folder that it came from."""

    name: str
    path: str


class Job(NamedTuple):
    """One request to send."""

    prompt: Any  # Text, token ids, messages or a `Chat`.
    sampling: Mapping[str, Any]
    raw: bool = False
    template_options: Mapping[str, Any] | None = None

    def unpacked(self) -> tuple[Any, dict[str, Any]]:
        """Return the prompt as text, token ids or messages, and the request's other fields."""
        if isinstance(self.prompt, Chat):
            return self.prompt.messages, {"tools": self.prompt.tools, **self.sampling}
        return self.prompt, dict(self.sampling)


@dataclass
class Timing:
    """What was observed of one request. `arrivals` has the time at which each streamed chunk came."""

    start: float
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    drafts: int = 0
    accepted: int = 0
    error: str | None = None
    prompt_tokens: int = 0


class Refused(Exception):
    """An HTTP server answered with an error. The message quotes the answer."""


class Sender(Protocol):
    """A connection in one protocol. `model` asks what is served, and `send` fills in a `Timing`."""

    async def model(self) -> Served: ...

    async def send(self, model: str, job: Job, timing: Timing) -> None: ...


class _Grpc:
    """A `Sender` for `specjax.v1`."""

    def __init__(self, channel: Any, api_key: str | None) -> None:
        self._stub, self._metadata = InferenceStub(channel), bearer(api_key)

    async def model(self) -> Served:
        request = pb.GetStatisticsRequest()
        reply = await self._stub.GetStatistics(request, metadata=self._metadata, timeout=_CONNECT_SECONDS)
        return Served(reply.model, reply.model_path or reply.model)

    async def send(self, model: str, job: Job, timing: Timing) -> None:
        prompt, fields = job.unpacked()
        request = build_request(
            prompt, raw=job.raw, chat_template_kwargs=job.template_options, model=model, **fields
        )
        async for response in self._stub.GenerateStream(request, metadata=self._metadata):
            timing.arrivals.append(time.perf_counter())
            timing.tokens += response.usage.output_tokens
            timing.prompt_tokens += response.usage.prompt_tokens
            for output in response.outputs:
                timing.drafts += output.speculation.num_drafts
                timing.accepted += output.speculation.num_accepted_tokens


class _Http:
    """A `Sender` for the OpenAI API."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._base = session, url.rstrip("/").removesuffix("/v1") + "/v1"

    async def model(self) -> Served:
        async with self._session.get(f"{self._base}/models") as response:
            await self._check(response)
            card = (await response.json())["data"][0]
            return Served(card["id"], card.get("root") or card["id"])

    async def send(self, model: str, job: Job, timing: Timing) -> None:
        prompt, fields = job.unpacked()
        body = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **fields}
        if job.raw if isinstance(prompt, str) else isinstance(prompt[0], int):
            route, body["prompt"] = "completions", prompt
        else:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            route, body["messages"] = "chat/completions", turns
            body |= {"chat_template_kwargs": job.template_options} if job.template_options else {}
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else {}
        async with self._session.post(f"{self._base}/{route}", json=body) as response:
            await self._check(response)
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    self._note(json.loads(line[5:]), timing)

    @staticmethod
    async def _check(response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            raise Refused(f"{response.status} {(await response.text())[:300]}")

    @staticmethod
    def _note(event: dict[str, Any], timing: Timing) -> None:
        """Record one server-sent event. A chunk that has only the role does not count as output."""
        if "error" in event:
            raise Refused(json.dumps(event["error"])[:300])
        for choice in event.get("choices") or []:
            output = {key: value for key, value in choice.get("delta", {}).items() if key != "role"}
            if choice.get("text") or any(output.values()) or choice.get("finish_reason"):
                timing.arrivals.append(time.perf_counter())
        usage = event.get("usage") or {}
        timing.tokens = usage.get("completion_tokens", timing.tokens)
        timing.prompt_tokens = usage.get("prompt_tokens", timing.prompt_tokens)
        if figures := (event.get("metrics") or {}).get("speculative_decoding"):
            timing.drafts, timing.accepted = figures["num_spec_steps"], figures["num_accepted_draft_tokens"]


# The errors of a refusal, of the network, and of a reply that is not in the expected form.
_FAILURES = Refused, grpc.RpcError, aiohttp.ClientError, OSError, ValueError, LookupError, TypeError


def _describe(error: Exception) -> str:
    if isinstance(error, grpc.RpcError):
        return f"{error.code().name} {error.details()}"
    return " ".join(str(error).split())[:400] or type(error).__name__


@asynccontextmanager
async def _connect(endpoint: Endpoint) -> AsyncIterator[Sender]:
    scheme = endpoint.url.partition("://")[0]
    if scheme in ("grpc", "grpcs"):
        async with open_channel(grpc.aio, endpoint.url, endpoint.ca_certs) as channel:
            yield _Grpc(channel, endpoint.api_key)
    elif scheme in ("http", "https"):
        # Some servers close a connection after a stream without saying so.
        connector = aiohttp.TCPConnector(
            limit=0, force_close=True, ssl=ssl.create_default_context(cafile=endpoint.ca_certs)
        )
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
        async with aiohttp.ClientSession(
            connector=connector, headers=bearer(endpoint.api_key), timeout=timeout
        ) as session:
            yield _Http(session, endpoint.url)
    else:
        raise InputError(
            f"--endpoint must start with http://, https://, grpc:// or grpcs://, not {endpoint.url!r}."
        )


async def _listed_model(sender: Sender, endpoint: Endpoint) -> Served:
    try:
        return await sender.model()
    except _FAILURES as error:
        raise InputError(
            f"Cannot use {endpoint.url}: {_describe(error)}. Check the address, its protocol and the key."
        ) from None


async def served_model(endpoint: Endpoint) -> Served:
    """Ask a server for its model."""
    async with _connect(endpoint) as sender:
        return await _listed_model(sender, endpoint)


@dataclass(frozen=True)
class Latency:
    """The median and the 99th percentile of some durations, in milliseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Latency | None:
        return cls(*(1e3 * np.percentile(seconds, [50, 99])).tolist()) if seconds else None


@dataclass(frozen=True)
class Result:
    """The summary of one run. The token counts and latencies cover only the requests that succeeded."""

    requests: int
    failures: int
    first_failure: str | None
    seconds: float
    prompt_tokens: int
    output_tokens: int
    tokens_per_second: float
    time_to_first_token_ms: Latency | None
    time_per_output_token_ms: Latency | None
    longest_gap_ms: float
    mean_accepted_length: float | None

    @classmethod
    def of(cls, timings: Sequence[Timing], seconds: float) -> Result:
        good, errors = [t for t in timings if not t.error], [t.error for t in timings if t.error]
        tokens, drafts = sum(t.tokens for t in good), sum(t.drafts for t in good)
        return cls(
            len(timings),
            len(errors),
            next(iter(errors), None),
            seconds,
            sum(t.prompt_tokens for t in good),
            tokens,
            tokens / seconds,
            Latency.of([t.arrivals[0] - t.start for t in good]),
            Latency.of([(t.arrivals[-1] - t.arrivals[0]) / (t.tokens - 1) for t in good if t.tokens > 1]),
            1e3 * max((b - a for t in good for a, b in itertools.pairwise(t.arrivals)), default=0),
            1 + sum(t.accepted for t in good) / drafts if drafts else None,
        )


async def run_load(
    endpoint: Endpoint, jobs: Sequence[Job], concurrency: int | None, rate: float | None = None
) -> tuple[list[Timing], float]:
    """Send all the jobs, and return the timing of each and the seconds that the whole run took.

    At most `concurrency` requests are open at once. With a `rate`, in requests a second, they arrive as a
    Poisson process. Without one, each is sent as soon as there is room.
    """
    async with _connect(endpoint) as sender:
        listed = await _listed_model(sender, endpoint)
        permits, rng = asyncio.Semaphore(concurrency or len(jobs)), random.Random(0)

        async def one(job: Job, delay: float) -> Timing:
            await asyncio.sleep(delay)
            arrived = time.perf_counter()
            async with permits:
                # At a given rate, the time spent waiting for room counts as latency.
                timing = Timing(arrived if rate else time.perf_counter())
                try:
                    await sender.send(endpoint.model or listed.name, job, timing)
                    if not (timing.tokens and timing.arrivals):
                        timing.error = "The reply ended without its usage."
                except _FAILURES as error:
                    timing.error = _describe(error)
            advance(1)
            return timing

        delays = itertools.accumulate((rng.expovariate(rate) if rate else 0 for _ in jobs[1:]), initial=0.0)
        with progress_bar("Loading the server", len(jobs)) as advance:
            start = time.perf_counter()
            timings = await asyncio.gather(*map(one, jobs, delays))
            return timings, time.perf_counter() - start
