"""What happens around every HTTP request: it gets an id, it is counted, and its API key is checked."""

from __future__ import annotations

import string
import time
import uuid
from collections.abc import Sequence
from http import HTTPMethod
from urllib.parse import quote

import prometheus_client as prom
from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specjax_serving.errors import as_failure
from specjax_serving.http_api import wire
from specjax_serving.http_api.response import error_response
from specjax_serving.settings import MAX_ID_LENGTH, ServerConfig

NO_KEY_NEEDED = {"/health", "/ping", "/metrics"}
_NOT_COUNTED = {*NO_KEY_NEEDED, "/load", "/version"}  # As in vLLM, since probes would swamp the counts.
_SECONDS = [0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600]


class KeyCheck:
    """Refuses requests without a valid API key, except on the open routes."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        # Anthropic's clients send the key as x-api-key, and some send a placeholder in the other header.
        offered = headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")
        if wire.route_path(scope) in NO_KEY_NEEDED or any(map(self._config.is_authorized, offered)):
            await self._app(scope, receive, send)
        else:
            refusal = JSONResponse(wire.format_of(scope).unauthorized(), 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)


class RequestIds:
    """Puts the X-Request-Id header on every reply. It answers for a route that fails, so that has one too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, format = False, wire.format_of(scope)

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                # An id from a body may have characters that a header cannot hold.
                value = quote(request_id(Request(scope)), safe=string.punctuation + " ").strip().encode()
                names = [b"x-request-id", b"request-id"] if format is wire.MESSAGES else [b"x-request-id"]
                message = {**message, "headers": [*message["headers"], *((name, value) for name in names)]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            if started:
                raise
            await error_response(as_failure(error), format)(scope, receive, send_with_id)


def request_id(request: Request, from_body: str | None = None) -> str:
    """Return the id in a request's header, else that in its body, else a new one. The first call decides."""
    chosen = request.headers.get("x-request-id") or from_body or uuid.uuid4().hex
    return request.scope.setdefault("specjax.request_id", chosen[:MAX_ID_LENGTH])


class RequestCounts:
    """Counts and times the requests by route, under vLLM's names. No label holds a client's own text."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute], registry: prom.CollectorRegistry) -> None:
        self._app, self._routes = app, routes
        self._requests = prom.Counter(
            "http_requests",
            "HTTP requests that got a reply.",
            ["handler", "method", "status"],
            registry=registry,
        )
        self._durations = prom.Histogram(
            "http_request_duration_seconds",
            "From an HTTP request's arrival to the end of its reply.",
            ["handler", "method"],
            buckets=_SECONDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, began = wire.route_path(scope), time.monotonic()
        if path in _NOT_COUNTED:
            await self._app(scope, receive, send)
            return
        route = find_route(self._routes, path)
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        labels = route.path_format if route else "none", method

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._requests.labels(*labels, f"{message['status'] // 100}xx").inc()
            await send(message)

        try:
            await self._app(scope, receive, send_and_count)
        finally:
            self._durations.labels(*labels).observe(time.monotonic() - began)


def find_route(routes: Sequence[BaseRoute], path: str) -> Route | None:
    """Return the route that serves a path, by any method."""
    return next(
        (route for route in routes if isinstance(route, Route) and route.path_regex.match(path)), None
    )
