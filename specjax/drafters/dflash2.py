"""DFlash 2: DFlash, with short convolutions along the block and a selector that links each draft to the last.

Each position keeps only its likeliest tokens as candidates, and the selector scores those against the draft
before them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float, Int
from pydantic import Field, PositiveInt

from specjax.checkpoint import Checkpoint
from specjax.drafters import dflash
from specjax.drafters.base import Candidates, Context, Draft, Pick
from specjax.drafters.formats.reading import Arrays, architecture_of, unsupported
from specjax.drafters.initial_weights import principal_components
from specjax.drafters.losses import Truth
from specjax.drafters.published import PublishedFormat
from specjax.drafters.tapped import Extras, Guess, Selection
from specjax.layers.attention import Pass
from specjax.layers.basic import Linear, Scope
from specjax.layers.ragged import Ragged
from specjax.models import Tables

_USUAL_SIZES = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}


class DFlash2Config(dflash.DFlashConfig):
    method = "dflash2"
    architecture = "DFlash2DraftModel"
    reduces_head = False  # Neither speculators nor vLLM maps the candidates' ids.

    conv_kernel_size: PositiveInt
    conv_group_size: PositiveInt  # The channels that share the input-dependent part of a kernel.
    selector_rank: PositiveInt
    selector_top_k: Annotated[int, Field(ge=1, le=64)]  # The number of candidates.

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return cls.architecture in architecture_of(checkpoint.config)

    @classmethod
    def complete(cls, name: str, raw: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
        if keys.get("no_rope_layers"):
            raise unsupported(name, f"no_rope_layers={keys['no_rope_layers']!r}")
        defaults = _USUAL_SIZES | {"sliding_window_non_causal": True}
        return super().complete(name, raw, defaults | keys if raw.get("speculators_model_type") else keys)

    @classmethod
    def training_keys(cls, layout: str, unused_token: int) -> dict[str, Any]:
        return super().training_keys(layout, unused_token) | _USUAL_SIZES

    def problems(self) -> dict[str, bool]:
        body, group = self.body, self.conv_group_size
        return super().problems() | {
            f"conv_group_size {group} does not divide {body.hidden_size} channels": body.hidden_size % group
            > 0,
            "conv_kernel_size exceeds block_size": self.conv_kernel_size > self.block_size,
            "selector_top_k exceeds vocab_size": self.selector_top_k > body.vocab_size,
        }

    def zlab_keys(self) -> dict[str, Any]:
        keys = super().zlab_keys()
        return keys | {"dflash_config": keys["dflash_config"] | self.model_dump(include=set(_USUAL_SIZES))}


class Convolutions(nnx.Module):
    """The two causal convolutions around a sublayer. Both kernels depend on the sublayer's input."""

    def __init__(self, config: DFlash2Config, scope: Scope) -> None:
        width, size = config.body.hidden_size, config.conv_kernel_size
        self.groups = width // config.conv_group_size
        self.base_kernel = scope.param("vector", {"base_kernel": (2, size, width)})
        outputs = {"kernel_projection": 2 * size * self.groups}
        self.kernel_projection = Linear(scope, width, outputs, role="sensitive")

    def __call__(self, sublayer: Callable[[Array], Array], x: Array, offsets: Array, live: Array) -> Array:
        base = self.base_kernel.get_value()
        base = base.reshape(*base.shape[:2], self.groups, -1)
        shifts = self.kernel_projection(x, live).reshape(len(x), *base.shape[:3], 1)

        def convolve(side: int, rows: Array) -> Array:
            grouped, total = rows.reshape(len(rows), self.groups, -1), jnp.float32(0)
            for back in range(base.shape[1]):
                earlier = jnp.where(offsets[:, None, None] >= back, jnp.roll(grouped, back, axis=0), 0)
                total += (base[side, back] + shifts[:, side, back]) * earlier
            return total.reshape(rows.shape).astype(rows.dtype)

        return convolve(1, sublayer(convolve(0, x)))


class Selector(nnx.Module):
    """A low-rank score for a token after another. Every device holds both codebooks whole."""

    def __init__(self, config: DFlash2Config, scope: Scope) -> None:
        body, rank, self.ops = config.body, config.selector_rank, scope.ops
        self.predecessors = scope.param("sensitive", {"predecessor_codebook": (body.vocab_size, rank)})
        self.successors = scope.param("sensitive", {"successor_codebook": (body.vocab_size, rank)})
        self.projection = Linear(scope, body.hidden_size, {"hidden_projection": rank}, role="sensitive")

    def __call__(
        self, final: Array, previous: Int[Array, "R P"], ids: Int[Array, "R C"], live: Array
    ) -> Float[Array, "R P C"]:
        """What to add to the logit of each of `ids`, if it comes after each of `previous`."""

        def rows_of(codebook: nnx.Param[Any], tokens: Array) -> Array:
            rows = self.ops.embed(
                tokens.ravel(), codebook.get_value(), jnp.float32, live=live * tokens.shape[1]
            )
            return rows.reshape(*tokens.shape, -1)

        queries = rows_of(self.predecessors, previous) * self.projection(final, live)[:, None]
        return (queries[:, :, None] * rows_of(self.successors, ids)[:, None]).sum(axis=3)


class DFlash2(dflash.DFlash):
    """DFlash's module with the convolutions and the selector. The context is never convolved."""

    starts_at_zero = (
        *dflash.DFlash.starts_at_zero,
        "base_kernel",
        "kernel_projection.weight",
        "successor_codebook",
    )

    def __init__(self, config: DFlash2Config, scope: Scope, extras: Extras) -> None:
        super().__init__(config, scope, extras)
        layers = [scope / "layers" / index for index in range(len(self.layers))]
        self.attention_convs = nnx.List(Convolutions(config, layer / "attention_conv") for layer in layers)
        self.mlp_convs = nnx.List(Convolutions(config, layer / "mlp_conv") for layer in layers)
        self.selector = Selector(config, scope / "candidate_selector")

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        return [
            *super().reads(tables, num_drafts),
            self.attention_convs,
            self.mlp_convs,
            self.selector.projection,
        ]

    def adjust_initial_weights(self, params: Arrays, scales: Arrays, embedding: np.ndarray) -> None:
        """Start as a DFlash: the convolutions are the identity, and the selector adds nothing."""
        super().adjust_initial_weights(params, scales, embedding)
        rank, root = self.config.selector_rank, self.config.body.hidden_size**0.5
        for name in params:
            if name.endswith("base_kernel"):
                params[name][:, 0] = 1
            elif name.endswith("kernel_projection.weight"):
                scales[name] = np.array(0.5 / root)
        leading = principal_components(embedding, rank)
        params["candidate_selector.predecessor_codebook"][:, : leading.shape[1]] = leading
        scales["candidate_selector.successor_codebook"] = np.array(4 / rank**0.5)
        params["candidate_selector.hidden_projection.weight"] *= root
        scales["candidate_selector.hidden_projection.weight"] = 1 / (root * scales["norm.weight"])

    def run_layers(self, x: Array, offsets: Array, step: Pass) -> Array:
        live = step.live
        for layer, first, second in zip(self.layers, self.attention_convs, self.mlp_convs, strict=True):
            x += first(partial(layer.mixer, step=step), layer.input_layernorm(x, live), offsets, live)
            x += second(
                partial(_mlp, layer.mlp, live), layer.post_attention_layernorm(x, live), offsets, live
            )
        return x

    def choose(
        self, context: Context, draft: Draft, pick: Pick, final: Array, outs: Ragged, width: int
    ) -> Draft:
        logits, split = self.head(context.target.tables, final, outs.live), self.vocab_split
        top = self.ops.top_logprobs(
            logits, jnp.where(outs.mask, 0, -1), top=self.config.selector_top_k, split=split, ranks=False
        )
        ids, logprobs = top.ids[:, 1:].clip(0, self.config.body.vocab_size - 1), top.logprobs[:, 1:]
        places = split.local(ids, logits.shape[1])
        own = split.sum(jnp.take_along_axis(logits, places, axis=1, mode="fill", fill_value=0))

        def logits_after(previous: Array) -> Array:
            return own[:, None] + self.selector(final, previous, ids, outs.live)

        return pick(draft, outs.offsets, Candidates(ids, jnp.exp(logprobs).sum(axis=1), logits_after), outs)

    def refine(
        self, logits: Array, final: Array, previous: Array, state: Any, live: Array
    ) -> tuple[Guess, Any]:
        def score(ids: Array) -> Array:
            return (
                jnp.take_along_axis(logits, ids, axis=1)
                + self.selector(final, previous[:, None], ids, live)[:, 0]
            )

        ids = jax.lax.top_k(jax.lax.stop_gradient(logits), self.config.selector_top_k)[1]
        return Guess(logits, selection=Selection(ids, score)), state


def _mlp(mlp: Any, live: Array, x: Array) -> Array:
    """Run an MLP without its norm and its residual."""
    return mlp.down_proj(mlp.gate_up_proj(x, live), live, gated=True)


def selector_loss(guess: Guess, truth: Truth) -> Array:
    """Cross-entropy over the candidates with the target's likeliest token.

    If that token is no candidate, it takes the place of the weakest.
    """
    assert guess.selection is not None
    (ids, score), label = guess.selection, truth.top_ids[:, :1]
    is_missing = (ids != label).all(axis=1, keepdims=True)
    ids = jnp.where(is_missing & (jnp.arange(ids.shape[1]) == ids.shape[1] - 1), label, ids)
    return optax.softmax_cross_entropy(score(ids), ids == label)


_FORMAT = PublishedFormat(DFlash2Config, DFlash2)
_RECIPE = dflash.RECIPE._replace(initial_drafter=_FORMAT.initial_drafter, added_loss=selector_loss)
METHOD = _FORMAT.method("dflash", recipe=_RECIPE, aliases=("dflash2",))
