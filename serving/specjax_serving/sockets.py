"""Opening a port."""

from __future__ import annotations

import socket

from specjax.errors import InputError
from specjax_serving.settings import join_address


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        # IPv4 first: most clients of "localhost" try that.
        family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (")[0]
        raise InputError(
            f"Cannot listen on {join_address(host, port)}: {reason}. Change {flag} or --host."
        ) from None
