"""The settings of speculative decoding, which follow vLLM's `speculative_config`."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from specjax.config.base import CacheDtype, ModelName, Positive, Quantization, Settings, log
from specjax.config.vllm_settings import SPECULATIVE_RULES, names_of
from specjax.errors import InputError

_SCHEDULE = TypeAdapter(list[tuple[int, int, int]])


class SpeculativeConfig(Settings):
    """Which drafter to use, how many tokens it drafts, and how drafts are sampled and accepted."""

    rules = SPECULATIVE_RULES
    ignored, unsupported = names_of(rules, refused=False), names_of(rules, refused=True)

    method: str | None = None
    model: ModelName | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Field(ge=1, le=63)] | None = None
    quantization: Quantization = None  # If this is left out, the drafter takes the target's.
    kv_cache_dtype: CacheDtype = "auto"  # If this is left out, the drafter takes the target's.
    # The format of a head that only the drafter reads. vLLM has the first two.
    draft_lm_head_quantization: Literal["fp8", "nvfp4", "int8", "int4", "mxfp4"] | None = None
    max_model_len: Positive | None = None  # Past this length the drafter stops, but the lookup goes on.
    draft_tensor_parallel_size: Positive | None = None
    draft_sample_method: Literal["coupled", "greedy", "probabilistic"] = "coupled"
    rejection_sample_method: Literal["standard", "block", "synthetic"] = "standard"
    synthetic_acceptance_length: Annotated[float, Field(ge=1)] | None = None
    synthetic_acceptance_rates: tuple[Annotated[float, Field(ge=0, le=1)], ...] | None = None
    dspark_draft_topk: Positive | None = None
    prompt_lookup_min: Annotated[int, Field(ge=1, le=64)] | None = None
    prompt_lookup_max: Annotated[int, Field(ge=1, le=64)] | None = None
    num_speculative_tokens_per_batch_size: tuple[tuple[int, int, int], ...] | None = None
    enable_adaptive_verification: bool = False
    enable_lookup: bool = True  # Whether automatic N also drafts by lookup, beside a drafter.
    suffix_decoding_max_tree_depth: Annotated[int, Field(ge=1, le=64)] = 24
    suffix_decoding_corpus_tokens: Annotated[int, Field(ge=0, le=2**26)] = 2**20
    suffix_decoding_max_cached_requests: Annotated[int, Field(ge=0)] = 10_000
    learn_dir: Annotated[ModelName, Field(min_length=1)] | None = None  # The drafter learns from traffic.
    learn_disk_gb: Annotated[float, Field(gt=0)] = 16  # The most that the captured answers take there.
    learn_time_share: Annotated[float, Field(ge=0, le=1)] = 0.1  # Of the time in which a server has work.
    learn_device: Annotated[int, Field(ge=0)] | None = None  # A spare device, on which it learns at any time.

    @property
    def automatic(self) -> bool:
        """Whether the engine chooses N. It never does with synthetic acceptance, which times a fixed N."""
        given = self.num_speculative_tokens or self.num_speculative_tokens_per_batch_size
        return not given and self.rejection_sample_method != "synthetic"

    @field_validator("enable_adaptive_verification", mode="before")
    @classmethod
    def _unset(cls, value: Any) -> Any:
        return False if value in (None, "auto") else value

    @field_validator("num_speculative_tokens_per_batch_size", mode="before")
    @classmethod
    def _read_schedule(cls, value: Any) -> Any:
        if value in (None, False, "auto", [], ()):
            return None
        try:
            ranges = sorted(
                _SCHEDULE.validate_python(read_loose_json(value) if isinstance(value, str) else value)
            )
        except ValidationError:
            ranges = []
        apart = all(earlier[1] < later[0] for earlier, later in itertools.pairwise(ranges))
        if not (
            ranges and ranges[0][0] == 1 and apart and all(lo <= hi and 0 <= n < 64 for lo, hi, n in ranges)
        ):
            raise InputError(
                "num_speculative_tokens_per_batch_size takes ranges [lowest, highest, N] that start at 1 "
                "and do not overlap, with N from 0 to 63, such as [[1, 8, 4], [9, 64, 0]], "
                f"not {value!r:.80}.",
                "num_speculative_tokens_per_batch_size",
            )
        return ranges

    @field_validator("rejection_sample_method", mode="before")
    @classmethod
    def _exact_only(cls, value: Any) -> Any:
        if value == "fly":
            raise InputError(
                'specjax does not support rejection_sample_method "fly", which accepts drafts that the '
                "target would not write. Remove it.",
                "rejection_sample_method",
            )
        return value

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

    @model_validator(mode="after")
    def _check_synthetic(self) -> Self:
        given = (self.synthetic_acceptance_length is not None) + (self.synthetic_acceptance_rates is not None)
        if given != (self.rejection_sample_method == "synthetic"):
            raise ValueError(
                'rejection_sample_method "synthetic" goes with one of synthetic_acceptance_length and '
                "synthetic_acceptance_rates. Give both the method and one of those, or neither."
            )
        if any(b > a for a, b in itertools.pairwise(self.synthetic_acceptance_rates or ())):
            raise ValueError("synthetic_acceptance_rates must not rise: each is the chance to get that far.")
        return self

    @model_validator(mode="after")
    def _check_learning(self) -> Self:
        varies = self.draft_sample_method == "probabilistic" or self.rejection_sample_method == "synthetic"
        if self.learn_dir and varies:
            raise ValueError(
                'With "probabilistic" drafts or "synthetic" acceptance, a seed\'s text depends on the '
                "drafter, and would change as it learns. Remove that setting, or learn_dir."
            )
        return self

    def synthetic_rates(self, num_drafts: int) -> tuple[float, ...] | None:
        """For each position, the chance that the drafts up to it are accepted, right or wrong."""
        length, rates = self.synthetic_acceptance_length, self.synthetic_acceptance_rates
        if length is not None and length > num_drafts + 1:
            raise InputError(
                f"synthetic_acceptance_length={length} needs more than {num_drafts} drafts. Lower it."
            )
        if rates is not None and len(rates) != num_drafts:
            raise InputError(f"synthetic_acceptance_rates needs {num_drafts} entries, one for each draft.")
        return rates if length is None else tuple(min(max(length - 1 - i, 0), 1) for i in range(num_drafts))

    @classmethod
    def parse(cls, value: Any) -> SpeculativeConfig | None:
        """Read the settings from a mapping, JSON text, or what a shell leaves of JSON in double quotes."""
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
    """Parse JSON, or JSON whose quotes a shell has removed. Return None if the text is neither."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:  # JSON without its quotes is YAML, once each key's colon has a space after it.
        return yaml.safe_load(re.sub(r"""([{,]\s*["']?[\w-]+["']?):""", r"\1: ", text))
    except yaml.YAMLError:
        return None
