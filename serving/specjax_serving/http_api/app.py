"""The HTTP routes, and the reading of request bodies."""

from __future__ import annotations

import asyncio
import functools
import json
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import specjax
from specjax.errors import InputError
from specjax_serving.errors import Failure, Invalid, Stalled, TooLarge, Unavailable, as_failure
from specjax_serving.http_api import bodies, openapi, wire
from specjax_serving.http_api.agents.messages_body import CountTokens
from specjax_serving.http_api.agents.translation import Translated
from specjax_serving.http_api.middleware import KeyCheck, RequestCounts, RequestIds, find_route, request_id
from specjax_serving.http_api.response import GenerationResponse, error_response
from specjax_serving.http_api.routes import ROUTES
from specjax_serving.model import parse_json
from specjax_serving.service import Service
from specjax_serving.settings import ServerConfig

Body = TypeVar("Body", bound=bodies.Body)

_MAX_INLINE_BYTES = 64 << 10  # A smaller body is parsed faster than it is handed to another thread.


def build_app(service: Service) -> FastAPI:
    """Build the FastAPI application. The docstring of each route is its summary in `/openapi.json`."""
    config, app = service.config, FastAPI(openapi_url=None)
    # A request passes through the middleware from the last to the first.
    app.add_middleware(KeyCheck, config=config)
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id"],
        )
    app.add_middleware(RequestIds)
    app.add_middleware(RequestCounts, routes=app.routes, registry=service.metrics.registry)

    @app.exception_handler(Failure)
    @app.exception_handler(InputError)
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(as_failure(error), wire.format_of(request.scope))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = wire.route_path(request.scope)
        failure = Invalid(f"{error.detail}: {request.method} {path[:200]}. {_advice_on_path(app, path)}")
        failure.http_status, failure.http_type = error.status_code, f"{error.detail.replace(' ', '')}Error"
        response = await refuse(request, failure)
        response.headers.update(error.headers or {})
        return response

    _add_client_routes(app, service)
    _add_operator_routes(app, service)
    return app


def _advice_on_path(app: FastAPI, path: str) -> str:
    """Say what to do about a request that no route took. The base URL is blamed only if it is at fault."""
    if route := find_route(app.routes, path):
        return f"Use {' or '.join(sorted(route.methods or ()))}."
    if find_route(app.routes, f"/v1{path}"):
        return f"The route is /v1{path}, so add /v1 to the client's base URL."
    if path.startswith("/v1/") and find_route(app.routes, shorter := path.removeprefix("/v1")):
        return f"The route is {shorter}, so take /v1 off the client's base URL."
    return "specjax does not serve this route. /openapi.json lists those that it does."


def _add_client_routes(app: FastAPI, service: Service) -> None:
    async def read(request: Request, kind: type[Body]) -> Body:
        content = await _receive(request, service.config)
        small = len(content) < _MAX_INLINE_BYTES
        body = _parse(content, kind) if small else await service.in_thread(_parse, content, kind)
        request_id(request, getattr(body, "request_id", None))
        service.model.check_name(body.model)
        if (priority := request.headers.get("x-vllm-priority")) and "priority" in kind.model_fields:
            return body.model_copy(update={"priority": _parse_priority(priority)})
        return body

    async def generate(request: Request) -> Response:
        route = ROUTES[request.scope["route"].path]
        body = await read(request, route.body)
        prepare = functools.partial(route.prepare, service, body, request_id(request))
        # The time that a translation takes grows with the conversation.
        query, reply = await service.in_thread(prepare) if isinstance(body, Translated) else prepare()
        return GenerationResponse(service, query, reply, route.format)

    for path, route in ROUTES.items():
        app.post(path, description=route.summary)(generate)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        """Count the tokens of the prompt that /v1/messages would make."""
        body, model = await read(request, CountTokens), service.model

        def count() -> int:
            as_chat = body.to_chat(model)
            return len(model.encode(as_chat.conversation(as_chat.messages), as_chat.parse_tools()).token_ids)

        tokens = await service.in_thread(count)
        return JSONResponse({"input_tokens": tokens, "context_management": {"original_input_tokens": tokens}})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        """Turn text or messages into token ids."""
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
        """Turn token ids into text."""
        body, model = await read(request, bodies.Detokenize), service.model
        return JSONResponse({"prompt": await service.in_thread(model.decode, "tokens", body.tokens)})

    def model_card(name: str) -> dict[str, Any]:
        model = service.model
        details = {"owned_by": "specjax", "root": model.loaded.config.model, "max_model_len": model.max_len}
        return {"id": name, "object": "model", "created": int(service.started), **details}

    @app.get("/v1/models")
    async def models() -> Response:
        """List the names of the model."""
        return JSONResponse({"object": "list", "data": [model_card(name) for name in service.model.names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """Describe the model under one of its names."""
        service.model.check_name(name or "/")
        return JSONResponse(model_card(name))


def _add_operator_routes(app: FastAPI, service: Service) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> Response:
        """Answer with 200 while the server takes requests, and else with 503."""
        if service.not_ready:
            raise Unavailable(service.not_ready)
        return Response()

    @app.get("/version")
    async def version() -> Response:
        """Give specjax's version."""
        return JSONResponse({"version": specjax.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        """Give the metrics in Prometheus's text format."""
        text = await service.in_thread(prometheus_client.generate_latest, service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/load")
    async def load() -> Response:
        """Count the requests that are running or waiting."""
        return JSONResponse({"server_load": service.num_open})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        """Forget the cached prefixes, and the replies that the lookup drafts from."""
        service.reset_prefix_cache()
        return JSONResponse({"success": True})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """Give the tokenizer's settings, and the chat template that is in use."""
        return await service.in_thread(lambda: JSONResponse(service.model.tokenizer.describe()))

    async def document() -> Response:
        """Describe the routes."""
        return await service.in_thread(lambda: JSONResponse(openapi.describe(app.routes, service.config)))

    if not service.config.disable_fastapi_docs:
        app.get("/openapi.json")(document)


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


def _parse_priority(header: str) -> int:
    try:
        return int(header)
    except ValueError:
        raise Invalid(f"X-Vllm-Priority must be a whole number, not {header!r:.40}.") from None


def _parse(content: bytes, kind: type[Body]) -> Body:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise Invalid(f"The body is not valid UTF-8 at byte {error.start}. Send it as UTF-8.") from None
    return kind.read(parse_json(text, "The body"))
