"""The ways in which a request can fail, each with its HTTP status and its gRPC status."""

from __future__ import annotations

import logging

from specjax.errors import GenerationError, InputError, PromptTooLong, log_failure

log = logging.getLogger("specjax.serve")


class Failure(Exception):
    """An error to report to the client. The base class itself stands for a fault of the server.

    `field` names the request's field that is at fault, and is put before a message that does not mention it.
    """

    http_status, http_type, grpc_status = 500, "InternalServerError", "INTERNAL"

    def __init__(self, message: str, field: str | None = None) -> None:
        named = message if field is None or field in message else f"{field}: {message}"
        # The message is cut and cleaned, because gRPC drops a status of several kilobytes, and neither
        # protocol can carry half a surrogate pair.
        super().__init__(named[:600].encode(errors="replace").decode())
        self.field = field


class Invalid(Failure):
    """The request has a mistake in it."""

    http_status, http_type, grpc_status = 400, "BadRequestError", "INVALID_ARGUMENT"


class TooLong(Invalid):
    """The prompt does not fit. Clients match on the start of the message, so no field is put before it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NotFound(Failure):
    """The request names something that this server lacks, such as another model."""

    http_status, http_type, grpc_status = 404, "NotFoundError", "NOT_FOUND"


class Stalled(Failure):
    """The client stopped sending its request, or stopped reading the reply."""

    http_status, http_type, grpc_status = 408, "RequestTimeoutError", "DEADLINE_EXCEEDED"


class TooLarge(Failure):
    """The request's body is over the size limit."""

    http_status, http_type, grpc_status = 413, "BadRequestError", "RESOURCE_EXHAUSTED"


class Unavailable(Failure):
    """The server cannot take the request at present, and the client may try again."""

    http_status, http_type, grpc_status = 503, "ServiceUnavailableError", "UNAVAILABLE"


def unsupported(field: str) -> Invalid:
    """Return the error for a field that vLLM knows and specjax cannot honour."""
    return Invalid(f"specjax does not support {field}. Remove it from the request.", field)


def invalid(error: InputError, message: str | None = None, field: str | None = None) -> Invalid:
    """Convert the library's error for a client's mistake, perhaps with another message or field."""
    kind = TooLong if isinstance(error, PromptTooLong) else Invalid
    return kind(message or str(error), field or error.field)


def as_failure(error: Exception) -> Failure:
    """Convert any error to a `Failure`. An unexpected error is logged, and its text is not passed on."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, InputError):
        return invalid(error)
    if isinstance(error, GenerationError):
        return Failure(str(error))
    log_failure(log, error)
    return Failure("The server failed on this request. Its log says where.")
