"""How one request samples, and where it stops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from specjax.config.base import Positive, Settings
from specjax.config.structured import StructuredOutputsParams
from specjax.errors import InputError

MAX_LOGPROBS = 20

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class SamplingParams(Settings):
    """vLLM's sampling parameters, with its defaults. `docs/usage.md` describes each."""

    unsupported = frozenset({"allowed_token_ids", "bad_words", "truncate_prompt_tokens"})

    n: Annotated[int, Field(ge=1, le=16384)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    logit_bias: dict[int, float] = Field(default_factory=dict)
    min_tokens: Annotated[int, Field(ge=0)] = 0
    max_tokens: Positive | None = 16
    stop: Annotated[Sequence[Annotated[str, Field(min_length=1)]], Field(max_length=4)] = ()
    stop_token_ids: Annotated[Sequence[int], Field(max_length=128)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: _LogprobCount | None = None
    prompt_logprobs: _LogprobCount | None = None
    max_speculative_tokens: Annotated[int, Field(ge=0)] | None = None  # Caps N; 0 is plain decoding.
    structured_outputs: StructuredOutputsParams | None = None

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _as_constraint(cls, value: Any) -> Any:
        return StructuredOutputsParams.parse(value)

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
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

    @field_validator("seed")
    @classmethod
    def _no_seed(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.n > 1 and self.temperature == 0:
            raise InputError(
                f"n={self.n} would repeat one text at temperature 0. Set n=1 or a temperature.", "n"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}. Lower it.", "min_tokens"
            )
        return self
