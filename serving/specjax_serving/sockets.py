"""Opening listening sockets, and coping with the limit on file descriptors."""

from __future__ import annotations

import asyncio
import errno
import resource
import socket
from contextlib import suppress
from typing import Any

from specjax.errors import InputError
from specjax_serving.errors import log
from specjax_serving.settings import join_address

HANDSHAKE_SECONDS = 10.0  # The time allowed for a TLS handshake, and for gRPC's first frames.


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Open a listening socket. If that fails, the error tells the user to change `flag`."""
    try:
        # `min` prefers an IPv4 address, which is what most clients of "localhost" try.
        family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (")[0]
        raise InputError(
            f"Cannot listen on {join_address(host, port)}: {reason}. Change {flag} or --host."
        ) from None


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files, often only 1,024, to the hard one. Each connection takes one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class LoopErrors:
    """The event loop's exception handler, which warns once a minute while file descriptors run out.

    asyncio's own handler would log a traceback for every connection that it cannot accept.
    """

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if getattr(context.get("exception"), "errno", None) not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
        elif loop.time() >= self._quiet_until:
            self._quiet_until = loop.time() + 60
            log.warning(
                "All %d file descriptors are in use, so new connections wait. Raise `ulimit -n`.",
                descriptor_limit(),
            )
