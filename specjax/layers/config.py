"""The fields of a Hugging Face `config.json` that define a decoder, and their validation."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError, model_validator

from specjax.checkpoint import Checkpoint
from specjax.config.base import explain
from specjax.errors import CheckpointError, InputError
from specjax.layers.rope import RopeConfig


class DecoderConfig(BaseModel):
    """The config fields that all families have. The defaults are Llama's, and a subclass may give its own."""

    model_config = ConfigDict(frozen=True, defer_build=True)  # A start needs only one family's validator.

    # The options that change the computation, each with the values that are implemented. Null is always
    # allowed, and an empty list allows any value.
    implemented: ClassVar[dict[str, list[Any]]] = {
        "hidden_act": ["silu", "swish"],
        "use_sliding_window": [False],
        "partial_rotary_factor": [1],
        "rope_interleaved": [False],
    }
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention",)  # The values that `layer_types` may hold.
    # The keys for which null has a meaning of its own. For any other key, null means the default.
    keeps_null: ClassVar[frozenset[str]] = frozenset()

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[str, ...] = ()
    rope: RopeConfig

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """Read a checkpoint's config, or raise `CheckpointError` with the reason why it cannot run."""
        try:
            return cls.model_validate(checkpoint.text_config)
        except ValidationError as error:
            raise CheckpointError(
                f"Cannot run the config.json of {checkpoint.name}: {explain(error)}"
            ) from None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def output_bias(self) -> bool:
        """Whether the output projection of attention has a bias, as its other projections may."""
        return self.attention_bias

    @property
    def context_length(self) -> int:
        return max(self.max_position_embeddings, self.rope.stretched_length)

    @property
    def divided(self) -> dict[str, int]:
        """The counts that a tensor-parallel size must divide, by their names in an error message."""
        return {"heads": self.num_attention_heads, "rows in an MLP": self.intermediate_size}

    @property
    def kv_head_counts(self) -> set[int]:
        """The different numbers of KV heads that the model's layers have."""
        return {self.kv_heads}

    @property
    def parallel_sizes(self) -> list[int]:
        """The tensor-parallel sizes that work. With more devices than KV heads, the heads are replicated."""
        common = math.gcd(*self.divided.values())
        even = (n for n in range(1, common + 1) if common % n == 0)
        return [n for n in even if all(count % n == 0 or n % count == 0 for count in self.kv_head_counts)]

    def window(self, index: int) -> int | None:
        """Return the sliding window of layer `index`, or None if it has full attention."""
        return None

    def kv_heads_on(self, devices: int) -> int:
        """Return the number of KV heads that each of `devices` devices holds."""
        return max(self.kv_heads // devices, 1)

    def check_split(self, name: str, size: int) -> None:
        """Raise `InputError` unless the model called `name` can be split over `size` devices."""
        if size not in self.parallel_sizes:
            counts = ", ".join(f"{count} {what}" for what, count in self.divided.items())
            raise InputError(
                f"tensor_parallel_size={size} does not divide {name}, which has {counts} and "
                f"{self.kv_heads} KV heads. Sizes that do: {', '.join(map(str, self.parallel_sizes))}."
            )

    @classmethod
    def normalise_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Translate a family's config keys, in whichever spelling they come, into this class's fields."""
        return given

    def problems(self) -> dict[str, bool]:
        """Return the message for each possible conflict between fields, mapped to whether it occurs."""
        heads, size, kinds = (
            self.num_attention_heads,
            self.head_size,
            " and ".join(map(repr, self.layer_kinds)),
        )
        uneven = any(heads % count for count in self.kv_head_counts) or size % 2 > 0 or not size
        return {
            f"{heads} heads of size {size} over {self.kv_heads} KV heads do not work: the size must be even, "
            "and the KV heads must divide the heads": uneven,
            f"layer_types other than {kinds} are not implemented": not set(self.layer_types)
            <= set(self.layer_kinds),
            "layer_types needs an entry for each layer": len(self.layer_kinds) > 1
            and len(self.layer_types) not in (0, self.num_hidden_layers),
        }

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Drop null keys, collect the RoPE settings under `rope`, and refuse unimplemented options."""
        try:
            given = cls.normalise_keys(
                {key: value for key, value in raw.items() if value is not None or key in cls.keeps_null}
            )
        except (TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"it is malformed ({error!r}).") from None
        scaling = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if not isinstance(scaling, dict):
            raise ValueError(f"its RoPE settings should be an object, not {scaling!r}.")
        newer = given.get("rope_parameters")
        rope = {
            "rope_theta": given.get("rope_theta", 10_000),
            "partial_rotary_factor": given.get("partial_rotary_factor", 1),
            "original_max_position_embeddings": given.get("max_position_embeddings", 2048),
            **(newer if isinstance(newer, dict) else {}),
            "rope_type": scaling.get("type", "default"),
            **{key: value for key, value in scaling.items() if value is not None},
        }
        for key, values in cls.implemented.items():
            if values and (value := {**given, **rope}.get(key, values[0])) not in values:
                only = "" if values[0] is None else f", only {values[0]!r}"
                raise ValueError(f"{key}={value!r} is not implemented{only}.")
        return {**given, "rope": rope}

    @model_validator(mode="after")
    def _check(self) -> Self:
        problems = self.problems()
        for problem in filter(problems.__getitem__, problems):
            raise ValueError(f"{problem}.")
        return self


class SlidingConfig(DecoderConfig):
    """The config of a decoder whose layers may have a sliding window. By default all of them have it."""

    implemented = DecoderConfig.implemented | {"use_sliding_window": [], "is_causal": [True]}
    layer_kinds = "full_attention", "sliding_attention"
    keeps_null = frozenset({"sliding_window"})

    sliding_window: PositiveInt | None = 4096

    def slides(self, index: int) -> bool:
        """Whether `sliding_window` applies to layer `index`."""
        return not self.layer_types or self.layer_types[index] == "sliding_attention"

    def window(self, index: int) -> int | None:
        """A window that holds the whole context counts as none, and an MTP layer never has one."""
        if index >= self.num_hidden_layers or (self.sliding_window or math.inf) >= self.context_length:
            return None
        return self.sliding_window if self.slides(index) else None

    def problems(self) -> dict[str, bool]:
        lacks = "sliding_attention" in self.layer_types and self.sliding_window is None
        return super().problems() | {"layer_types has sliding_attention, but no window is in use": lacks}
