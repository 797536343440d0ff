"""Qwen2 and 2.5: Llama with a bias on the queries, keys and values."""

from __future__ import annotations

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from specjax.layers.config import SlidingConfig
from specjax.models.llama import Llama


class Qwen2Config(SlidingConfig):
    max_position_embeddings: PositiveInt = 32768
    max_window_layers: NonNegativeInt = 28  # The number of layers, from the first, that have no window.

    @classmethod
    def normalise_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("dual_chunk_attention_config"):
            raise ValueError(
                "dual_chunk_attention_config is not implemented. Set it to null with hf_overrides, and keep "
                "max_model_len within its original_max_position_embeddings."
            )
        window = {} if given.get("use_sliding_window") else {"sliding_window": None}
        return given | window | {"attention_bias": True}

    @property
    def output_bias(self) -> bool:
        return False

    def slides(self, index: int) -> bool:
        return super().slides(index) if self.layer_types else index >= self.max_window_layers


class Qwen2(Llama):
    config_class = Qwen2Config
