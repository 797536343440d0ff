"""How each API writes its errors and the events of its streams."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import pydantic_core
from starlette.types import Scope

from specjax_serving.errors import Failure, TooLong
from specjax_serving.http_api.replies import Json


def to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


class WireFormat:
    """The form of chat completions, and of every route that has none of its own."""

    end_of_stream = b"data: [DONE]\n\n"
    # The API's own names for the fields of the chat completion that its requests are translated to.
    field_names: ClassVar[Mapping[str, str]] = {}

    def error(self, failure: Failure) -> Json:
        message, field = self._renamed(failure)
        details = {"type": failure.http_type, "param": field, "code": failure.http_status}
        return {"error": {"message": message, **details}}

    def unauthorized(self) -> Json:
        return {"error": "Unauthorized"}

    def events(self, values: list[Json]) -> bytes:
        """Encode each value as a server-sent event. A value's `type`, if it has one, names its event."""
        text = b"".join(
            (b"event: %b\n" % value["type"].encode() if "type" in value else b"")
            + b"data: %b\n\n" % to_json(value)
            for value in values
        )
        for separator in "\x85\u2028\u2029":  # Some clients split lines at these too, so they are escaped.
            text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
        return text

    def _renamed(self, failure: Failure) -> tuple[str, str | None]:
        """Return a failure's message and field, with the names that the client knows."""
        message, field = str(failure), self.field_names.get(failure.field or "", failure.field)
        if isinstance(failure, TooLong):
            return message, field
        for name, own in self.field_names.items():
            # A name that is also an ordinary word stands for the field only at the start.
            message = re.sub(rf"\b{name}\b" if "_" in name else rf"^{name}\b", own, message)
        return str(Failure(message, field)), field


class _Responses(WireFormat):
    end_of_stream = b""
    field_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    def error(self, failure: Failure) -> Json:
        body = super().error(failure)
        if isinstance(failure, TooLong):
            body["error"]["code"] = "context_length_exceeded"
        return body


class _Messages(WireFormat):
    end_of_stream = b""
    field_names: ClassVar[Mapping[str, str]] = {
        "stop": "stop_sequences",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
    }
    _types: ClassVar[Mapping[int, str]] = {
        401: "authentication_error",
        404: "not_found_error",
        413: "request_too_large",
        500: "api_error",
        503: "overloaded_error",
    }

    def error(self, failure: Failure) -> Json:
        return self._error(failure.http_status, self._renamed(failure)[0])

    def unauthorized(self) -> Json:
        return self._error(
            401, "The API key is missing or wrong. Send it as x-api-key, or as a bearer token."
        )

    def _error(self, status: int, message: str) -> Json:
        kind = self._types.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


CHAT, RESPONSES, MESSAGES = WireFormat(), _Responses(), _Messages()


def route_path(scope: Scope) -> str:
    """Return a request's path without the prefix that a proxy has stripped."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def format_of(scope: Scope) -> WireFormat:
    """Return the format that a request's client expects, even if its base URL is wrong about /v1."""
    found = re.match(r"(?:/v1)*/(messages|responses)(?:/|$)", route_path(scope))
    return CHAT if not found else MESSAGES if found[1] == "messages" else RESPONSES
