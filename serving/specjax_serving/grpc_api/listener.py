"""The gRPC server: its port, TLS, the API key, health checks and reflection."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import vllm_engine_pb2_grpc

from specjax_serving.grpc_api.calls import Context
from specjax_serving.grpc_api.inference import Inference
from specjax_serving.grpc_api.vllm_engine import VllmEngine
from specjax_serving.service import Service
from specjax_serving.settings import ServerConfig, join_address
from specjax_serving.sockets import HANDSHAKE_SECONDS, listen
from specjax_serving.v1 import inference_pb2_grpc

_SERVICES = "specjax.v1.Inference", "vllm.grpc.engine.VllmEngine"
_NO_KEY_NEEDED = f"/{health.SERVICE_NAME}/", f"/{_SERVICES[1]}/HealthCheck"  # Health probes carry no API key.


class _KeyCheck(grpc.aio.ServerInterceptor):
    """An interceptor that refuses every call without a valid API key, except for health checks."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if details.method.startswith(_NO_KEY_NEEDED) or self._config.is_authorized(
            given.encode(errors="replace")
        ):
            return await continuation(details)
        # A stream-to-stream handler can refuse any call without first reading a message.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(requests: Any, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, 'Send the metadata "authorization: Bearer KEY".')


class GrpcListener:
    """The gRPC server, with both services on one port. Creating it binds the port."""

    def __init__(self, service: Service) -> None:
        self._service, config = service, service.config
        self._server = server = grpc.aio.server(
            interceptors=[_KeyCheck(config)] if config.api_key else [],
            options=[
                ("grpc.max_receive_message_length", config.max_request_bytes),
                # Otherwise a second server could bind the same port, and would get half of the calls.
                ("grpc.so_reuseport", 0),
                ("grpc.keepalive_time_ms", 60_000),  # Ping, to notice clients that have vanished.
                ("grpc.server_handshake_timeout_ms", int(1000 * HANDSHAKE_SECONDS)),
                ("grpc.max_connection_idle_ms", 300_000),  # An idle channel reconnects by itself.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.max_ping_strikes", 0),  # Gateways ping often, so allow any number of pings.
            ],
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        inference_pb2_grpc.add_InferenceServicer_to_server(Inference(service), server)
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(VllmEngine(service), server)
        reflection.enable_server_reflection(
            [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )

        # Try the port with a plain socket first, since gRPC would not say why it cannot bind it.
        flag = "--port" if config.grpc else "--grpc-port"
        with listen(config.host, config.chosen_grpc_port, flag) as probe:
            host = probe.getsockname()[0]
        address = join_address(host, config.chosen_grpc_port)
        if config.ssl_certfile:
            pair = (config.ssl_keyfile or config.ssl_certfile).read_bytes(), config.ssl_certfile.read_bytes()
            roots = config.ssl_ca_certs.read_bytes() if config.ssl_ca_certs else None
            credentials = grpc.ssl_server_credentials([pair], roots, config.ssl_cert_reqs == 2)
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
        self.url = f"{'grpcs' if config.ssl_certfile else 'grpc'}://{join_address(host, port)}"

    async def start(self) -> None:
        await self.report_health()
        await self._server.start()

    async def report_health(self) -> None:
        """Update the standard health service to say whether the server takes requests."""
        states = health_pb2.HealthCheckResponse
        for name in ("", *_SERVICES):
            await self._health.set(name, states.NOT_SERVING if self._service.not_ready else states.SERVING)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
