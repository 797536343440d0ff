"""The HTTP routes, the API key check, and the reading of request bodies."""

from __future__ import annotations

import asyncio
import json
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

import specjax
from specjax.errors import InputError
from specjax_serving.errors import Failure, Invalid, Stalled, TooLarge, Unavailable, as_failure
from specjax_serving.http_api import bodies
from specjax_serving.http_api.replies import ChatReply, TextReply
from specjax_serving.http_api.response import GenerationResponse, error_response
from specjax_serving.model import parse_json
from specjax_serving.service import Service
from specjax_serving.settings import ServerConfig

Body = TypeVar("Body", bound=bodies.Body)

_NO_KEY_NEEDED = {"/health", "/ping", "/metrics"}
_MAX_INLINE_BYTES = 64 << 10  # A smaller body is parsed faster than it is handed to another thread.


class _KeyCheck:
    """ASGI middleware that refuses requests without a valid API key, except on the open routes."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["path"].removeprefix(self._config.root_path) in _NO_KEY_NEEDED
        if is_open or self._config.is_authorized(dict(scope["headers"]).get(b"authorization", b"")):
            await self._app(scope, receive, send)
        else:
            refusal = JSONResponse({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)


def build_app(service: Service) -> FastAPI:
    """Build the FastAPI application with all of its routes."""
    config, app = service.config, FastAPI(openapi_url=None)
    app.add_middleware(_KeyCheck, config=config)
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=config.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )

    @app.exception_handler(Failure)
    @app.exception_handler(InputError)
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(as_failure(error))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        failure = Invalid(
            f"{error.detail}: {request.method} {request.url.path}. Clients' base URL ends in /v1."
        )
        failure.http_status, failure.http_type = error.status_code, f"{error.detail.replace(' ', '')}Error"
        return error_response(failure)

    async def read(request: Request, kind: type[Body]) -> Body:
        content = await _receive(request, config)
        small = len(content) < _MAX_INLINE_BYTES
        body = _parse(content, kind) if small else await service.in_thread(_parse, content, kind)
        service.model.check_name(body.model)
        return body

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(request, bodies.Chat)
        query = body.to_query(service.model)
        return GenerationResponse(service, query, ChatReply(service, body, request.headers))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read(request, bodies.Text)
        query = body.to_query(service.model)
        return GenerationResponse(service, query, TextReply(service, body, request.headers))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, model = await read(request, bodies.Tokenize), service.model

        def answer() -> Response:
            tokens = list(model.encode(body.to_prompt(), body.parse_tools()).token_ids)
            texts = [model.tokenizer.decode([token]) for token in tokens] if body.return_token_strs else None
            return JSONResponse(
                {"count": len(tokens), "max_model_len": model.max_len, "tokens": tokens, "token_strs": texts}
            )

        return await service.in_thread(answer)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body, model = await read(request, bodies.Detokenize), service.model
        if len(body.tokens) > model.max_len:
            raise Invalid(f"tokens may hold at most {model.max_len} ids, the model's context.", "tokens")
        text = await service.in_thread(
            lambda: model.tokenizer.decode(model.engine.inputs.token_ids("tokens", body.tokens))
        )
        return JSONResponse({"prompt": text})

    def model_card(name: str) -> dict[str, Any]:
        model = service.model
        details = {"owned_by": "specjax", "root": model.loaded.config.model, "max_model_len": model.max_len}
        return {"id": name, "object": "model", "created": int(service.started), **details}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card(name) for name in service.model.names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.model.check_name(name or "/")
        return JSONResponse(model_card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> Response:
        if service.not_ready:
            raise Unavailable(service.not_ready)
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": specjax.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = await service.in_thread(prometheus_client.generate_latest, service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return app


async def _receive(request: Request, config: ServerConfig) -> bytes:
    """Read a request's body, within the limits on its size and on the time that it takes."""
    content, declared = bytearray(), int(request.headers.get("content-length", 0))
    too_large = TooLarge(
        f"The body is over the limit of {config.max_request_bytes} bytes (--max-request-bytes)."
    )
    if declared > config.max_request_bytes:
        raise too_large
    try:
        async with asyncio.timeout(config.stall_timeout):
            async for piece in request.stream():
                content += piece
                if len(content) > config.max_request_bytes:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Stalled(f"The body did not arrive within {config.stall_timeout:g} s.") from None
    return bytes(content)


def _parse(content: bytes, kind: type[Body]) -> Body:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise Invalid(f"The body is not valid UTF-8 at byte {error.start}. Send it as UTF-8.") from None
    return kind.read(parse_json(text, "The body"))
