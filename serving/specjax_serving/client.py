"""A small client for `specjax.v1`."""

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

        `options` are `raw`, `chat_template_kwargs`, `model`, the fields of `Sampling`, and `tools`,
        `tool_choice` and `parallel_tool_calls` in OpenAI's form.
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
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = None,
    **sampling: Any,
) -> pb.GenerateRequest:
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
