"""The target families. A new one is a file and a line in `FAMILIES`."""

from __future__ import annotations

from collections.abc import Callable

from specjax.checkpoint import Checkpoint
from specjax.errors import CheckpointError
from specjax.layers.basic import Scope
from specjax.models.base import Hidden, Tables, Target
from specjax.models.llama import Llama
from specjax.models.qwen3 import Qwen3

__all__ = ["FAMILIES", "Hidden", "Tables", "Target", "build_model"]

# By model_type: the architecture, and how to build it.
FAMILIES: dict[str, tuple[str, Callable[[Checkpoint, Scope], Target]]] = {
    "llama": ("LlamaForCausalLM", Llama),
    "qwen3": ("Qwen3ForCausalLM", Qwen3),
}


def build_model(checkpoint: Checkpoint, scope: Scope) -> Target:
    """The model that the checkpoint's config describes, with placeholders for its weights."""
    kind, named = checkpoint.config.get("model_type"), checkpoint.config.get("architectures")
    for model_type, (architecture, build) in FAMILIES.items():
        if (named in ([architecture], architecture)) if named else kind == model_type:
            return build(checkpoint, scope)
    raise CheckpointError(
        f"{checkpoint.name} has the architecture {named or 'None'} (model_type {kind!r}), which specjax "
        f"cannot run. Use a model of one of these: {', '.join(name for name, _ in FAMILIES.values())}."
    )
