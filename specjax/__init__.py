"""Fast, exact speculative decoding for LLMs in JAX.

`generate` answers a prompt in one call, and `LLM` is a loaded model with vLLM's offline interface. The names
that this module exports are the public surface. Everything in a submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from specjax.config import SamplingParams, StructuredOutputsParams
from specjax.errors import CheckpointError, DeviceError, GenerationError, InputError, SpecjaxError
from specjax.importing import without_collections
from specjax.inputs import TextPrompt, TokensPrompt
from specjax.metrics import Counter, Gauge, Histogram, Metric, Vector
from specjax.outputs import (
    Completion,
    CompletionOutput,
    Delta,
    LearningResult,
    Logprob,
    RequestOutput,
    SpeculationStats,
    ToolCall,
    ToolCallDelta,
)

if TYPE_CHECKING:
    from specjax.api import LLM, generate

__all__ = [
    "LLM",
    "CheckpointError",
    "Completion",
    "CompletionOutput",
    "Counter",
    "Delta",
    "DeviceError",
    "Gauge",
    "GenerationError",
    "Histogram",
    "InputError",
    "LearningResult",
    "Logprob",
    "Metric",
    "RequestOutput",
    "SamplingParams",
    "SpecjaxError",
    "SpeculationStats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "ToolCallDelta",
    "Vector",
    "generate",
]


def __getattr__(name: str) -> Any:
    """Import JAX only when it is needed, so that `specjax --help` answers at once."""
    if name in ("LLM", "generate"):
        with without_collections():
            from specjax import api

        globals()[name] = getattr(api, name)
        return globals()[name]
    if name == "__version__":
        from importlib.metadata import version

        return version("specjax")
    raise AttributeError(f"module 'specjax' has no attribute {name!r}")
