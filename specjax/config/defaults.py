"""The defaults and limits for requests, which `LLM` and the server both take."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from specjax.config.base import ModelName, Settings, log
from specjax.config.sampling import MAX_LOGPROBS, SamplingParams
from specjax.errors import InputError


class RequestDefaults(Settings):
    """What a request gets unless it says otherwise. These settings take effect when the model loads."""

    chat_template: ModelName | None = None
    """A Jinja chat template, as a file or as text, to use in place of the model's."""
    default_chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Default variables for the chat template, as JSON, such as {"enable_thinking": false}."""
    generation_config: ModelName = "auto"
    """Where the sampling defaults come from: auto (the model), vllm (vLLM's own) or a folder."""
    override_generation_config: dict[str, Any] = Field(default_factory=dict)
    """Sampling defaults that override --generation-config, as JSON, such as {"temperature": 0.6}."""
    max_logprobs: Annotated[int, Field(ge=0)] = MAX_LOGPROBS
    """The most logprobs that a request may ask for at each token, up to 20."""

    @field_validator("max_logprobs", mode="wrap")
    @classmethod
    def _at_most_our_limit(cls, value: Any, check: Any) -> int:
        if value == -1 or check(value) > MAX_LOGPROBS:  # In vLLM, -1 lifts the limit.
            log.warning("max_logprobs is lowered to %d, which is the most that specjax gives.", MAX_LOGPROBS)
            return MAX_LOGPROBS
        return check(value)

    @model_validator(mode="after")
    def _check_overrides(self) -> Self:
        self.sampling_overrides()
        return self

    def sampling_overrides(self) -> dict[str, Any]:
        """Return `override_generation_config` as checked fields of `SamplingParams`."""
        given = self.override_generation_config
        values = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in given.items()}
        try:
            checked = SamplingParams.of(**{"max_tokens": None, **values})
        except InputError as error:
            raise InputError(f"override_generation_config: {error}", "override_generation_config") from None
        return checked.model_dump(include=set(values))
