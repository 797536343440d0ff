"""What to load, and how much room to give it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from specjax.config.base import CacheDtype, Dtype, ModelName, Positive, Quantization, Settings
from specjax.config.speculative import SpeculativeConfig

# `specjax.replies` has a format for each name but the first two. "auto" goes by the chat template.
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "deepseek_v3", "gemma4", "kimi_k2", "minimax_m2", "minimax_m3", "qwen3"
]
ToolCallParser = Literal[
    "auto", "none", "gemma4", "hermes", "kimi_k2", "minimax_m2", "minimax_m3", "qwen3_coder", "qwen3_xml"
]


class EngineConfig(Settings):
    """The arguments of `LLM`. `None` leaves the choice to specjax."""

    ignored = frozenset({"attention_backend", "disable_log_stats", "enforce_eager", "trust_remote_code"})
    unsupported = frozenset({"enable_lora", "pipeline_parallel_size", "tokenizer"})

    model: ModelName
    revision: str | None = None
    speculative_config: SpeculativeConfig | None = None
    dtype: Dtype = "auto"
    quantization: Quantization = None
    kv_cache_dtype: CacheDtype = "auto"
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    enable_prefix_caching: bool = True
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.92
    kv_cache_memory_bytes: Annotated[int, Field(ge=1)] | None = None
    num_gpu_blocks_override: Positive | None = None
    tensor_parallel_size: Positive = 1
    data_parallel_size: Positive = 1
    seed: Annotated[int, Field(ge=0)] | None = None
    kernels: Literal["auto", "reference"] = "auto"
    reasoning_parser: ReasoningParser = "auto"
    tool_call_parser: ToolCallParser = "auto"

    @field_validator("reasoning_parser", "tool_call_parser", mode="before")
    @classmethod
    def _auto_if_blank(cls, value: Any) -> Any:
        return value or "auto"

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _parse(cls, value: Any) -> SpeculativeConfig | None:
        return SpeculativeConfig.parse(value)
