"""The frequencies of rotary position embeddings (RoPE), with the scalings that extend a model's context."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt


class RopeConfig(BaseModel):
    """A model's RoPE settings, under the names that transformers uses."""

    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: float = 1.0  # This field and the next belong to Llama 3's scaling.
    high_freq_factor: float = 4.0
    beta_slow: PositiveFloat = 1.0  # The remaining fields belong to YaRN.
    beta_fast: PositiveFloat = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def frequencies(self, dim: int) -> np.ndarray:
        """Return the frequency of each rotated pair of elements, for a head of size `dim`.

        With a partial rotary factor, the type "proportional" still returns a frequency for every pair of the
        head, but the later frequencies are 0.
        """
        rotary_dim = int(dim * self.partial_rotary_factor)
        dim = dim if self.rope_type == "proportional" else rotary_dim
        pair = np.arange(dim // 2)
        base = self.rope_theta ** (-2 * pair / dim)
        # Each pair's full rotations within the context that the model was trained on.
        turns = self.original_max_position_embeddings * base / (2 * math.pi)
        # A pair keeps its frequency (`kept` is 1), is slowed by `factor` (0), or lies in between.
        if self.rope_type == "llama3":
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        elif self.rope_type == "yarn":
            fast, slow = (
                dim / 2 * math.log(turns[0] / n, self.rope_theta) for n in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, dim - 1)
            kept = 1 - (pair - fast) / max(slow - fast, 1e-3)
        else:
            kept = np.full(len(pair), float(self.rope_type == "default"))
        kept = kept.clip(0, 1)
        return (base * (kept + (1 - kept) / self.factor) * (pair < rotary_dim // 2)).astype(np.float32)

    @property
    def score_factor(self) -> float:
        """YaRN's factor on attention scores. YaRN scales both queries and keys, so this is a square."""
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.attention_factor is not None:
            return self.attention_factor**2
        if self.mscale and self.mscale_all_dim:
            return ((1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)) ** 2
        return (1 + growth) ** 2

    @property
    def stretched_length(self) -> int:
        """The context length that linear or YaRN scaling is meant for, or else 0.

        A config's `max_position_embeddings` does not always include the scaling.
        """
        stretches = self.rope_type in ("linear", "yarn")
        return int(self.original_max_position_embeddings * self.factor) if stretches else 0
