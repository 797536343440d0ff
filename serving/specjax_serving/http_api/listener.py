"""The HTTP server, on the event loop that gRPC uses."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from specjax_serving.http_api.app import build_app
from specjax_serving.service import Service
from specjax_serving.settings import join_address
from specjax_serving.sockets import listen


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are the whole server's, which keeps answering while it drains.


class HttpListener:
    def __init__(self, service: Service) -> None:
        config = service.config
        self._socket = listen(config.host, config.port, "--port")
        # Connections inherit these. The second drops one whose peer has stopped taking data.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(AttributeError, OSError):
            self._socket.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * config.stall_timeout)
            )
        self.url = (
            f"{'https' if config.ssl_certfile else 'http'}://{join_address(*self._socket.getsockname()[:2])}"
        )
        self._server = _Server(
            uvicorn.Config(
                build_app(service),
                http="h11",  # It bounds the size of headers.
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=not config.disable_uvicorn_access_log,
                root_path=config.root_path,
                timeout_keep_alive=75,  # Longer than clients keep a connection, so that they close it first.
                ssl_certfile=config.ssl_certfile,
                ssl_keyfile=config.ssl_keyfile,
                ssl_ca_certs=config.ssl_ca_certs and str(config.ssl_ca_certs),
                ssl_cert_reqs=config.ssl_cert_reqs,
            )
        )

    async def start(self) -> None:
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self, grace: float) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._task], timeout=grace)
