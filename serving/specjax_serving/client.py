"""A small client for `specjax.v1`."""

from __future__ import annotations

import json
from collections.abc import Generator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import grpc

from specjax.errors import InputError, suggest
from specjax_serving.v1 import inference_pb2 as pb
from specjax_serving.v1.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]


class Client:
    """Threads may share one. A call that the server refuses raises `grpc.RpcError`.

    Args:
        address: `HOST:PORT` or `grpc://HOST:PORT`; with TLS, `grpcs://HOST:PORT`.
        api_key: The server's, if it has one.
        ca_certs: A PEM file of the authorities to trust, in place of the usual ones. It turns TLS on.
    """

    def __init__(
        self,
        address: str = "localhost:50051",
        *,
        api_key: str | None = None,
        ca_certs: str | PathLike[str] | None = None,
    ) -> None:
        self._channel = open_channel(grpc, address, ca_certs)
        self._stub, self._metadata = InferenceStub(self._channel), bearer(api_key)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> pb.GenerateResponse:
        """Answer text, messages or token ids.

        `options` are `raw`, `chat_template_kwargs`, `model` and the fields of `Sampling`.
        """
        return self._stub.Generate(build_request(prompt, **options), timeout=timeout, metadata=self._metadata)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """The same, in pieces. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(
            build_request(prompt, **options), timeout=timeout, metadata=self._metadata
        )
        try:
            yield from call
        finally:
            call.cancel()

    def statistics(self, *, timeout: float | None = None) -> pb.Statistics:
        return self._stub.GetStatistics(pb.GetStatisticsRequest(), timeout=timeout, metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def open_channel(api: Any, address: str, ca_certs: str | PathLike[str] | None) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    scheme, _, target = address.rpartition("://")
    if scheme not in ("", "grpc", "grpcs"):
        raise InputError(f"{address} is no gRPC address. Give HOST:PORT, with the server's --grpc-port.")
    if scheme != "grpcs" and ca_certs is None:
        return api.insecure_channel(target.rstrip("/"), CHANNEL_OPTIONS)
    roots = None if ca_certs is None else Path(ca_certs).expanduser().read_bytes()
    return api.secure_channel(target.rstrip("/"), grpc.ssl_channel_credentials(roots), CHANNEL_OPTIONS)


def bearer(api_key: str | None) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {api_key}")] if api_key else []


def build_request(
    prompt: Any,
    *,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    model: str | None = None,
    **sampling: Any,
) -> pb.GenerateRequest:
    template = json.dumps(chat_template_kwargs) if chat_template_kwargs else None
    request = pb.GenerateRequest(raw=raw, chat_template_kwargs=template, model=model)
    for name, value in sampling.items():
        if name not in (known := pb.Sampling.DESCRIPTOR.fields_by_name):
            raise InputError(f"Unknown setting {name!r}. {suggest(name, known)}", name)
        field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        try:
            request.sampling.MergeFrom(pb.Sampling(**field))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}={value!r:.80} is not valid: {error}.", name) from None
    try:
        if isinstance(prompt, str):
            request.text = prompt
        elif len(prompt) and isinstance(prompt[0], Mapping):
            request.chat.messages.extend(
                pb.Message(role=turn["role"], content=turn["content"]) for turn in prompt
            )
        else:
            request.tokens.CopyFrom(pb.TokenIds(ids=prompt))
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"A prompt is text, or a list of ids or of messages with a role and text, not {prompt!r:.80}."
        ) from None
    return request
