"""Sending a generation over HTTP, as one JSON body or as server-sent events, and sending errors."""

from __future__ import annotations

import asyncio
from typing import Any

import pydantic_core
from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from specjax_serving.errors import Failure, Unavailable, as_failure
from specjax_serving.generation import Generation
from specjax_serving.http_api.replies import Reply
from specjax_serving.model import Query
from specjax_serving.service import Service

_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would hold the events back.
]


def _error(failure: Failure) -> dict[str, Any]:
    details = {"type": failure.http_type, "param": failure.field, "code": failure.http_status}
    return {"error": {"message": str(failure), **details}}


def error_response(failure: Failure) -> Response:
    """Return the response for a failure, with a body in OpenAI's form."""
    headers = {"Retry-After": "1"} if isinstance(failure, Unavailable) else None
    return JSONResponse(_error(failure), failure.http_status, headers)


def _json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def _events(values: list[dict[str, Any]]) -> bytes:
    """Encode each value as a server-sent event."""
    text = b"".join(b"data: %b\n\n" % _json(value) for value in values)
    for separator in "\x85\u2028\u2029":  # Some clients split lines at these too, so they are escaped.
        text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return text


class GenerationResponse(Response):
    """A response that runs a query, from its admission to the last byte of its reply.

    The query is aborted if the client disconnects or stops reading. A failure becomes an HTTP status, or an
    error event if the stream has already begun.
    """

    def __init__(self, service: Service, query: Query, reply: Reply) -> None:
        super().__init__()
        self._service, self._query, self._reply = service, query, reply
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
                failure = as_failure(error)
                if self._streaming:
                    await send_in_time(
                        {"type": "http.response.body", "body": _events([_error(failure)]) + _DONE}
                    )
                else:
                    await error_response(failure)(scope, receive, send_in_time)
        except TimeoutError:
            return  # The client has stopped reading. uvicorn closes a connection whose reply is unfinished.

    async def _answer(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        if not self._query.stream:
            deltas = await generation.whole()
            content = await self._service.in_thread(lambda: _json(reply.whole(generation, deltas)))
            await Response(content, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = True
        async for delta in generation:
            events = _events(reply.chunks(generation, delta))
            if generation.finished:
                await send({"type": "http.response.body", "body": events + _DONE})
            elif events:
                await send({"type": "http.response.body", "body": events, "more_body": True})


async def _abort_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.abort()
