"""A Python client for the `specjax.v1` gRPC protocol, and the conversion of its arguments to messages."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from specjax.config import StructuredOutputsParams
from specjax.errors import InputError, suggest
from specjax_serving.v1 import inference_pb2 as pb
from specjax_serving.v1.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
Request = TypeVar("Request", pb.GenerateRequest, pb.ScoreRequest, pb.TokenizeRequest, pb.DetokenizeRequest)
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
_SIDES = {"left": pb.TRUNCATION_SIDE_LEFT, "right": pb.TRUNCATION_SIDE_RIGHT}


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
            **options: Any field of the protocol's `Sampling` message. Also `raw`, `chat_template_kwargs`,
                `model`, `request_id`, `cache_salt`, `priority`, `truncate_prompt_tokens` and
                `truncation_side` ("left" or "right"). Also `tools`, `tool_choice` and `parallel_tool_calls`,
                in OpenAI's form.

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

    def score(self, prompt: Prompt, *, timeout: float | None = None, **options: Any) -> pb.ScoreResponse:
        """Return the log probability of each token of a prompt, from its second token on.

        Args:
            prompt: Text, which is taken as it is, a list of messages or a list of token ids.
            timeout: The seconds after which the call fails.
            **options: Any other field of the protocol's `ScoreRequest`, in the form that `generate` takes.
                `prompt_logprobs` is the number of alternatives to give at each position.
        """
        request = _with_prompt(_build(pb.ScoreRequest, options), prompt)
        return self._stub.Score(request, timeout=timeout, metadata=self._metadata)

    def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], *, timeout: float | None = None, **options: Any
    ) -> pb.TokenizeResponse:
        """Return the `token_ids` of text, which is taken as it is, or of a list of messages.

        `options` are the other fields of the protocol's `TokenizeRequest`, in the form that `generate` takes.
        """
        request = _with_prompt(_build(pb.TokenizeRequest, options), prompt)
        return self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata)

    def detokenize(
        self, token_ids: Sequence[int], *, timeout: float | None = None, **options: Any
    ) -> pb.DetokenizeResponse:
        """Return the `text` of token ids. `options` are the other fields of `DetokenizeRequest`."""
        request = _build(pb.DetokenizeRequest, options | {"token_ids": token_ids})
        return self._stub.Detokenize(request, timeout=timeout, metadata=self._metadata)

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


def build_request(prompt: Any, **options: Any) -> pb.GenerateRequest:
    """Convert the arguments of `Client.generate` to the protocol's request."""
    if (choice := options.get("tool_choice")) is not None and not isinstance(choice, str):
        del options["tool_choice"]
        with _tool_errors():
            options["tool_name"] = choice["function"]["name"] if choice else None
    if constraint := StructuredOutputsParams.parse(options.pop("structured_outputs", None)):
        options["structured_outputs"] = dataclasses.asdict(constraint) | {"json": _as_json(constraint.json)}
    request = _with_prompt(_build(pb.GenerateRequest, options), prompt)
    # The protocol cannot tell an empty list from none, which would allow every token.
    if options.get("allowed_token_ids") is not None and not request.sampling.allowed_token_ids:
        raise InputError("allowed_token_ids is empty. Give some ids, or leave it out.", "allowed_token_ids")
    return request


def _build(kind: type[Request], options: Mapping[str, Any]) -> Request:
    """Make a request without its prompt. Each option is one of its fields, or a field of its `sampling`."""
    request, fields = kind(), set(kind.DESCRIPTOR.fields_by_name)
    own = fields - {"text", "chat", "tokens", "sampling"}
    sampling = set(pb.Sampling.DESCRIPTOR.fields_by_name) if "sampling" in fields else set()
    for name, value in options.items():
        if name not in own and name not in sampling:
            raise InputError(f"Unknown setting {name!r}. {suggest(name, sorted(own | sampling))}", name)
        try:
            field: Any = {name: _convert(name, value)}
            request.MergeFrom(kind(**(field if name in own else {"sampling": pb.Sampling(**field)})))
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}={value!r:.80} is not valid: {error}.", name) from None
    return request


def _convert(name: str, value: Any) -> Any:
    """Convert an option from the form that the OpenAI API has to the protocol's."""
    if name == "chat_template_kwargs":
        return json.dumps(value) if value else None
    if name == "tools":
        with _tool_errors():
            return [_tool(tool["function"]) for tool in value or ()]
    if name == "truncation_side" and isinstance(value, str):
        if value not in _SIDES:
            raise ValueError('it should be "left" or "right"')
        return _SIDES[value]
    return [value] if name in ("stop", "bad_words") and isinstance(value, str) else value


@contextmanager
def _tool_errors() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError):
        example = '{"type": "function", "function": {"name": "f"}}'
        raise InputError(f"Each of tools, and a tool_choice that names one, looks like {example}.") from None


def _with_prompt(request: Any, prompt: Any) -> Any:
    """Put a prompt into a request, and return the request."""
    try:
        if isinstance(prompt, str):
            request.text = prompt
        elif len(prompt) and isinstance(prompt[0], Mapping):
            request.chat.messages.extend(map(_message, prompt))
        else:
            request.tokens.CopyFrom(pb.TokenIds(ids=prompt))
    except (AttributeError, KeyError, TypeError, ValueError):
        ids = "of ids or " if hasattr(request, "tokens") else ""
        raise InputError(
            f"A prompt is text, or a list {ids}of messages with a role and text, not {prompt!r:.80}."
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
