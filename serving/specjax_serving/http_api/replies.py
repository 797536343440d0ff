"""The JSON of HTTP replies, whole and streamed, in OpenAI's form with vLLM's additions."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from specjax.outputs import Delta, Logprob, Logprobs, SpeculationStats, ToolCall, ToolCallDelta
from specjax_serving.generation import Generation, join_pieces, likeliest
from specjax_serving.http_api import bodies
from specjax_serving.service import Service

Json = dict[str, Any]


class Reply:
    """Builds the reply to one request. Each route has a subclass, which supplies the form of a choice.

    `prefix` begins the reply's id. `whole_kind` and `chunk_kind` are the `object` field of a whole reply and
    of a streamed chunk.
    """

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, service: Service, body: bodies.GenerationFields, request_id: str) -> None:
        self._model, self._body = service.model, body
        self._head = {
            "id": f"{self.prefix}-{request_id}",
            "created": int(time.time()),
            "model": body.model or self._model.names[0],
        }
        forced, asked = service.config.enable_force_include_usage, body.stream_options
        self._final_usage = forced or asked.include_usage
        self._running_usage = forced or (asked.include_usage and asked.continuous_usage_stats)
        self._begun: set[int] = set()
        as_ids = body.return_tokens_as_token_ids
        self._names_ids = service.config.return_tokens_as_token_ids if as_ids is None else as_ids

    def whole(self, generation: Generation, deltas: Sequence[Delta]) -> Json:
        """Return the reply to a request that is not streamed, from one delta for each sample."""
        choices = [self._choice(generation, delta, first=True) for delta in deltas]
        return {**self._head, "object": self.whole_kind, "choices": choices, **self._totals(generation)}

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        """Return the chunks to stream for a delta. After the last delta, one may follow with the usage."""
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        choices = self._opening(delta) if first else []
        choices.append(self._choice(generation, delta, first))
        head = {**self._head, "object": self.chunk_kind}
        usage = {"usage": self._usage(generation)} if self._running_usage else {}
        chunks = [{**head, "choices": [choice], **usage} for choice in choices]
        if generation.finished and self._final_usage:
            chunks.append({**head, "choices": [], **self._totals(generation)})
        return chunks

    def _opening(self, delta: Delta) -> list[Json]:
        """Return the choices to stream before a sample's first output."""
        return []

    def _choice(self, generation: Generation, delta: Delta, first: bool) -> Json:
        """Return the entry of `choices` for a delta. `first` is whether it is its sample's first."""
        stop_reason = delta.completion and delta.completion.stop_reason
        choice: Json = {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": stop_reason,
        }
        request = generation.request_of(delta.index)
        if self._body.return_token_ids:
            choice |= {"token_ids": delta.token_ids, "prompt_token_ids": request.prompt if first else None}
        if first and getattr(self._body, "prompt_logprobs", None) is not None:
            choice["prompt_logprobs"] = [
                scores and {token: dataclasses.asdict(score) for token, score in scores.items()}
                for scores in request.prompt_logprobs
            ]
        return choice

    def _name(self, token: int, text: str | None) -> str:
        """Return what a token is called in logprobs."""
        return f"token_id:{token}" if self._names_ids or text is None else text

    def _usage(self, generation: Generation) -> Json:
        prompt, output = generation.prompt_tokens, self._output_tokens(generation)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }

    def _output_tokens(self, generation: Generation) -> int:
        return generation.output_tokens

    def _totals(self, generation: Generation) -> Json:
        """Return the usage, and the acceptance metrics if the server speculates."""
        drafts = self._model.loaded.layout.max_drafts > 0
        metrics = {"metrics": {"speculative_decoding": _speculation(generation.stats)}} if drafts else {}
        return {"usage": self._usage(generation), **metrics}


class ChatReply(Reply):
    """The reply of `/v1/chat/completions`."""

    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: bodies.Chat

    def whole(self, generation: Generation, deltas: Sequence[Delta]) -> Json:
        reply = super().whole(generation, deltas)
        # A chat has one prompt, so the prompt's fields move from the choices to the top level.
        for choice in reply["choices"]:
            reply |= {
                name: choice.pop(name) for name in ("prompt_token_ids", "prompt_logprobs") if name in choice
            }
        return reply | self._prompt_text(generation)

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        extra = {} if self._begun else self._prompt_text(generation)
        first, *rest = super().chunks(generation, delta)
        return [first | extra, *rest]

    def _prompt_text(self, generation: Generation) -> Json:
        return {"prompt_text": generation.requests[0].prompt_text} if self._body.return_prompt_text else {}

    def _opening(self, delta: Delta) -> list[Json]:
        return [{"index": delta.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}]

    def _choice(self, generation: Generation, delta: Delta, first: bool) -> Json:
        reply_formats = self._model.engine.inputs.reply_formats
        assert reply_formats is not None  # A chat needs a tokenizer, and a model with one has these.
        if not self._body.include_reasoning and reply_formats.reasoning_parser != "none":
            # As in vLLM, the ids and the logprobs are left out too, since they would reveal the thinking.
            delta = dataclasses.replace(delta, reasoning="", token_ids=[], logprobs=None)
        choice, top = super()._choice(generation, delta, first), generation.params.logprobs or 0
        message: Json = {"content": delta.content}
        # Many clients still read reasoning_content, which is vLLM's older name for the field.
        if delta.reasoning:
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if self._body.stream and delta.tool_call_deltas:
            message["tool_calls"] = [_call_chunk(piece) for piece in join_pieces(delta.tool_call_deltas)]
        elif not self._body.stream and delta.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in delta.tool_calls]
        if len(message) > 1:
            message["content"] = delta.content or None
        choice |= {"delta": message} if self._body.stream else {"message": {"role": "assistant", **message}}
        # If the request names a tool, OpenAI's finish reason stays "stop".
        named = isinstance(self._body.tool_choice, dict)
        if delta.completion and delta.completion.tool_calls and delta.finish_reason == "stop" and not named:
            choice["finish_reason"] = "tool_calls"

        def entry(token: int, score: Logprob) -> Json:
            own = list(reply_formats.token_bytes(token))
            return {"token": self._name(token, score.decoded_token), "logprob": _finite(score), "bytes": own}

        content = [
            {**entry(token, scores[token]), "top_logprobs": [entry(*pair) for pair in likeliest(scores, top)]}
            for token, scores in zip(delta.token_ids, delta.logprobs or [], strict=False)
        ]
        return choice | {"logprobs": None if delta.logprobs is None else {"content": content}}


class TextReply(Reply):
    """The reply of `/v1/completions`."""

    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    _body: bodies.Text

    def __init__(self, service: Service, body: bodies.Text, request_id: str) -> None:
        super().__init__(service, body, request_id)
        self._offsets: Counter[int] = Counter()

    def _output_tokens(self, generation: Generation) -> int:
        return 0 if self._body.only_echoes else generation.output_tokens

    def _choice(self, generation: Generation, delta: Delta, first: bool) -> Json:
        body, tokenizer = self._body, self._model.loaded.tokenizer
        request = generation.request_of(delta.index)
        if body.only_echoes:
            delta = dataclasses.replace(delta, text="", token_ids=[], logprobs=[])
        text = delta.text
        scored: list[tuple[int, Logprobs | None]] = list(
            zip(delta.token_ids, delta.logprobs or [], strict=False)
        )
        if body.echo and first:
            given = body.prompts[delta.index // generation.params.n]
            as_given = isinstance(given, str) and body.truncate_prompt_tokens is None
            text = (given if as_given else tokenizer.decode(request.prompt) if tokenizer else "") + text
            scored = [*zip(request.prompt, request.prompt_logprobs, strict=False), *scored]
        logprobs = None if body.logprobs is None else self._logprobs(delta.index, scored)
        return super()._choice(generation, delta, first) | {"text": text, "logprobs": logprobs}

    def _logprobs(self, index: int, scored: list[tuple[int, Logprobs | None]]) -> Json:
        tokenizer = self._model.loaded.tokenizer
        names = [self._name(token, tokenizer.decode([token]) if tokenizer else None) for token, _ in scored]
        *offsets, self._offsets[index] = itertools.accumulate(map(len, names), initial=self._offsets[index])
        return {
            "tokens": names,
            "text_offset": offsets,
            "token_logprobs": [scores and _finite(scores[token]) for token, scores in scored],
            # If tokens share a name, `reversed` keeps the actual token, or else the likeliest.
            "top_logprobs": [
                scores
                and {
                    self._name(token, score.decoded_token): _finite(score)
                    for token, score in reversed(scores.items())
                }
                for _, scores in scored
            ],
        }


def _call_chunk(piece: ToolCallDelta) -> Json:
    """Return an entry of a chunk's `tool_calls`. Only a call's first entry names it."""
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index, **ToolCall(piece.index, piece.id, piece.name, piece.arguments).to_dict()}


def _finite(score: Logprob) -> float:
    """Return the logprob with vLLM's floor of -9999, since JSON has no infinity."""
    return max(score.logprob, -9999.0)


def _speculation(stats: SpeculationStats) -> Json:
    """Return the acceptance metrics. Entry i of the histogram counts the drafts with i tokens accepted."""
    reached = [stats.num_drafts, *stats.num_accepted_tokens_per_pos, 0]
    return {
        "mean_acceptance_length": stats.mean_accepted_length,
        "draft_acceptance_rate": stats.num_accepted_tokens / max(stats.num_draft_tokens, 1),
        "acceptance_histogram": [here - beyond for here, beyond in itertools.pairwise(reached)],
        "num_spec_steps": stats.num_drafts,
        "num_spec_tokens": len(stats.num_accepted_tokens_per_pos),
        "num_draft_tokens": stats.num_draft_tokens,
        "num_verified_draft_tokens": stats.num_draft_tokens,
        "num_accepted_draft_tokens": stats.num_accepted_tokens,
    }
