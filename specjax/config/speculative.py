"""vLLM's `speculative_config`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, field_validator, model_validator

from specjax.config.base import ModelName, Positive, Quantization, Settings, log
from specjax.errors import InputError


class SpeculativeConfig(Settings):
    ignored = frozenset({"attention_backend", "enforce_eager", "parallel_drafting"})
    unsupported = frozenset(
        {
            "enable_adaptive_verification",
            "kv_cache_dtype",
            "num_speculative_tokens_per_batch_size",
            "subfolder",
            "synthetic_acceptance_length",
            "synthetic_acceptance_rates",
        }
    )

    method: str | None = None
    model: ModelName | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Field(ge=1, le=63)] | None = None
    quantization: Quantization = None  # Left out, it is the target's.
    max_model_len: Positive | None = None
    draft_tensor_parallel_size: Literal[1] | None = None
    draft_sample_method: Literal["coupled", "greedy", "probabilistic"] = "coupled"
    rejection_sample_method: Literal["standard", "block"] = "standard"
    dspark_draft_topk: Positive | None = None
    prompt_lookup_min: Annotated[int, Field(ge=1, le=64)] | None = None
    prompt_lookup_max: Annotated[int, Field(ge=1, le=64)] | None = None

    @field_validator("num_speculative_tokens", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @model_validator(mode="after")
    def _note_unused_rule(self) -> Self:
        if self.rejection_sample_method == "block" and self.draft_sample_method != "probabilistic":
            log.warning(
                'rejection_sample_method has no effect unless draft_sample_method is "probabilistic".'
            )
        return self

    @classmethod
    def parse(cls, value: Any) -> SpeculativeConfig | None:
        """Take a mapping, JSON text, or what a shell leaves of JSON in double quotes."""
        if value is None or isinstance(value, cls):
            return value
        fields = read_loose_json(value) if isinstance(value, str) else value
        if not isinstance(fields, Mapping):
            raise InputError(
                f"speculative_config must be a dict or a JSON object, such as "
                f'{{"model": "DRAFTER", "num_speculative_tokens": 4}}, not {value!r}.'
            )
        return cls(**{str(key).replace("-", "_"): item for key, item in fields.items()})


def read_loose_json(text: str) -> Any:
    """None if it is neither JSON nor what a shell leaves of it."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:  # JSON without its quotes is YAML, once each key's colon has a space after it.
        return yaml.safe_load(re.sub(r"""([{,]\s*["']?[\w-]+["']?):""", r"\1: ", text))
    except yaml.YAMLError:
        return None
