"""The server's own settings, and the fixed limits on a request."""

from __future__ import annotations

import hmac
import ssl
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from specjax.config.base import Positive
from specjax.config.defaults import RequestDefaults
from specjax.errors import InputError

MAX_SAMPLES = 128  # A request's prompts times its `n`.
MAX_MESSAGES = 10_000
MAX_STOP_LENGTH = 256
MAX_ID_LENGTH = 128  # The characters of a request's id.
MAX_LOGIT_BIASES = 1024
MAX_SCORES = 1 << 21  # The most logprobs that a request with several samples may ask for in total.

_Port = Annotated[int, Field(ge=0, le=65535)]
_Seconds = Annotated[float, Field(gt=0, le=1e6)]
_File = Annotated[Path, AfterValidator(Path.expanduser)]
_PORT, _GRPC_PORT = 8000, 50051


class ServerConfig(RequestDefaults):
    """The settings of `specjax serve`, apart from the engine's. Each field is also a flag."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. 0.0.0.0 listens on every interface."""
    port: _Port = _PORT
    """The HTTP port. 0 picks any free port."""
    grpc_port: _Port | None = None
    """The gRPC port. Default: 50051, plus the amount by which --port exceeds 8000."""
    grpc: bool = False
    """Serve gRPC on --port, and serve no HTTP."""
    root_path: str = ""
    """The path prefix that a proxy in front of the server strips."""
    allowed_origins: list[str] = Field(default_factory=list)
    """The web origins that may call the server, such as ["https://example.com"]."""
    api_key: list[str] = Field(default_factory=list, repr=False)
    """The keys that clients may use. Default: SPECJAX_API_KEY or VLLM_API_KEY, if either is set."""
    ssl_certfile: _File | None = None
    """A PEM certificate file. Giving one turns TLS on for both HTTP and gRPC."""
    ssl_keyfile: _File | None = None
    """The certificate's private key, if the key is in a file of its own."""
    ssl_ca_certs: _File | None = None
    """A PEM file of the authorities that sign clients' certificates."""
    ssl_cert_reqs: Annotated[int, Field(ge=0, le=2)] = 0
    """Set this to 2 to require a certificate from every client."""
    disable_fastapi_docs: bool = False
    """Do not serve /openapi.json."""

    served_model_name: list[str] = Field(default_factory=list)
    """The model names that clients may use. Default: MODEL."""
    enable_auto_tool_choice: bool = False
    """Check at start-up that there is a tool call parser. If there is, the model may always call tools."""
    exclude_tools_when_tool_choice_none: bool = False
    """Leave the tools out of the prompt if a request's tool_choice is none."""
    reasoning_effort_map: dict[str, str] = Field(default_factory=dict)
    """Efforts to use in place of those that requests ask for, as JSON, such as {"medium": "low"}."""
    enable_force_include_usage: bool = False
    """Put the token counts into every streamed chunk."""
    return_tokens_as_token_ids: bool = False
    """Name the tokens in logprobs as token_id:ID, unless a request says otherwise."""

    max_num_queued_reqs: Positive | None = None
    """The most requests to hold at once, running or waiting. Default: at least 1024."""
    max_request_bytes: Positive = 16 << 20
    """The largest HTTP body or gRPC message to accept, in bytes."""
    stall_timeout: _Seconds = 60
    """The seconds for which a client may stop sending or reading."""
    engine_timeout: _Seconds = 600
    """The seconds after which an unfinished engine step counts as a fault."""
    shutdown_timeout: Annotated[float, Field(ge=0)] = 30
    """The seconds that running requests get to finish when the server shuts down."""

    disable_log_stats: bool = False
    """Do not log the periodic line of statistics."""
    log_stats_interval: _Seconds = 10
    """The seconds between lines of statistics in the log."""
    disable_uvicorn_access_log: bool = False
    """Do not log a line for each HTTP request."""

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
        """The port to serve gRPC on, where 0 stands for any free port.

        By default it moves with --port, so that two servers that differ only in --port do not collide.
        """
        if self.grpc:
            return self.port
        if self.grpc_port is not None:
            return self.grpc_port
        moved = _GRPC_PORT + self.port - _PORT
        return moved if self.port and moved <= 65535 else 0

    def is_authorized(self, authorization: bytes) -> bool:
        """Whether this Authorization header carries one of the API keys, or no key is required."""
        scheme, _, token = authorization.partition(b" ")
        matches = [hmac.compare_digest(token.strip(), key.encode()) for key in self.api_key]
        return not matches or (scheme.lower() == b"bearer" and any(matches))


def join_address(host: str, port: int) -> str:
    """Format HOST:PORT, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
