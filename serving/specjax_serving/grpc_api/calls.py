"""Error handling and streamed writes, shared by the methods of both gRPC services."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc

from specjax_serving.errors import Stalled, as_failure
from specjax_serving.service import Service

Context: TypeAlias = grpc.aio.ServicerContext
Method = Callable[[Any, Any, Context], Awaitable[Any]]


def rpc(method: Method) -> Method:
    """Decorate a service's method, so that an exception ends the call with the matching gRPC status."""

    @functools.wraps(method)
    async def call(self: Any, request: Any, context: Context) -> Any:
        try:
            return await method(self, request, context)
        except Exception as error:
            failure = as_failure(error)
        await context.abort(grpc.StatusCode[failure.grpc_status], str(failure))

    return call


async def write(service: Service, context: Context, message: Any) -> None:
    """Send a message on a stream. This raises `Stalled` if the client does not read it in time."""
    try:
        async with asyncio.timeout(seconds := service.config.stall_timeout):
            await context.write(message)
    except TimeoutError:
        raise Stalled(f"The client read nothing for {seconds:g} s.") from None
    except grpc.aio.BaseError:  # The client has gone, and gRPC is about to cancel this call.
        raise asyncio.CancelledError from None
