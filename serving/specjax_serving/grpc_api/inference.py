"""The gRPC service `specjax.v1.Inference`, which `v1/inference.proto` defines and documents."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

from specjax.outputs import Delta, Logprob, Logprobs, SpeculationStats, ToolCall
from specjax.replies.tools import MAX_TOOLS, Tools
from specjax_serving.errors import Invalid
from specjax_serving.generation import Generation, likeliest
from specjax_serving.grpc_api.calls import Context, rpc, write
from specjax_serving.model import Prompt, Query, parse_json
from specjax_serving.service import Service
from specjax_serving.settings import MAX_MESSAGES
from specjax_serving.v1 import inference_pb2 as pb

_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class Inference:
    """The handlers of the service's calls."""

    def __init__(self, service: Service) -> None:
        self._service = service

    @rpc
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._service.generate(self._query(request, stream=False)) as generation:
            return await self._service.in_thread(_response, generation, await generation.whole())

    @rpc
    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with self._service.generate(self._query(request, stream=True)) as generation:
            async for delta in generation:
                await write(self._service, context, _response(generation, [delta]))

    @rpc
    async def GetStatistics(self, request: pb.GetStatisticsRequest, context: Context) -> pb.Statistics:
        model = self._service.model
        now = self._service.metrics.snapshot()
        return pb.Statistics(
            model=model.names[0],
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
        sampling = _given(request.sampling)
        if "structured_outputs" in sampling:
            sampling["structured_outputs"] = _given(sampling["structured_outputs"])
        tools = functools.partial(_tools, request) if request.tools or request.WhichOneof("choice") else None
        return Query([self._prompt(request)], sampling, request.model, stream, tools=tools)

    def _prompt(self, request: pb.GenerateRequest) -> Prompt:
        kind, tokenizer = request.WhichOneof("prompt"), self._service.model.loaded.tokenizer
        if kind is None:
            raise Invalid("The request has no prompt. Set text, chat or tokens.", "prompt")
        if kind == "tokens":
            return Prompt(kind, ids=request.tokens.ids)
        if kind == "text" and (request.raw or not (tokenizer and tokenizer.has_chat_template)):
            return Prompt(kind, text=request.text)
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
        return Prompt(kind, messages=[_message(message) for message in given], template_options=options)


def _given(message: Any) -> dict[str, Any]:
    """Return the fields that are set in a protobuf message, by name."""
    return {field.name: value for field, value in message.ListFields()}


def _message(message: pb.Message) -> dict[str, Any]:
    calls = [ToolCall(0, call.id, call.name, call.arguments).to_dict() for call in message.tool_calls]
    return _given(message) | {"content": message.content, "tool_calls": calls}


def _tools(request: pb.GenerateRequest) -> Tools | None:
    """Parse a request's tools by way of OpenAI's form."""
    functions = [_given(tool) for tool in request.tools[: MAX_TOOLS + 1]]
    for index, function in enumerate(functions):
        if "parameters" in function:
            function["parameters"] = parse_json(function["parameters"], f"tools[{index}].parameters", "tools")
    return Tools.parse(
        [{"function": function} for function in functions],
        {"function": {"name": request.tool_name}} if request.tool_name else request.tool_choice or None,
        request.parallel_tool_calls or not request.HasField("parallel_tool_calls"),
    )


def _response(generation: Generation, deltas: Sequence[Delta]) -> pb.GenerateResponse:
    """Build a response from deltas. The last response of a call also has the usage and prompt logprobs."""
    response = pb.GenerateResponse(
        outputs=[_output(delta, generation.params.logprobs or 0) for delta in deltas]
    )
    if generation.finished:
        usage, [request] = response.usage, generation.requests
        usage.prompt_tokens, usage.cached_tokens = generation.prompt_tokens, generation.cached_tokens
        usage.output_tokens = generation.output_tokens
        top = generation.params.prompt_logprobs or 0
        response.prompt_logprobs.extend(
            _position(scores, top) for scores in request.prompt_logprobs if scores
        )
    return response


def _output(delta: Delta, top: int) -> pb.Output:
    logprobs = [_position(scores, top) for scores in delta.logprobs or []]
    output = pb.Output(index=delta.index, text=delta.text, token_ids=delta.token_ids, logprobs=logprobs)
    output.reasoning, output.content = delta.reasoning, delta.content
    for call in delta.tool_calls:
        output.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments)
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
