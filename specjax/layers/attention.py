"""Grouped-query attention, and the interface through which attention reaches its keys and values."""

from __future__ import annotations

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Int

from specjax.checkpoint import Cut
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache_spec import Group, Place
from specjax.layers.config import DecoderConfig
from specjax_kernels import CAUSAL, Heads, Mask, Norm


class Pass(Protocol):
    """One forward pass, as a layer sees it: the positions of its rows, and the context that they attend to.

    The context is a KV cache in inference (`CachePass`), and a batch of texts in training (see `dense.py`).
    """

    positions: Int[Array, " T"]
    live: Int[Array, ""]

    def store(self, place: Place, k: Array, v: Array) -> None:
        """Store the rows' keys and values as context, without attending."""

    def store_heads(self, place: Place, fused: Array, heads: Heads) -> Array:
        """Split a fused projection into heads, `store` its keys and values, and return its queries."""

    def read(self, place: Place, q: Array, scale: float, mask: Mask = CAUSAL) -> Array:
        """Attend from the queries to the keys and values that have been stored."""


def pages_of(scope: Scope, config: DecoderConfig, window: int | None = None) -> Group:
    """Return the cache group that an attention layer with this config needs on one device."""
    return Group(config.kv_heads_on(scope.split.count), config.head_size, config.head_size, window)


def cache_scales(scope: Scope, kv_heads: int) -> nnx.Param[Any] | None:
    """Return a placeholder for an attention layer's FP8 cache scales, or None if the cache has another type.

    The weight has a row for the keys and a row for the values, and a column for each KV head on the device.
    """
    if scope.kv_cache_dtype != "fp8":
        return None
    shapes, pieces = {"k_scale": (kv_heads,), "v_scale": (kv_heads,)}, min(kv_heads, scope.split.count)
    return scope.param("vector", shapes, Cut(0, (pieces, pieces)), arrange=lambda x: x.reshape(2, -1))


class Attention(nnx.Module):
    """Grouped-query attention over the heads that one device holds.

    `projections` says which of q, k and v the layer has, and which of them run as one matrix. For example,
    `("q", "kv")` is one matrix for the queries and another for the keys and values. With `gated`, the
    projection of each head's query is followed by that of a gate on the head's output. `inputs` is the width
    of the layer's input, if that is not the hidden size. `scale` replaces the usual factor on the scores.
    """

    def __init__(
        self,
        scope: Scope,
        config: DecoderConfig,
        place: Place,
        mask: Mask = CAUSAL,
        *,
        qk_norm: bool,
        gated: bool = False,
        inputs: int | None = None,
        projections: tuple[str, ...] = ("qkv",),
        scale: float | None = None,
    ) -> None:
        dim, devices, bias = config.head_size, scope.split.count, config.attention_bias
        self.ops, self.rope, self.place, self.mask, self.gated = scope.ops, config.rope, place, mask, gated
        self.dim, self.scale, self.heads = dim, scale or dim**-0.5, config.num_attention_heads // devices
        self.kv_heads = config.kv_heads_on(devices) * ("k" in "".join(projections))
        self.cache_scales = cache_scales(scope, config.kv_heads) if self.kv_heads else None
        # YaRN scales the rotated elements. If that is all of them, the attention op does it without a launch.
        self.rotated_factor = self.rope.score_factor
        if self.rope.partial_rotary_factor == 1:
            self.scale, self.rotated_factor = self.scale * self.rotated_factor, 1.0

        def projection(kinds: str) -> Linear:
            counts = {kind: config.num_attention_heads if kind == "q" else config.kv_heads for kind in kinds}
            widths = {f"{kind}_proj": n * dim * (1 + gated * (kind == "q")) for kind, n in counts.items()}
            pieces = tuple(min(count, devices) for count in counts.values())
            return Linear(scope, inputs or config.hidden_size, widths, bias, pieces=pieces)

        self.projections = nnx.List(map(projection, projections))
        self.o_proj = Linear(
            scope,
            config.num_attention_heads * dim,
            {"o_proj": config.hidden_size},
            config.output_bias,
            sums=True,
        )
        self.q_norm = RMSNorm(scope / "q_norm", dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = (
            RMSNorm(scope / "k_norm", dim, config.rms_norm_eps) if qk_norm and self.kv_heads else None
        )

    def __call__(
        self, x: Array, step: Pass, norm: Norm | None = None, residual: Array | None = None
    ) -> Array:
        """Return `residual + attention(norm(x))`, and store the rows' keys and values."""
        fused = jnp.concatenate([part(x, step.live, norm=norm) for part in self.projections], axis=1)
        fused, gate = self._split_gate(fused)
        mixed = self.mix(fused, step).reshape(len(x), -1)
        return self.o_proj(
            mixed if gate is None else mixed * jax.nn.sigmoid(gate), step.live, residual=residual
        )

    def store_kv(self, x: Array, step: Pass, norm: Norm | None = None) -> None:
        """Store the keys and values of `x` as context, without attending."""
        fused, _ = self._split_gate(self.projections[-1](x, step.live, norm=norm))
        step.store_heads(self.place, fused, self.head_layout)

    def mix(self, fused: Array, step: Any) -> Array:
        """Store the keys and values of a fused projection, and attend from its queries."""
        return step.read(self.place, self.queries(fused, step), self.scale, self.mask)

    @property
    def head_layout(self) -> Heads:
        """How the fused projection is split into heads, normalised, rotated and scaled for the cache."""
        norms = (self.q_norm.params, (self.k_norm or self.q_norm).params) if self.q_norm else None
        scales = None if self.cache_scales is None else self.cache_scales.get_value()
        return Heads(self.dim, self.kv_heads, self.rope.frequencies(self.dim), norms, cache_scales=scales)

    def queries(self, fused: Array, step: Pass) -> Array:
        """Store the keys and values of a fused projection, and return its queries, which go with `scale`."""
        heads = self.head_layout
        q = step.store_heads(self.place, fused, heads)
        if self.rotated_factor == 1:
            return q
        rotates = np.arange(self.dim) < 2 * len(heads.frequencies)
        return (q * np.where(rotates, self.rotated_factor, 1)).astype(q.dtype)

    def _split_gate(self, fused: Array) -> tuple[Array, Array | None]:
        """Separate the output gates from a fused projection. The gates are None unless the layer is gated."""
        if not self.gated:
            return fused, None
        both, rest = jnp.split(fused, [2 * self.heads * self.dim], axis=1)
        q, gate = (
            x.reshape(len(fused), -1) for x in jnp.unstack(both.reshape(len(fused), -1, 2, self.dim), axis=2)
        )
        return jnp.concatenate([q, rest], axis=1), gate
