"""The server's OpenAPI document.

The routes read their own bodies, to keep to the limits on size and time, so FastAPI cannot describe them.
"""

from __future__ import annotations

from collections.abc import Sequence

from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute

import specjax
from specjax.config import SamplingParams
from specjax_serving.http_api import bodies
from specjax_serving.http_api.agents.messages_body import CountTokens
from specjax_serving.http_api.middleware import NO_KEY_NEEDED
from specjax_serving.http_api.replies import Json
from specjax_serving.http_api.routes import ROUTES
from specjax_serving.settings import ServerConfig

# The bodies of the routes that generate, which also take the sampling fields, and of the other routes.
_GENERATING = {path: route.body for path, route in ROUTES.items()}
_BODIES: dict[str, type[bodies.Body]] = _GENERATING | {
    "/v1/messages/count_tokens": CountTokens,
    "/tokenize": bodies.Tokenize,
    "/detokenize": bodies.Detokenize,
}
_REFERENCE = "#/components/schemas/{model}"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_JSON = {"application/json": {"schema": {"type": "object"}}}


def describe(routes: Sequence[BaseRoute], config: ServerConfig) -> Json:
    """Return the document. A route's docstring is its summary."""
    paths: dict[str, Json] = {}
    for route in routes:
        if isinstance(route, APIRoute):
            methods = sorted(route.methods or ())
            paths[route.path_format] = {method.lower(): _operation(route, method) for method in methods}
    return {
        "openapi": "3.1.0",
        "info": {"title": "specjax", "version": specjax.__version__},
        "servers": [{"url": config.root_path or "/"}],
        "paths": paths,
        "components": {"schemas": _schemas(), "securitySchemes": _KEYS},
        "security": [{name: []} for name in _KEYS if config.api_key],
    }


def _operation(route: APIRoute, method: str) -> Json:
    success: Json = {"description": "The reply."}
    operation: Json = {
        "operationId": method.lower() + route.path_format.replace("/", "_").replace("{", "").replace("}", ""),
        "summary": route.description,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {"200": success, "default": {"description": "An error.", "content": _JSON}},
    }
    if route.path in NO_KEY_NEEDED:
        operation["security"] = []
    else:
        stream = {"text/event-stream": {"schema": {"type": "string"}}} if route.path in _GENERATING else {}
        success["content"] = _JSON | stream
    if body := _BODIES.get(route.path):
        schema = {"$ref": _REFERENCE.format(model=body.__name__)}
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return operation


def _schemas() -> Json:
    models: list[type[BaseModel]] = [*_BODIES.values(), SamplingParams]
    _, whole = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    schemas = whole["$defs"]
    sampling = schemas.pop(SamplingParams.__name__)["properties"]
    del sampling["detokenize"]  # Only the library has this field.
    for field in sampling.values():
        field.pop("default", None)  # The defaults are the model's and the operator's.
    sampling["stop"] = {"anyOf": [{"type": "string"}, sampling["stop"]]}
    for body in _GENERATING.values():
        own = schemas[body.__name__]["properties"]
        own |= {name: field for name, field in sampling.items() if name not in {*own, *body.refused}}
    return schemas
