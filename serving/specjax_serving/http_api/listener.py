"""The HTTP server: uvicorn, running on the same event loop as gRPC."""

from __future__ import annotations

import asyncio
import asyncio.constants
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn

from specjax_serving.http_api.app import build_app
from specjax_serving.service import Service
from specjax_serving.settings import join_address
from specjax_serving.sockets import HANDSHAKE_SECONDS, descriptor_limit, listen

_SHORT_IDLE_SECONDS = 1.0  # How long a connection may be idle while file descriptors are scarce.


class _Server(uvicorn.Server):
    """A uvicorn server that also closes idle connections, and leaves signals alone.

    uvicorn limits the pause after a reply, but it would wait for ever for a first request or for the rest of
    the headers.
    """

    def __init__(self, config: uvicorn.Config, idle_timeout: float) -> None:
        super().__init__(config)
        self._idle_timeout, self._high_water = idle_timeout, descriptor_limit() * 3 // 4
        self._idle_since: dict[tuple[Any, ...], float] = {}

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # uvicorn ticks ten times a second, so this runs twice a second.
            self._close_idle_connections()
        return await super().on_tick(counter)

    def _close_idle_connections(self) -> None:
        """Close the connections that have been without a whole request for too long.

        The limit is `idle_timeout`, unless uvicorn's keep-alive timer is running. While connections take
        three quarters of the file descriptors, it is a second for any that has nothing left to send.
        """
        connections: list[Any] = list(self.server_state.connections)
        now, earlier, self._idle_since = time.monotonic(), self._idle_since, {}
        for connection in connections:
            if connection.cycle is None or connection.cycle.response_complete:
                kept_alive = connection.timeout_keep_alive_task is not None
                state = connection, connection.cycle, kept_alive
                waited = now - self._idle_since.setdefault(state, earlier.get(state, now))
                stalled = not kept_alive and waited > self._idle_timeout
                scarce = len(connections) > self._high_water and waited > _SHORT_IDLE_SECONDS
                if stalled or (scarce and not connection.transport.get_write_buffer_size()):
                    connection.transport.abort()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `server.py` handles the signals, so that HTTP keeps answering while the server drains.


class HttpListener:
    """The HTTP server. Creating it binds the port."""

    def __init__(self, service: Service) -> None:
        config = service.config
        self._socket = listen(config.host, config.port, "--port")
        # Connections inherit these options. TCP_USER_TIMEOUT drops one whose peer has stopped taking data.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(AttributeError, OSError):
            self._socket.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * config.stall_timeout)
            )
        scheme = "https" if config.ssl_certfile else "http"
        self.url = f"{scheme}://{join_address(*self._socket.getsockname()[:2])}"
        self._server = _Server(
            uvicorn.Config(
                build_app(service),
                http="h11",  # This parser limits the size of headers.
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=not config.disable_uvicorn_access_log,
                root_path=config.root_path,
                # This is longer than clients keep a connection, so that the client closes it first.
                timeout_keep_alive=75,
                ssl_certfile=config.ssl_certfile,
                ssl_keyfile=config.ssl_keyfile,
                ssl_ca_certs=config.ssl_ca_certs and str(config.ssl_ca_certs),
                ssl_cert_reqs=config.ssl_cert_reqs,
            ),
            config.stall_timeout,
        )

    async def start(self) -> None:
        # uvicorn has no setting for this.
        asyncio.constants.SSL_HANDSHAKE_TIMEOUT = HANDSHAKE_SECONDS
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self, grace: float) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._task], timeout=grace)
