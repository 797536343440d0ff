"""Why a request fails, in the terms of both protocols."""

from __future__ import annotations

import logging

from specjax.errors import GenerationError, InputError, log_failure

log = logging.getLogger("specjax.serve")


class Failure(Exception):
    """As itself, a fault of the server."""

    http_status, http_type, grpc_status = 500, "InternalServerError", "INTERNAL"

    def __init__(self, message: str, field: str | None = None) -> None:
        named = message if field is None or field in message else f"{field}: {message}"
        # gRPC drops a status of some kilobytes, and neither protocol carries half a surrogate pair.
        super().__init__(named[:600].encode(errors="replace").decode())
        self.field = field


class Invalid(Failure):
    http_status, http_type, grpc_status = 400, "BadRequestError", "INVALID_ARGUMENT"


class NotFound(Failure):
    http_status, http_type, grpc_status = 404, "NotFoundError", "NOT_FOUND"


class Stalled(Failure):
    http_status, http_type, grpc_status = 408, "RequestTimeoutError", "DEADLINE_EXCEEDED"


class TooLarge(Failure):
    http_status, http_type, grpc_status = 413, "BadRequestError", "RESOURCE_EXHAUSTED"


class Unavailable(Failure):
    http_status, http_type, grpc_status = 503, "ServiceUnavailableError", "UNAVAILABLE"


def unsupported(field: str) -> Invalid:
    return Invalid(f"specjax does not support {field}. Remove it from the request.", field)


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, InputError):
        return Invalid(str(error), error.field)
    if isinstance(error, GenerationError):
        return Failure(str(error))
    log_failure(log, error)
    return Failure("The server failed on this request. Its log says where.")
