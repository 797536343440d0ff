"""Validated settings, under vLLM's names."""

from specjax.config.engine import EngineConfig
from specjax.config.sampling import MAX_LOGPROBS, SamplingParams
from specjax.config.speculative import SpeculativeConfig

__all__ = ["MAX_LOGPROBS", "EngineConfig", "SamplingParams", "SpeculativeConfig"]
