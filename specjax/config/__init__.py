"""Validated settings, under vLLM's names."""

from specjax.config.engine import EngineConfig
from specjax.config.sampling import MAX_LOGPROBS, SamplingParams
from specjax.config.speculative import SpeculativeConfig
from specjax.config.structured import StructuredOutputsParams
from specjax.config.training import TrainingConfig

__all__ = [
    "MAX_LOGPROBS",
    "EngineConfig",
    "SamplingParams",
    "SpeculativeConfig",
    "StructuredOutputsParams",
    "TrainingConfig",
]
