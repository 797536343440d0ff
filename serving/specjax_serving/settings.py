"""The server's own settings, and the fixed limits on a request."""

from __future__ import annotations

import hmac
import ssl
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from specjax.config import MAX_LOGPROBS
from specjax.config.base import Positive, Settings
from specjax.errors import InputError

MAX_SAMPLES = 128  # Prompts times n.
MAX_MESSAGES = 10_000
MAX_STOP_LENGTH = 256
MAX_LOGIT_BIASES = 1024
MAX_SCORES = 1 << 21  # Logprobs that a request of several samples may ask for in all.

_Port = Annotated[int, Field(ge=0, le=65535)]
_Seconds = Annotated[float, Field(gt=0, le=1e6)]
_File = Annotated[Path, AfterValidator(Path.expanduser)]
_PORT, _GRPC_PORT = 8000, 50051


class ServerConfig(Settings):
    """`docs/serving.md` describes each."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: _Port = _PORT
    grpc_port: _Port | None = None
    grpc: bool = False
    root_path: str = ""
    allowed_origins: list[str] = Field(default_factory=list)
    api_key: list[str] = Field(default_factory=list, repr=False)
    ssl_certfile: _File | None = None
    ssl_keyfile: _File | None = None
    ssl_ca_certs: _File | None = None
    ssl_cert_reqs: Annotated[int, Field(ge=0, le=2)] = 0

    served_model_name: list[str] = Field(default_factory=list)
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = Field(default_factory=dict)
    enable_force_include_usage: bool = False

    max_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = MAX_LOGPROBS
    max_num_queued_reqs: Positive | None = None
    max_request_bytes: Positive = 16 << 20
    stall_timeout: _Seconds = 60
    engine_timeout: _Seconds = 600
    shutdown_timeout: Annotated[float, Field(ge=0)] = 30

    disable_log_stats: bool = False
    log_stats_interval: _Seconds = 10
    disable_uvicorn_access_log: bool = False

    @field_validator("api_key")
    @classmethod
    def _no_blank_key(cls, keys: list[str]) -> list[str]:
        if not all(key.strip() for key in keys):
            raise InputError("--api-key is empty. Give a key, or leave the flag out.")
        return [key.strip() for key in keys]

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        if self.grpc and self.grpc_port is not None:
            raise InputError("--grpc puts gRPC on --port, in place of HTTP. Remove it or --grpc-port.")
        if self.port and self.grpc_port == self.port:
            raise InputError(f"--port and --grpc-port are both {self.port}. Change one, or use --grpc alone.")
        return self

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if self.ssl_certfile is None:
            if self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs:
                raise InputError("TLS needs --ssl-certfile. Give it, or remove the other --ssl flags.")
            return self
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise InputError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
            if self.ssl_ca_certs:
                context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            files = ", ".join(
                map(str, filter(None, [self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs]))
            )
            raise InputError(
                f"Cannot use {files} for TLS: {error}. Give a PEM certificate and its unencrypted key."
            ) from None
        return self

    @property
    def chosen_grpc_port(self) -> int:
        """By default it moves with --port, so that launch lines which differ only in that do not collide."""
        if self.grpc:
            return self.port
        if self.grpc_port is not None:
            return self.grpc_port
        moved = _GRPC_PORT + self.port - _PORT
        return moved if self.port and moved <= 65535 else 0

    def admits(self, authorization: bytes) -> bool:
        """Whether a client with this Authorization header may come in."""
        scheme, _, token = authorization.partition(b" ")
        matches = [hmac.compare_digest(token.strip(), key.encode()) for key in self.api_key]
        return not matches or (scheme.lower() == b"bearer" and any(matches))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
