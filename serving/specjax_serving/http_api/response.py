"""Sending a generation over HTTP, as one JSON body or as server-sent events, and sending errors."""

from __future__ import annotations

import asyncio

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from specjax.outputs import Delta
from specjax_serving.errors import Failure, Unavailable, as_failure
from specjax_serving.generation import Generation
from specjax_serving.http_api import wire
from specjax_serving.http_api.agents.blocks import BlockReply
from specjax_serving.http_api.replies import Reply
from specjax_serving.model import Query
from specjax_serving.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would hold the events back.
]


def error_response(failure: Failure, format: wire.WireFormat = wire.CHAT) -> Response:
    """Return the response for a failure, with a body in the form of the client's API."""
    headers = {"Retry-After": "1"} if isinstance(failure, Unavailable) else None
    return JSONResponse(format.error(failure), failure.http_status, headers)


class GenerationResponse(Response):
    """A response that runs a query, from its admission to the last byte of its reply.

    The query is aborted if the client disconnects or stops reading. A failure becomes an HTTP status, or an
    error event if the stream has already begun.
    """

    def __init__(
        self, service: Service, query: Query, reply: Reply | BlockReply, format: wire.WireFormat = wire.CHAT
    ) -> None:
        super().__init__()
        self._service, self._query, self._reply, self._format = service, query, reply, format
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._service.config.stall_timeout):
                await send(message)

        try:
            try:
                async with self._service.generate(self._query) as generation:
                    watcher = asyncio.create_task(_abort_on_disconnect(receive, generation))
                    try:
                        await self._answer(generation, scope, receive, send_in_time)
                    finally:
                        watcher.cancel()
            except TimeoutError:
                raise
            except Exception as error:
                await self._fail(as_failure(error), scope, receive, send_in_time)
        except TimeoutError:
            return  # The client has stopped reading. uvicorn closes a connection whose reply is unfinished.

    async def _answer(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        if not self._query.stream:
            deltas = await generation.whole()
            content = await self._service.in_thread(lambda: wire.to_json(reply.whole(generation, deltas)))
            await Response(content, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = True
        async for delta in generation:
            # The first and last events of these replies repeat the request's tools, or all of the output.
            if isinstance(reply, BlockReply) and (generation.finished or not reply.begun):
                events = await self._service.in_thread(self._events, generation, delta)
            else:
                events = self._events(generation, delta)
            if generation.finished:
                await send({"type": "http.response.body", "body": events + self._format.end_of_stream})
            elif events:
                await send({"type": "http.response.body", "body": events, "more_body": True})

    def _events(self, generation: Generation, delta: Delta) -> bytes:
        return self._format.events(self._reply.chunks(generation, delta))

    async def _fail(self, failure: Failure, scope: Scope, receive: Receive, send: Send) -> None:
        format, reply = self._format, self._reply
        if not self._streaming:
            await error_response(failure, format)(scope, receive, send)
            return
        if isinstance(reply, BlockReply):
            events = await self._service.in_thread(lambda: format.events(reply.failed(failure)))
        else:
            events = format.events([format.error(failure)])
        await send({"type": "http.response.body", "body": events + format.end_of_stream})


async def _abort_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.abort()
