"""A Python client for the `specjax.v1` gRPC protocol, and the conversion of its arguments to messages."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Generator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import grpc

from specjax.config import StructuredOutputsParams
from specjax.errors import InputError, suggest
from specjax_serving.v1 import inference_pb2 as pb
from specjax_serving.v1.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]


class Client:
    """A connection to the gRPC port of `specjax serve`. Several threads may share a client.

    Use it as a context manager, or call `close`. An argument that cannot be put into a request raises
    `specjax.InputError`. A call that the server refuses, or that cannot reach it, raises `grpc.RpcError`.

    Args:
        address: `HOST:PORT` or `grpc://HOST:PORT`, or `grpcs://HOST:PORT` for TLS.
        api_key: The server's API key, if it has one.
        ca_certs: A PEM file of the certificate authorities to trust, in place of the usual ones. Giving it
            turns TLS on.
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
        """Send a prompt, and wait for the whole reply.

        Args:
            prompt: Text, a list of messages or a list of token ids. The server puts text through the chat
                template, if the model has one, unless `raw` is set.
            timeout: The seconds after which the call fails and the server drops the request.
            **options: `raw`, `chat_template_kwargs`, `model` and any field of the protocol's `Sampling`
                message. Also `tools`, `tool_choice` and `parallel_tool_calls`, in OpenAI's form.

        Returns:
            The protocol's `GenerateResponse`, whose `outputs` has an entry for each sample.
        """
        return self._stub.Generate(build_request(prompt, **options), timeout=timeout, metadata=self._metadata)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Send a prompt, and yield the reply in pieces. The arguments are those of `generate`.

        Each piece is a `GenerateResponse` with the new output of one sample, and the last piece has the
        usage. The request is sent when the first piece is asked for. Closing the generator cancels it.
        """
        call = self._stub.GenerateStream(
            build_request(prompt, **options), timeout=timeout, metadata=self._metadata
        )
        try:
            yield from call
        finally:
            call.cancel()

    def statistics(self, *, timeout: float | None = None) -> pb.Statistics:
        """Return the server's model, its present load, and its token and acceptance counts so far."""
        return self._stub.GetStatistics(pb.GetStatisticsRequest(), timeout=timeout, metadata=self._metadata)

    def close(self) -> None:
        """Close the connection, which cancels any call that is under way."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def open_channel(api: Any, address: str, ca_certs: str | PathLike[str] | None) -> Any:
    """Open a channel to `address`. `api` is the module `grpc`, or `grpc.aio` for an asyncio channel."""
    scheme, _, target = address.rpartition("://")
    if scheme not in ("", "grpc", "grpcs"):
        raise InputError(f"{address} is no gRPC address. Give HOST:PORT, with the server's --grpc-port.")
    if scheme != "grpcs" and ca_certs is None:
        return api.insecure_channel(target.rstrip("/"), CHANNEL_OPTIONS)
    roots = None if ca_certs is None else Path(ca_certs).expanduser().read_bytes()
    return api.secure_channel(target.rstrip("/"), grpc.ssl_channel_credentials(roots), CHANNEL_OPTIONS)


def bearer(api_key: str | None) -> list[tuple[str, str]]:
    """Return the header that carries an API key, for gRPC or HTTP. The list is empty without a key."""
    return [("authorization", f"Bearer {api_key}")] if api_key else []


def build_request(
    prompt: Any,
    *,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    model: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = None,
    **sampling: Any,
) -> pb.GenerateRequest:
    """Convert the arguments of `Client.generate` to the protocol's request."""
    template = json.dumps(chat_template_kwargs) if chat_template_kwargs else None
    request = pb.GenerateRequest(
        raw=raw, chat_template_kwargs=template, model=model, parallel_tool_calls=parallel_tool_calls
    )
    try:
        request.tools.extend(_tool(tool["function"]) for tool in tools or ())
        if isinstance(tool_choice, str):
            request.tool_choice = tool_choice
        elif tool_choice:
            request.tool_name = tool_choice["function"]["name"]
    except (AttributeError, KeyError, TypeError, ValueError):
        example = '{"type": "function", "function": {"name": "f"}}'
        raise InputError(f"Each of tools, and a tool_choice that names one, looks like {example}.") from None
    if constraint := StructuredOutputsParams.parse(sampling.pop("structured_outputs", None)):
        sampling["structured_outputs"] = dataclasses.asdict(constraint) | {"json": _as_json(constraint.json)}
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
            request.chat.messages.extend(map(_message, prompt))
        else:
            request.tokens.CopyFrom(pb.TokenIds(ids=prompt))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"A prompt is text, or a list of ids or of messages with a role and text, not {prompt!r:.80}."
        ) from None
    return request


def _as_json(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value)


def _tool(function: Mapping[str, Any]) -> pb.Tool:
    return pb.Tool(
        name=function["name"],
        description=function.get("description"),
        parameters=_as_json(function.get("parameters")),
        strict=function.get("strict"),
    )


def _message(turn: Mapping[str, Any]) -> pb.Message:
    """Convert a message in OpenAI's form. Its tool calls may also be the `ToolCall`s of a response."""
    calls = turn.get("tool_calls") or ()
    message = pb.Message(
        role=turn["role"],
        content=turn.get("content") if calls else turn["content"],
        reasoning=turn.get("reasoning"),
        tool_call_id=turn.get("tool_call_id"),
    )
    for call in calls:
        if isinstance(call, pb.ToolCall):
            message.tool_calls.append(call)
        else:
            name, arguments = call["function"]["name"], _as_json(call["function"].get("arguments"))
            message.tool_calls.add(id=call.get("id"), name=name, arguments=arguments)
    return message
