"""The families of target models. A new family is one file and one line in `FAMILIES`."""

from __future__ import annotations

from specjax.checkpoint import Checkpoint
from specjax.errors import CheckpointError
from specjax.layers.basic import Scope
from specjax.models.base import FINAL, Hidden, MtpNames, Tables, Target
from specjax.models.deepseek import Deepseek
from specjax.models.deepseek_v32 import DeepseekV32, Glm
from specjax.models.gemma4 import Gemma4
from specjax.models.gpt_oss import GptOss
from specjax.models.llama import Llama
from specjax.models.minimax import Minimax
from specjax.models.mistral import Mistral
from specjax.models.qwen2 import Qwen2
from specjax.models.qwen3 import Qwen3, Qwen3Moe
from specjax.models.qwen3_5 import Qwen35

__all__ = ["FAMILIES", "FINAL", "Hidden", "MtpNames", "Tables", "Target", "build_model", "family_of"]

# The keys are values of model_type. A text model that is saved without its wrapper adds "_text" to its key.
FAMILIES: dict[str, type[Target]] = {
    "llama": Llama,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen2": Qwen2,
    "mistral": Mistral,
    "ministral": Mistral,
    "mistral3": Mistral,
    "gemma4": Gemma4,
    "gpt_oss": GptOss,
    "deepseek_v3": Deepseek,
    "deepseek_v32": DeepseekV32,
    "glm_moe_dsa": Glm,
    "kimi_k2": Deepseek,
    "kimi_k25": Deepseek,
    "minimax_m3_vl": Minimax,
}


def family_of(checkpoint: Checkpoint) -> type[Target]:
    """The class that runs a checkpoint, or an error that says what the checkpoint is instead."""
    kind, named = checkpoint.config.get("model_type"), checkpoint.config.get("architectures")
    family, types = FAMILIES.get(str(kind).removesuffix("_text")), ", ".join(FAMILIES)
    name, architecture = checkpoint.name, named[0] if isinstance(named, list) and named else named
    if kind is None:
        raise CheckpointError(f"The config.json of {name} has no model_type. specjax runs these: {types}.")
    if family is None:
        raise CheckpointError(
            f"{name} is a model of the family {kind!r}{f' ({architecture})' * bool(named)}, which specjax "
            f"does not support. Use a model with one of these types: {types}."
        )
    if named and not any(task in str(named) for task in ("ForCausalLM", "ForConditionalGeneration")):
        raise CheckpointError(
            f"{name} has the architecture {architecture}, which does not generate text. Use a model that "
            f"does, with one of these types: {types}."
        )
    return family


def build_model(checkpoint: Checkpoint, scope: Scope) -> Target:
    """The model that the checkpoint's config describes, with placeholders for its weights."""
    return family_of(checkpoint)(checkpoint, scope)
