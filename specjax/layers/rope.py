"""Rotary frequencies, with the scalings that stretch a model's context."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: float = 1.0  # Llama 3's two.
    high_freq_factor: float = 4.0
    beta_slow: PositiveFloat = 1.0  # The rest are YaRN's.
    beta_fast: PositiveFloat = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def frequencies(self, dim: int) -> np.ndarray:
        """One for each pair. "proportional" keeps the whole head's pairs, and stops the later ones."""
        turning = int(dim * self.partial_rotary_factor)
        dim = dim if self.rope_type == "proportional" else turning
        pair = np.arange(dim // 2)
        base = self.rope_theta ** (-2 * pair / dim)
        turns = self.original_max_position_embeddings * base / (2 * math.pi)  # Within the trained context.
        # A pair keeps its frequency (1), is slowed by `factor` (0), or lies in between.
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
        return (base * (kept + (1 - kept) / self.factor) * (pair < turning // 2)).astype(np.float32)

    @property
    def score_factor(self) -> float:
        """YaRN lengthens queries and keys alike, which scales their product by the square."""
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
        """The context that the scaling is meant for, where max_position_embeddings may not say."""
        stretches = self.rope_type in ("linear", "yarn")
        return int(self.original_max_position_embeddings * self.factor) if stretches else 0
