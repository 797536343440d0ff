"""Mistral, Ministral and the language model of Mistral Small 3.1 and 3.2: Llama with sliding windows."""

from __future__ import annotations

from dataclasses import replace
from typing import Self

from pydantic import PositiveInt

from specjax.checkpoint import Checkpoint
from specjax.layers.config import SlidingConfig
from specjax.models.llama import Llama


class MistralConfig(SlidingConfig):
    implemented = SlidingConfig.implemented | {
        "llama_4_scaling": [None],
        "llama_4_scaling_beta": [None, 0],
        "ada_rms_norm_t_cond": [False],
        "logit_scale": [1],
        "model_type": ["mistral", "ministral"],  # The `mistral3` wrapper can hold any language model.
    }
    keeps_null = SlidingConfig.keeps_null | {"num_key_value_heads"}

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """transformers saves a `mistral3` wrapper as tied even if its head differs, so the files decide."""
        config, inner = super().read(checkpoint), checkpoint.config.get("text_config")
        if not config.tie_word_embeddings or not isinstance(inner, dict):
            return config
        if checkpoint.dummy and not checkpoint.has_weights:
            is_tied = bool(inner.get("tie_word_embeddings"))
        else:
            is_tied = not replace(checkpoint, dummy=False).tensors_under("lm_head.")
        return config.model_copy(update={"tie_word_embeddings": is_tied})


class Mistral(Llama):
    config_class = MistralConfig
