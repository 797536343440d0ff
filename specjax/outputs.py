"""The results of generation: whole completions, streamed deltas, logprobs and acceptance counts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the target, before logit bias, penalties and temperature.

    Attributes:
        logprob: The natural logarithm of the token's probability.
        rank: The token's place in the vocabulary by probability. The likeliest token has rank 1.
        decoded_token: The token's text, or None if the model has no tokenizer.
    """

    logprob: float
    rank: int
    decoded_token: str | None


# The logprobs at one position, by token id. The actual token comes first, then the likeliest ones.
Logprobs = dict[int, Logprob]


@dataclass(frozen=True)
class SpeculationStats:
    """How many draft tokens the target verified and accepted, counted as vLLM counts them.

    Attributes:
        num_drafts: The rounds in which a request had draft tokens to verify. In these names, as in vLLM's, "a
            draft" is all the tokens that one round proposes for one request.
        num_draft_tokens: The draft tokens that were verified in those rounds.
        num_accepted_tokens_per_pos: For each position in a draft, how often its token was accepted.
    """

    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens_per_pos: tuple[int, ...] = ()

    @property
    def num_accepted_tokens(self) -> int:
        """The number of draft tokens that were accepted, at all positions."""
        return sum(self.num_accepted_tokens_per_pos)

    @property
    def mean_accepted_length(self) -> float:
        """The mean number of tokens gained per draft, including the one that the target adds."""
        return 1 + self.num_accepted_tokens / max(self.num_drafts, 1)

    @property
    def per_position_acceptance_rate(self) -> list[float]:
        """For each position, the share of drafts that were accepted up to and including it."""
        return [count / max(self.num_drafts, 1) for count in self.num_accepted_tokens_per_pos]

    @classmethod
    def total(cls, parts: Iterable[SpeculationStats]) -> SpeculationStats:
        """Add up the counts of several samples or engines."""
        stats = list(parts)
        by_position = zip_longest(*(part.num_accepted_tokens_per_pos for part in stats), fillvalue=0)
        return cls(
            sum(part.num_drafts for part in stats),
            sum(part.num_draft_tokens for part in stats),
            tuple(map(sum, by_position)),
        )


@dataclass(frozen=True)
class LearningResult:
    """The outcome of one attempt to improve the drafter from captured traffic.

    Attributes:
        swapped: Whether the drafter that was trained has taken the place of the one before.
        version: The version that is served now. The original drafter is version 0.
        accepted_length_before: The old drafter's mean accepted length on the held-out answers, at a fixed N
            and without the lookup. It is None if the attempt ended before anything was compared.
        accepted_length_after: The same figure for the drafter that was trained, swapped in or not.
        num_answers: The answers that it was trained on.
        num_held_out: The answers that it was judged on.
        steps: The steps of the optimiser.
        seconds: How long the attempt took.
        message: The outcome in words, as it is logged.
    """

    swapped: bool
    version: int
    accepted_length_before: float | None
    accepted_length_after: float | None
    num_answers: int
    num_held_out: int
    steps: int
    seconds: float
    message: str


@dataclass(frozen=True)
class ToolCall:
    """A call of a function that the model made in its reply.

    Attributes:
        index: The call's position among the calls of its reply.
        id: The id to send back as `tool_call_id` with the function's result.
        name: The function's name.
        arguments: The arguments, as the text of a JSON object.
    """

    index: int
    id: str
    name: str
    arguments: str

    def to_dict(self) -> dict[str, Any]:
        """Return the call in OpenAI's form, as an entry of a message's `tool_calls`."""
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a tool call that the model is still writing.

    The pieces of a call that ends well join to the `arguments` of the `ToolCall` with the same id. A call
    that is cut off or garbled gives no `ToolCall`, and its pieces never join to valid JSON.

    Attributes:
        index: The call's position among the calls that the reply has begun.
        id: The call's id.
        name: The function's name in the call's first piece, and None in the others.
        arguments: The next part of the text of the arguments.
    """

    index: int
    id: str
    name: str | None
    arguments: str


@dataclass(frozen=True)
class Completion:
    """One finished reply to a prompt. A request has `n` of these, one for each sample.

    Attributes:
        index: The sample's number, from 0 to `n` - 1.
        text: The generated text.
        token_ids: The generated tokens.
        finish_reason: "stop" if the reply ended by itself or by a stop rule, "length" if it reached
            `max_tokens` or the end of the context, and "abort" if it was cancelled or failed.
        stop_reason: The stop string or stop token id that ended the reply. It is None for the model's own
            end-of-text token.
        logprobs: The logprobs at each generated token, or None if the request asked for none.
        stats: How many of this sample's drafts were verified and accepted.
        reasoning: The model's thinking, parsed out of `text`, without its markers.
        content: The answer, without thinking and tool calls. If nothing is parsed, it is all of `text`.
        tool_calls: The tool calls parsed out of `text`.
        error: Why the sample was aborted, unless its caller asked for the abort.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None
    logprobs: list[Logprobs] | None
    stats: SpeculationStats
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    error: str | None = None

    def finished(self) -> bool:
        """Whether the reply has ended, which is true of every `Completion`. vLLM's class has this method."""
        return self.finish_reason is not None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, ready to be appended to the conversation."""
        parts = {"reasoning": self.reasoning, "tool_calls": [call.to_dict() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.content, **{k: v for k, v in parts.items() if v}}

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of the generated tokens' logprobs, or None if the request asked for no logprobs."""
        if self.logprobs is None:
            return None
        return sum(
            options[token].logprob for options, token in zip(self.logprobs, self.token_ids, strict=True)
        )


CompletionOutput = Completion  # vLLM's name for the class.


@dataclass(frozen=True)
class RequestOutput:
    """The result for one prompt.

    Attributes:
        prompt: The prompt's text after any chat template, or None if it was given as token ids.
        prompt_token_ids: The prompt's tokens.
        prompt_logprobs: The logprobs at each prompt token, or None if the request asked for none. The first
            token's entry is None, since nothing predicts it.
        outputs: A `Completion` for each of the `n` samples.
        num_cached_tokens: How many of the prompt's tokens were found in the prefix cache.
        request_id: "0" for the first prompt of an `LLM`'s calls of `generate` and `chat`, "1" for the next,
            and so on. Comparisons of results leave it out.
        finished: Whether every sample has ended. This is true of all that `generate` and `chat` return.
    """

    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[Completion]
    num_cached_tokens: int
    request_id: str = field(default="", compare=False)
    finished: bool = True


@dataclass(frozen=True)
class Delta:
    """What one round added to a streamed sample. Joined together, a sample's deltas give its completion.

    Attributes:
        index: The sample's number, from 0 to `n` - 1.
        text: The new text. Part of a character, or text that could be the start of a stop string, is held
            back for a later delta.
        token_ids: The new tokens.
        logprobs: The logprobs at each new token, or None if the request asked for none.
        draft_spans: The (start, end) ranges of `text` that came from accepted drafts.
        completion: The whole reply on a sample's last delta, and None before that.
        reasoning: The new thinking. Like `content` and `tool_calls`, it may lag behind `text`.
        content: The new part of the answer.
        tool_calls: The calls that were completed. A call is never split between deltas.
        tool_call_deltas: The new pieces of calls, for showing a long call while it is being written.
    """

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    draft_spans: list[tuple[int, int]]
    completion: Completion | None
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the sample ended, or None if it goes on."""
        return self.completion.finish_reason if self.completion else None
