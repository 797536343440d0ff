"""The part of a `config.json` that shapes a decoder."""

from __future__ import annotations

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError, model_validator

from specjax.checkpoint import Checkpoint
from specjax.config.base import explain
from specjax.errors import CheckpointError, InputError
from specjax.layers.rope import RopeConfig

# Options that change the math, with the values that are implemented. Absent or null is fine too.
_IMPLEMENTED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "use_sliding_window": [False],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
}


class DecoderConfig(BaseModel):
    """The defaults are Llama's; a family's subclass gives its own."""

    model_config = ConfigDict(frozen=True)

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
    rope: RopeConfig

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        try:
            return cls.model_validate(checkpoint.config)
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
    def context_length(self) -> int:
        return max(self.max_position_embeddings, self.rope.stretched_length)

    @property
    def parallel_sizes(self) -> list[int]:
        """The numbers of devices that can share it. More devices than KV heads hold copies of those."""
        heads, kv_heads = self.num_attention_heads, self.kv_heads
        even = (n for n in range(1, heads + 1) if heads % n == 0 and self.intermediate_size % n == 0)
        return [n for n in even if kv_heads % n == 0 or n % kv_heads == 0]

    def kv_heads_on(self, devices: int) -> int:
        """On each of them."""
        return max(self.kv_heads // devices, 1)

    def check_split(self, name: str, size: int) -> None:
        if size not in self.parallel_sizes:
            raise InputError(
                f"tensor_parallel_size={size} does not divide {name}, which has {self.num_attention_heads} "
                f"heads, {self.kv_heads} KV heads and an MLP of width {self.intermediate_size}. Sizes that "
                f"do: {', '.join(map(str, self.parallel_sizes))}."
            )

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, raw: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in raw.items() if value is not None}
        scaling = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if not isinstance(scaling, dict):
            raise ValueError(f"its RoPE settings should be an object, not {scaling!r}.")
        newer = given.get("rope_parameters")
        rope = {
            "rope_theta": given.get("rope_theta", 10_000),
            "original_max_position_embeddings": given.get("max_position_embeddings", 2048),
            **(newer if isinstance(newer, dict) else {}),
            "rope_type": scaling.get("type", "default"),
            **{key: value for key, value in scaling.items() if value is not None},
        }
        if "quantization_config" in given:
            raise ValueError(
                "it has a quantization_config. Use the unquantised release, with quantization='int8'."
            )
        for key, values in _IMPLEMENTED.items():
            if (value := {**given, **rope}.get(key, values[0])) not in values:
                raise ValueError(f"{key}={value!r} is not implemented, only {values[0]!r}.")
        if any(kind != "full_attention" for kind in given.get("layer_types", [])):
            raise ValueError("layer_types other than 'full_attention' are not implemented.")
        return {**given, "rope": rope}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads or self.head_size % 2 or not self.head_size:
            raise ValueError(
                f"{self.num_attention_heads} heads of size {self.head_size} over {self.kv_heads} KV heads "
                "do not work: the size must be even, and the KV heads must divide the heads."
            )
        return self
