"""A request's settings: how it samples tokens, and where it stops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from specjax.config.base import Positive, Settings
from specjax.config.structured import StructuredOutputsParams
from specjax.errors import InputError

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_BAD_WORDS = 1024

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class SamplingParams(Settings):
    """vLLM's sampling parameters, with vLLM's defaults. `docs/usage.md` gives their ranges."""

    unsupported = frozenset({"truncate_prompt_tokens"})

    n: Annotated[int, Field(ge=1, le=16384)] = 1
    """The number of outputs to sample."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    """The sampling temperature, from 0 (greedy) to 2."""
    top_k: Annotated[int, Field(ge=-1)] = 0
    """Sample only among this many of the likeliest tokens. 0 and -1 keep all tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only among the likeliest tokens whose probabilities add up to this."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Drop tokens whose probability is below this fraction of the likeliest token's."""
    seed: int | None = None
    """The random seed. A seed gives the same text with any drafter."""
    presence_penalty: _Penalty = 0.0
    """Subtract this, from -2 to 2, from the logit of each token that the output already has."""
    frequency_penalty: _Penalty = 0.0
    """Subtract this, from -2 to 2, from a token's logit for each time that the output has the token."""
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    """A value above 1 discourages the tokens that the prompt or the output already has."""
    logit_bias: dict[int, float] = Field(default_factory=dict)
    """Numbers to add to the logits of given token ids, such as {"42": -100}."""
    allowed_token_ids: Annotated[Sequence[int], Field(min_length=1)] | None = None
    """A token id that may be generated. If any are given, no other token is."""
    bad_words: Annotated[Sequence[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_BAD_WORDS)] = ()
    """A word or phrase that is not to be generated. Several may be given."""
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None
    """The most tokens of thinking, after which the model has to answer. -1 sets no limit."""
    min_tokens: Annotated[int, Field(ge=0)] = 0
    """The fewest tokens to generate before the output may stop."""
    max_tokens: Positive | None = 16
    """The most tokens to generate."""
    stop: Annotated[Sequence[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_STOPS)] = ()
    """A string that ends the output. Up to 64 may be given."""
    stop_token_ids: Annotated[Sequence[int], Field(max_length=128)] = ()
    """A token id that ends the output. Several may be given."""
    ignore_eos: bool = False
    """Keep generating after the model's end-of-text token."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token at the end of the text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    detokenize: bool = True
    """Turn the output into text. Without this, a completion has only its token ids."""
    logprobs: _LogprobCount | None = None
    """Report the log probability of each output token, and of this many of the likeliest tokens."""
    prompt_logprobs: _LogprobCount | None = None
    """Report the log probability of each prompt token, and of this many of the likeliest tokens."""
    max_speculative_tokens: Annotated[int, Field(ge=0)] | None = None
    """The most drafts that a request verifies in one round. 0 turns speculation off."""
    structured_outputs: StructuredOutputsParams | None = None
    """A constraint that the reply must match, such as {"regex": "[0-9]+"}."""

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _as_constraint(cls, value: Any) -> Any:
        return StructuredOutputsParams.parse(value)

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        if value is None:
            return ()
        return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_mapping(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("logit_bias")
    @classmethod
    def _bound_bias(cls, bias: dict[int, float]) -> dict[int, float]:
        return {token: min(max(value, -100.0), 100.0) for token, value in bias.items()}

    @field_validator("temperature")
    @classmethod
    def _floor_temperature(cls, value: float) -> float:
        return max(value, 0.01) if value else 0.0

    @field_validator("seed", "thinking_token_budget")
    @classmethod
    def _unset(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.n > 1 and self.temperature == 0:
            raise InputError(
                f"n={self.n} would repeat one text at temperature 0. Set n=1 or a temperature.", "n"
            )
        if self.stop and not self.detokenize:
            raise InputError("Stop strings need detokenize=True. Use stop_token_ids.", "stop")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}. Lower it.", "min_tokens"
            )
        return self
