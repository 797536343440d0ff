"""The gRPC service `specjax.v1.Inference`, which `v1/inference.proto` defines and documents."""

from __future__ import annotations

import dataclasses
import functools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from specjax.outputs import Delta, Logprob, Logprobs, SpeculationStats, ToolCall
from specjax.replies.tools import MAX_TOOLS, Tools
from specjax_serving.errors import Invalid
from specjax_serving.generation import Generation, likeliest
from specjax_serving.grpc_api.calls import Context, rpc, write
from specjax_serving.model import Prompt, Query, parse_json
from specjax_serving.service import Service
from specjax_serving.settings import MAX_ID_LENGTH, MAX_MESSAGES
from specjax_serving.v1 import inference_pb2 as pb

_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}

_WithPrompt = pb.GenerateRequest | pb.ScoreRequest | pb.TokenizeRequest


class Inference:
    """The handlers of the service's calls."""

    def __init__(self, service: Service) -> None:
        self._service = service

    @rpc
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        name = _request_id(request.request_id)
        async with self._service.generate(self._query(request, stream=False)) as generation:
            deltas = await generation.whole()
            whole = [dataclasses.replace(delta, tool_call_deltas=[]) for delta in deltas]
            return await self._service.in_thread(_response, name, generation, whole)

    @rpc
    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        name = _request_id(request.request_id)
        async with self._service.generate(self._query(request, stream=True)) as generation:
            async for delta in generation:
                await write(self._service, context, _response(name, generation, [delta]))

    @rpc
    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        name, prompt = _request_id(request.request_id), _prompt(request)
        options = {"add_generation_prompt": False, **prompt.template_options}
        query = Query(
            [dataclasses.replace(prompt, template_options=options, **_truncation(request))],
            # The engine generates at least one token, which the response leaves out.
            {"max_tokens": 1, "temperature": 0, "prompt_logprobs": request.prompt_logprobs},
            request.model,
            use_defaults=False,
            tools=functools.partial(_tools, request) if request.tools else None,
            cache_salt=_optional(request, "cache_salt"),
            priority=request.priority,
        )
        async with self._service.generate(query) as generation:
            await generation.whole()
            return await self._service.in_thread(_scores, name, generation)

    @rpc
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        name, model = _request_id(request.request_id), self._service.model
        model.check_name(request.model)

        def answer() -> pb.TokenizeResponse:
            ids = model.encode(_prompt(request), _tools(request)).token_ids
            texts = [model.tokenizer.decode([token]) for token in ids] if request.return_token_strs else None
            return pb.TokenizeResponse(
                token_ids=ids, token_strs=texts, max_model_len=model.max_len, request_id=name
            )

        return await self._service.in_thread(answer)

    @rpc
    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        name, model = _request_id(request.request_id), self._service.model
        model.check_name(request.model)
        text = await self._service.in_thread(
            model.decode, "token_ids", request.token_ids, request.skip_special_tokens
        )
        return pb.DetokenizeResponse(text=text, request_id=name)

    @rpc
    async def GetStatistics(self, request: pb.GetStatisticsRequest, context: Context) -> pb.Statistics:
        model = self._service.model
        now = self._service.metrics.snapshot()
        return pb.Statistics(
            model=model.names[0],
            model_path=model.loaded.config.model,
            max_model_len=model.max_len,
            num_speculative_tokens=model.loaded.layout.max_drafts,
            backend=model.loaded.layout.ops.description,
            uptime_seconds=time.time() - self._service.started,
            running_requests=now.running,
            waiting_requests=now.waiting,
            kv_cache_usage=now.cache_usage,
            prompt_tokens=now.prompt_tokens,
            cached_tokens=now.cached_tokens,
            output_tokens=now.output_tokens,
            preemptions=now.preemptions,
            speculation=_speculation(now.speculation),
        )

    def _query(self, request: pb.GenerateRequest, stream: bool) -> Query:
        loaded, sampling = self._service.model.loaded, _given(request.sampling)
        if 0 < len(allowed := request.sampling.allowed_token_ids) <= loaded.layout.vocab_size:
            sampling["allowed_token_ids"] = list(allowed)  # A longer list is refused without being copied.
        if "structured_outputs" in sampling:
            sampling["structured_outputs"] = _given(sampling["structured_outputs"])
        has_template = bool(loaded.tokenizer and loaded.tokenizer.has_chat_template)
        prompt = _prompt(request, as_chat=has_template and not request.raw)
        has_tools = request.tools or request.WhichOneof("choice")
        return Query(
            [dataclasses.replace(prompt, **_truncation(request))],
            sampling,
            request.model,
            stream,
            tools=functools.partial(_tools_with_choice, request) if has_tools else None,
            cache_salt=_optional(request, "cache_salt"),
            priority=request.priority,
        )


def _request_id(given: str) -> str:
    if len(given) > MAX_ID_LENGTH:
        raise Invalid(f"request_id may have at most {MAX_ID_LENGTH} characters.", "request_id")
    return given or uuid.uuid4().hex


def _prompt(request: _WithPrompt, as_chat: bool = False) -> Prompt:
    """Convert a request's prompt. With `as_chat`, text becomes a user's message."""
    kind = request.WhichOneof("prompt")
    special = None if isinstance(request, pb.GenerateRequest) else _optional(request, "add_special_tokens")
    if kind is None:
        fields = ", ".join(field.name for field in request.DESCRIPTOR.oneofs_by_name["prompt"].fields)
        raise Invalid(f"The request has no prompt. Set one of {fields}.", "prompt")
    if kind == "tokens":
        return Prompt(kind, ids=getattr(request, kind).ids)
    if kind == "text" and not as_chat:
        return Prompt(kind, text=request.text, add_special_tokens=special)
    given = (
        request.chat.messages[: MAX_MESSAGES + 1]
        if kind == "chat"
        else [pb.Message(role="user", content=request.text)]
    )
    if not all(message.role for message in given):
        raise Invalid('Each message needs a role, such as "user".', kind)
    if sum(len(message.tool_calls) for message in given) > MAX_MESSAGES:
        raise Invalid(f"A chat may have at most {MAX_MESSAGES} tool calls.", kind)
    field = "chat_template_kwargs"
    options = parse_json(request.chat_template_kwargs or "{}", field, field)
    messages = [_message(message) for message in given]
    return Prompt(kind, messages=messages, template_options=options, add_special_tokens=special)


def _truncation(request: pb.GenerateRequest | pb.ScoreRequest) -> dict[str, Any]:
    """Return the fields of a `Prompt` that say how to truncate it."""
    if request.truncation_side not in pb.TruncationSide.values():
        raise Invalid("truncation_side must be the left or the right.", "truncation_side")
    side = "right" if request.truncation_side == pb.TRUNCATION_SIDE_RIGHT else "left"
    return {"truncate_to": _optional(request, "truncate_prompt_tokens"), "truncation_side": side}


def _optional(message: Any, field: str) -> Any:
    """Return the value of an optional field, or None if it is not set."""
    return getattr(message, field) if message.HasField(field) else None


def _given(message: Any) -> dict[str, Any]:
    """Return the fields that are set in a protobuf message, by name."""
    return {field.name: value for field, value in message.ListFields()}


def _message(message: pb.Message) -> dict[str, Any]:
    calls = [ToolCall(0, call.id, call.name, call.arguments).to_dict() for call in message.tool_calls]
    return _given(message) | {"content": message.content, "tool_calls": calls}


def _tools(request: _WithPrompt, choice: Any = None, parallel: bool = True) -> Tools | None:
    """Parse a request's tools by way of OpenAI's form."""
    functions = [_given(tool) for tool in request.tools[: MAX_TOOLS + 1]]
    for index, function in enumerate(functions):
        if "parameters" in function:
            function["parameters"] = parse_json(function["parameters"], f"tools[{index}].parameters", "tools")
    return Tools.parse([{"function": function} for function in functions], choice, parallel)


def _tools_with_choice(request: pb.GenerateRequest) -> Tools | None:
    return _tools(
        request,
        {"function": {"name": request.tool_name}} if request.tool_name else request.tool_choice or None,
        request.parallel_tool_calls or not request.HasField("parallel_tool_calls"),
    )


def _response(request_id: str, generation: Generation, deltas: Sequence[Delta]) -> pb.GenerateResponse:
    """Build a response from deltas. The last response of a call also has the usage and prompt logprobs."""
    response = pb.GenerateResponse(
        outputs=[_output(delta, generation.params.logprobs or 0) for delta in deltas], request_id=request_id
    )
    if generation.finished:
        usage = response.usage
        usage.prompt_tokens, usage.cached_tokens = generation.prompt_tokens, generation.cached_tokens
        usage.output_tokens = generation.output_tokens
        response.prompt_logprobs.extend(_prompt_positions(generation))
    return response


def _scores(request_id: str, generation: Generation) -> pb.ScoreResponse:
    positions = _prompt_positions(generation)
    return pb.ScoreResponse(
        token_ids=generation.requests[0].prompt,
        prompt_logprobs=positions,
        cumulative_logprob=sum(position.token.logprob for position in positions),
        request_id=request_id,
    )


def _prompt_positions(generation: Generation) -> list[pb.Position]:
    [request], top = generation.requests, generation.params.prompt_logprobs or 0
    return [_position(scores, top) for scores in request.prompt_logprobs if scores]


def _output(delta: Delta, top: int) -> pb.Output:
    logprobs = [_position(scores, top) for scores in delta.logprobs or []]
    output = pb.Output(index=delta.index, text=delta.text, token_ids=delta.token_ids, logprobs=logprobs)
    output.reasoning, output.content = delta.reasoning, delta.content
    for call in delta.tool_calls:
        output.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments)
    for piece in delta.tool_call_deltas:
        output.tool_call_deltas.add(
            index=piece.index, id=piece.id, name=piece.name, arguments=piece.arguments
        )
    if done := delta.completion:
        output.finish_reason = _REASONS.get(done.finish_reason, pb.FINISH_REASON_UNSPECIFIED)
        output.speculation.CopyFrom(_speculation(done.stats))
        if isinstance(done.stop_reason, str):
            output.stop_string = done.stop_reason
        elif done.stop_reason is not None:
            output.stop_token_id = done.stop_reason
    return output


def _position(scores: Logprobs, top: int) -> pb.Position:
    """Convert the logprobs at one position: the actual token's, and those of the `top` likeliest."""

    def entry(token: int, score: Logprob) -> pb.Logprob:
        return pb.Logprob(token_id=token, text=score.decoded_token, logprob=score.logprob, rank=score.rank)

    return pb.Position(
        token=entry(*next(iter(scores.items()))), top=[entry(*pair) for pair in likeliest(scores, top)]
    )


def _speculation(stats: SpeculationStats) -> pb.Speculation:
    return pb.Speculation(
        **{field.name: getattr(stats, field.name) for field in pb.Speculation.DESCRIPTOR.fields}
    )
