"""The engine's settings: which model to load, and how much memory and batch room to give it."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from specjax.config.base import CacheDtype, Dtype, ModelName, Positive, Quantization, Settings
from specjax.config.speculative import SpeculativeConfig

# "auto" picks a format from the chat template, and "none" turns parsing off. Each other name is a format in
# `specjax.replies`.
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "deepseek_v3", "gemma4", "kimi_k2", "minimax_m2", "minimax_m3", "qwen3"
]
ToolCallParser = Literal[
    "auto", "none", "gemma4", "hermes", "kimi_k2", "minimax_m2", "minimax_m3", "qwen3_coder", "qwen3_xml"
]


class EngineConfig(Settings):
    """The arguments of `LLM`. A value of `None` leaves the choice to specjax."""

    ignored = frozenset({"attention_backend", "disable_log_stats", "enforce_eager", "trust_remote_code"})
    unsupported = frozenset({"enable_lora", "pipeline_parallel_size", "tokenizer"})

    model: ModelName
    """A Hugging Face id or folder."""
    revision: str | None = None
    """The branch, tag or commit of the model on the Hub."""
    speculative_config: SpeculativeConfig | None = None
    """How to draft, as vLLM's JSON object, such as {"model": "DRAFTER"} or {"method": "ngram"}."""
    dtype: Dtype = "auto"
    """The type of the weights. auto is float16 for a float16 checkpoint, and bfloat16 otherwise."""
    quantization: Quantization = None
    """Quantise the weights while they load."""
    kv_cache_dtype: CacheDtype = "auto"
    """The type of the keys and values in the KV cache."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """How to get the weights. dummy makes random weights from the config, for timing."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a request, prompt and output together. Default: the model's own limit."""
    max_num_seqs: Positive | None = None
    """The most requests that run at once."""
    max_num_batched_tokens: Positive | None = None
    """The most tokens in one forward pass. Longer prompts are split."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """The order of requests: by arrival (fcfs), or by their priority, the lowest number first."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of earlier requests that began with the same tokens."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.92
    """The fraction of each device's memory to use."""
    kv_cache_memory_bytes: Annotated[int, Field(ge=1)] | None = None
    """The size of the KV cache, in bytes."""
    num_gpu_blocks_override: Positive | None = None
    """The size of the KV cache, in pages of 16 tokens."""
    tensor_parallel_size: Positive = 1
    """The number of devices that share each copy of the model."""
    data_parallel_size: Positive = 1
    """The number of copies of the model, each on its own devices."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """The seed for requests that bring no seed of their own."""
    kernels: Literal["auto", "reference"] = "auto"
    """Which kernels to run. auto picks the fastest, and reference forces plain XLA."""
    reasoning_parser: ReasoningParser = "auto"
    """How the model marks its thinking. auto tells that from the chat template."""
    tool_call_parser: ToolCallParser = "auto"
    """How the model writes tool calls. auto tells that from the chat template."""

    @field_validator("reasoning_parser", "tool_call_parser", mode="before")
    @classmethod
    def _auto_if_blank(cls, value: Any) -> Any:
        return value or "auto"

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _parse(cls, value: Any) -> SpeculativeConfig | None:
        return SpeculativeConfig.parse(value)
