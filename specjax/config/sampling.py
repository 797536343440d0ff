"""A request's settings: how it samples tokens, and where it stops."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from specjax.config.base import Positive, Settings
from specjax.config.editable import EditableField
from specjax.config.structured import GUIDED_FIELDS, StructuredOutputsParams, guided_field_error
from specjax.errors import InputError, suggest

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_BAD_WORDS = 1024

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_TUPLES = "stop", "stop_token_ids", "bad_words"

# vLLM's fields that are accepted with any value, since they change no token and no text. The first four tune
# how vLLM stores and hands over its results. The last removes spaces that no supported tokenizer adds.
_WITHOUT_EFFECT = (
    "flat_logprobs",
    "output_kind",
    "skip_clone",
    "stream_interval",
    "spaces_between_special_tokens",
)
# The fields of this and earlier releases of vLLM that specjax lacks, each with the values that ask for
# nothing, besides None and False.
_UNSUPPORTED: dict[str, list[Any]] = {
    "best_of": [1],
    "extra_args": [{}],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "output_text_buffer_length": [0],
    "prompt_logprob_start": [0],
    "prompt_logprob_token_ids": [],
    "repetition_detection": [],
    "routed_experts_prompt_start": [0],
    "skip_reading_prefix_cache": [],
    "trace_decode_token_ids": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [],
    "watermarking": [],
    **{name: [] for name in ("guided_decoding", *GUIDED_FIELDS)},
}
_ADVICE = {
    "guided_decoding": "As in vLLM, give structured_outputs=StructuredOutputsParams(...) instead.",
    "skip_reading_prefix_cache": "Give the prompt a cache_salt of its own instead.",
    "truncate_prompt_tokens": "As in vLLM, give it to generate or chat in tokenization_kwargs.",
}


def _check_vllm_field(name: str, value: Any) -> None:
    """Refuse a field of vLLM's that `SamplingParams` lacks, unless its value makes no difference."""
    if name in _WITHOUT_EFFECT or value is None or value is False:
        return
    if any(type(value) is type(harmless) and value == harmless for harmless in _UNSUPPORTED[name]):
        return
    if name in GUIDED_FIELDS:
        raise guided_field_error(name)
    raise InputError(f"specjax does not support {name}. {_ADVICE.get(name, 'Remove that setting.')}", name)


class SamplingParams(Settings):
    """vLLM's sampling parameters, with vLLM's defaults. `docs/usage.md` gives their ranges.

    The constructor checks its values at once. The fields may be edited afterwards, in any order, and are
    checked again by each call that uses them. That call works on a copy, which later edits do not reach.
    """

    model_config = ConfigDict(frozen=False)

    ignored = frozenset(_WITHOUT_EFFECT)
    unsupported = frozenset(_UNSUPPORTED)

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

    def __init__(self, /, **values: Any) -> None:
        for name in [name for name in values if name in self.unsupported or name in self.ignored]:
            _check_vllm_field(name, values.pop(name))
        super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (fields := type(self).model_fields) or name.startswith("_"):
            super().__setattr__(name, value)
        elif name in self.unsupported or name in self.ignored:
            _check_vllm_field(name, value)
        else:
            raise InputError(f"SamplingParams has no field {name!r}. {suggest(name, fields)}")

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """Call the constructor, taking None for a field's default. For `max_tokens` it means no limit."""
        return cls(**{name: x for name, x in values.items() if x is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """Return a copy that shares nothing with this object."""
        return copy.deepcopy(self)

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _as_constraint(cls, value: Any) -> Any:
        return StructuredOutputsParams.parse(value)

    @field_validator(*_TUPLES, mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        if value is None:
            return ()
        return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)

    @field_validator("allowed_token_ids", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value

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


for _name in _TUPLES:
    setattr(SamplingParams, _name, EditableField(_name))


def checked_copy(params: SamplingParams) -> SamplingParams:
    """Check parameters that may have been edited, and return a copy for the engine to keep."""
    fields = SamplingParams.model_fields
    return SamplingParams(**{name: value for name, value in vars(params).items() if name in fields})
