"""What generation returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the target, before bias, penalties and temperature."""

    logprob: float
    rank: int
    decoded_token: str | None


Logprobs = dict[int, Logprob]  # At one position: the actual token first, then the likeliest ones.


@dataclass(frozen=True)
class SpeculationStats:
    """Counted as vLLM does: a draft is one round in which a request had draft tokens to verify."""

    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens_per_pos: tuple[int, ...] = ()

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.num_accepted_tokens_per_pos)

    @property
    def mean_accepted_length(self) -> float:
        """Tokens gained per draft, with the one that the target adds."""
        return 1 + self.num_accepted_tokens / max(self.num_drafts, 1)

    @property
    def per_position_acceptance_rate(self) -> list[float]:
        """The share of drafts that were right up to each position."""
        return [count / max(self.num_drafts, 1) for count in self.num_accepted_tokens_per_pos]

    @classmethod
    def total(cls, parts: Iterable[SpeculationStats]) -> SpeculationStats:
        stats = list(parts)
        by_position = zip_longest(*(part.num_accepted_tokens_per_pos for part in stats), fillvalue=0)
        return cls(
            sum(part.num_drafts for part in stats),
            sum(part.num_draft_tokens for part in stats),
            tuple(map(sum, by_position)),
        )


@dataclass(frozen=True)
class ToolCall:
    index: int  # Among its reply's calls.
    id: str
    name: str
    arguments: str  # A JSON object.

    def to_dict(self) -> dict[str, Any]:
        """In OpenAI's form."""
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass(frozen=True)
class Completion:
    """One of a prompt's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None  # The stop string or stop id; None for the model's own end of text.
    logprobs: list[Logprobs] | None
    stats: SpeculationStats
    # `text` in parts, without their markers. If nothing is parsed, `content` is all of it.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    error: str | None = None  # Why it was aborted, unless its caller asked for that.

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the conversation."""
        parts = {"reasoning": self.reasoning, "tool_calls": [call.to_dict() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.content, **{k: v for k, v in parts.items() if v}}

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(
            options[token].logprob for options, token in zip(self.logprobs, self.token_ids, strict=True)
        )


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # The first token has none.
    outputs: list[Completion]
    num_cached_tokens: int


@dataclass(frozen=True)
class Delta:
    """What one round added to sample `index`. A sample's deltas join to its completion."""

    index: int
    text: str  # Whole characters, and never the start of a stop string.
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    draft_spans: list[tuple[int, int]]  # The ranges of `text` that came from accepted drafts.
    completion: Completion | None  # Set on a sample's last delta.
    # The parts may lag behind `text`. A call comes whole.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None
