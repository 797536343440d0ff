"""How each method is trained: the shape of a new drafter, and its loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int

from specjax.config import TrainingConfig
from specjax.drafters.formats.reading import FORMAT_KEY, FORMAT_VERSION
from specjax.drafters.tapped import Guess
from specjax.errors import InputError, suggest
from specjax.layers.config import DecoderConfig


class Truth(NamedTuple):
    """What the target did at one draft position. Ids are rows of the drafter's head, or -1 if it has none."""

    label: Int[Array, " A"]
    top_ids: Int[Array, "A top"]
    top_probs: Float[Array, "A top"]


def _log_probs(logits: Array, ids: Array) -> Array:
    return jnp.take_along_axis(logits, ids.clip(0), axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True)


def cross_entropy(guess: Guess, truth: Truth) -> Array:
    """Against the target's distribution. What the head cannot say carries no weight."""
    return -(truth.top_probs * (truth.top_ids >= 0) * _log_probs(guess.logits, truth.top_ids)).sum(axis=1)


def hard_cross_entropy(guess: Guess, truth: Truth) -> Array:
    return -_log_probs(guess.logits, truth.label[:, None])[:, 0] * (truth.label >= 0)


def acceptance_loss(guess: Guess, truth: Truth) -> Array:
    """DSpark's: 0.1 CE + 0.9 L1, and a confidence that should equal the chance of acceptance."""
    q = jnp.exp(_log_probs(guess.logits, truth.top_ids)) * (truth.top_ids >= 0)
    overlap = jnp.minimum(q, truth.top_probs).sum(axis=1)  # 1 - L1 / 2.
    loss = 0.1 * hard_cross_entropy(guess, truth) + 0.9 * 2 * (1 - overlap)
    if guess.confidence is None:
        return loss
    return loss + optax.sigmoid_binary_cross_entropy(guess.confidence, jax.lax.stop_gradient(overlap))


class Recipe(NamedTuple):
    architecture: str
    num_drafts: int
    layers: int
    decay: float  # Of the loss's weight, from one draft position to the next.
    loss: Callable[[Guess, Truth], Array]
    options: dict[str, Any]  # Of its speculators config.
    taps_key: str = "aux_hidden_state_layer_ids"


_BLOCK = {"sample_from_anchor": True, "sliding_window_non_causal": False, "mask_token_id": None}
_HEADS = {
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
_NORMS = {"norm_before_residual": True, "norm_output": True, "norm_before_fc": False, "fc_norm": False}
RECIPES = {
    "mtp": Recipe("MTPDraftModel", 3, 1, 0.8, cross_entropy, {}),
    "eagle3": Recipe(
        "Eagle3Speculator", 3, 1, 0.8, cross_entropy, _NORMS, "eagle_aux_hidden_state_layer_ids"
    ),
    "dflash": Recipe("DFlashDraftModel", 7, 5, math.exp(-1 / 4), cross_entropy, _BLOCK),
    "dspark": Recipe("DSparkDraftModel", 7, 5, math.exp(-1 / 4), acceptance_loss, _BLOCK | _HEADS),
}


def find_recipe(settings: TrainingConfig) -> Recipe:
    if settings.method not in RECIPES:
        raise InputError(f"Cannot train the method {settings.method!r}. {suggest(settings.method, RECIPES)}")
    recipe = RECIPES[settings.method]
    if settings.hard_labels and recipe.loss is not cross_entropy:
        raise InputError(f"The loss of {settings.method} has hard labels already. Remove hard_labels.")
    loss = hard_cross_entropy if settings.hard_labels else recipe.loss
    return recipe._replace(loss=loss, num_drafts=settings.spec_tokens or recipe.num_drafts)


def new_config(
    settings: TrainingConfig, target: DecoderConfig, architectures: Any, taps: list[int], unused_token: int
) -> dict[str, Any]:
    """The speculators config of a drafter that is yet to be trained."""
    recipe, whole = find_recipe(settings), settings.format == "zlab"
    body: dict[str, Any] = {
        "num_hidden_layers": recipe.layers,
        "intermediate_size": target.intermediate_size,
        "num_attention_heads": target.num_attention_heads,
        "num_key_value_heads": target.kv_heads,
        "head_dim": target.head_size,
        # A window makes a block causal, so that a short draft is the start of a long one.
        "sliding_window": 2048,
        "rope_theta": 1e6,
    }
    options = dict(recipe.options)
    if "mask_token_id" in options:
        options |= {"mask_token_id": unused_token, "sample_from_anchor": not whole}
    for key, value in settings.drafter_config.items():
        if key not in body | options:
            raise InputError(f"Unknown key {key!r} in drafter_config. {suggest(key, body | options)}")
        (body if key in body else options)[key] = value
    if "mask_token_id" in options:
        options["block_size"] = recipe.num_drafts + (not options["sample_from_anchor"])

    layers, slides = body["num_hidden_layers"], body["sliding_window"] is not None
    if "sliding_window_non_causal" in options and not slides:  # Or vLLM would make full layers causal.
        options["sliding_window_non_causal"] = True
    body |= {
        "model_type": "qwen3",
        "hidden_act": "silu",
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "max_position_embeddings": target.context_length,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": body["rope_theta"]},
        "use_sliding_window": slides,
        "layer_types": ["sliding_attention" if slides else "full_attention"]
        * (layers if isinstance(layers, int) else 0),
        "tie_word_embeddings": False,
    }
    return {
        "architectures": [recipe.architecture],
        "speculators_model_type": settings.method,
        FORMAT_KEY: FORMAT_VERSION,
        "dtype": "bfloat16",
        "draft_vocab_size": min(
            settings.draft_vocab_size or (target.vocab_size if whole else 32000), target.vocab_size
        ),
        "num_target_layers": target.num_hidden_layers,
        recipe.taps_key: taps,
        **options,
        "speculators_config": {
            "algorithm": settings.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": recipe.num_drafts}],
            "verifier": {"name_or_path": settings.model, "architectures": architectures or []},
        },
        "transformer_layer_config": body,
    }
