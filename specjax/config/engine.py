"""The engine's settings: which model to load, and how much memory and batch room to give it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from specjax.config.base import CacheDtype, Dtype, ModelName, Positive, Quantization, log
from specjax.config.defaults import RequestDefaults
from specjax.config.speculative import SpeculativeConfig
from specjax.config.vllm_settings import KEYWORD_RULES, names_of
from specjax.errors import InputError

# "auto" picks a format from the chat template, and "none" turns parsing off. Each other name is a format in
# `specjax.replies`.
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "deepseek_v3", "gemma4", "glm45", "glm47", "kimi_k2", "minimax_m2",
    "minimax_m3", "mistral", "openai_gptoss", "qwen3",
]  # fmt: skip
ToolCallParser = Literal[
    "auto", "none", "deepseek_v3", "deepseek_v31", "deepseek_v32", "gemma4", "glm45", "glm47", "hermes",
    "kimi_k2", "llama3_json", "llama4_json", "minimax_m2", "minimax_m3", "mistral", "openai", "pythonic",
    "qwen3_coder", "qwen3_xml",
]  # fmt: skip
# vLLM's other names for those parsers.
PARSER_ALIASES = {"reasoning_parser": {"step5": "deepseek_r1"}, "tool_call_parser": {"qwen3_json": "hermes"}}
# The settings that each stand for one key of `speculative_config`.
_SHORTHAND = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


def without_shorthand(settings: dict[str, Any]) -> dict[str, Any]:
    """Move `spec_method`, `spec_model` and `spec_tokens` into `speculative_config`."""
    rest = {name: value for name, value in settings.items() if name not in _SHORTHAND}
    if short := {key: settings[name] for name, key in _SHORTHAND.items() if settings.get(name) is not None}:
        config = SpeculativeConfig.parse(settings.get("speculative_config"))
        long = config.model_dump(exclude_unset=True) if config else {}
        for key in short.keys() & long.keys():
            raise InputError(f"{key} is given both in --speculative-config and by a --spec flag. Keep one.")
        rest["speculative_config"] = long | short
    return rest


class EngineConfig(RequestDefaults):
    """The arguments of `LLM`. A value of `None` leaves the choice to specjax."""

    rules = KEYWORD_RULES
    ignored, unsupported = names_of(rules, refused=False), names_of(rules, refused=True)

    model: ModelName
    """A Hugging Face id or folder."""
    revision: str | None = None
    """The branch, tag or commit of the model on the Hub."""
    hf_overrides: dict[str, Any] | SkipJsonSchema[Callable[[Any], Any]] | None = None
    """Changes to the model's config.json, as JSON, such as {"max_position_embeddings": 65536}."""
    tokenizer: ModelName | None = None
    """A Hugging Face id or folder whose tokenizer and chat template replace the model's."""
    tokenizer_revision: str | None = None
    """The branch, tag or commit of the tokenizer on the Hub."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer, so that prompts and replies are token ids."""
    speculative_config: SpeculativeConfig | None = None
    """How to draft, as vLLM's JSON object, such as {"model": "DRAFTER"} or {"method": "ngram"}."""
    # These three are moved into `speculative_config`, so they always read as None.
    spec_method: str | None = None
    """Short for "method" in --speculative-config."""
    spec_model: str | None = None
    """Short for "model" in --speculative-config."""
    spec_tokens: str | None = None
    """Short for "num_speculative_tokens" in --speculative-config."""
    dtype: Dtype = "auto"
    """The type of the weights. auto is float16 for a float16 checkpoint, and bfloat16 otherwise."""
    quantization: Quantization = None
    """Quantise the weights while they load. awq and gptq only name what a release already has."""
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

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, values: dict[str, Any]) -> dict[str, Any]:
        """As in vLLM, None asks for a setting's default."""
        return without_shorthand({name: value for name, value in values.items() if value is not None})

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _longest_that_fits(cls, value: Any) -> Any:
        return None if value in (-1, "auto") else value

    @field_validator("load_format", mode="before")
    @classmethod
    def _same_files(cls, value: Any) -> Any:
        """Some of vLLM's formats are only other ways to read the same safetensors files."""
        if value == "mistral":
            log.warning("load_format='mistral' has no effect in specjax. It reads the Hugging Face files.")
            return "auto"
        is_reader = str(value).endswith(("safetensors", "streamer")) or value in ("hf", "instanttensor")
        return "auto" if is_reader else value

    @field_validator("reasoning_parser", "tool_call_parser", mode="before")
    @classmethod
    def _parser_name(cls, value: Any, info: Any) -> Any:
        return PARSER_ALIASES[info.field_name].get(str(value), value or "auto")

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _parse(cls, value: Any) -> SpeculativeConfig | None:
        return SpeculativeConfig.parse(value)
