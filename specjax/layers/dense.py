"""Passes over whole texts, without a cache. They have gradients, so training runs on them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from specjax.layers.cache_spec import Place
from specjax_kernels import CAUSAL, Backend, Heads, Mask

_HIDDEN = -1e30


class Texts(NamedTuple):
    """Texts laid end to end, and the places in them from which to draft."""

    tokens: Int[Array, " L"]
    positions: Int[Array, " L"]  # 0 where a text starts.
    features: Float[Array, "L taps*D"]  # The target's taps, side by side.
    anchors: Int[Array, " A"]


def _sees(mask: Mask, queries: Array, keys: Array) -> Array:
    begin, end = mask.bounds(queries[..., None], jnp.iinfo(jnp.int32).max)
    return (keys >= begin) & (keys < end)


class _DensePass:
    positions: Array
    live: Array

    def store(self, place: Place, k: Array, v: Array) -> None:
        raise NotImplementedError

    def store_heads(self, place: Place, fused: Array, heads: Heads) -> Array:
        q, k, v = Backend().heads_of(fused, self.positions, heads, live=self.live)
        self.store(place, k, v)
        return q


class TextPass(_DensePass):
    """Every row of the texts. It keeps their keys and values for the blocks that follow."""

    def __init__(self, positions: Int[Array, " L"]) -> None:
        self.positions, self.live = positions, jnp.int32(len(positions))
        self.stored: dict[Place, tuple[Array, Array]] = {}

    def store(self, place: Place, k: Array, v: Array) -> None:
        self.stored[place] = k, v

    def read(self, place: Place, q: Array, scale: float, mask: Mask = CAUSAL) -> Array:
        rows = BlockPass(self, jnp.arange(len(q))).advance(1)
        rows.store(place, *self.stored[place])
        return rows.read(place, q, scale, mask)


class BlockPass(_DensePass):
    """Blocks that branch off the texts. Each sees its own text before `starts`, and itself."""

    def __init__(self, text: TextPass, starts: Int[Array, " A"]) -> None:
        self._text, self._starts, self._size = text, starts, 0
        self._stored: dict[Place, tuple[Array, Array]] = {}

    def advance(self, count: int) -> BlockPass:
        """Make the pass stand for the next `count` rows of each block, block after block."""
        self._offsets = self._size + jnp.arange(count)
        self._size += count
        self.positions = (self._text.positions[self._starts, None] + self._offsets).ravel()
        self.live = jnp.int32(len(self.positions))
        return self

    def store(self, place: Place, k: Array, v: Array) -> None:
        k, v = (x.reshape(len(self._starts), -1, *x.shape[1:]) for x in (k, v))
        if earlier := self._stored.get(place):
            k, v = jnp.concatenate([earlier[0], k], axis=1), jnp.concatenate([earlier[1], v], axis=1)
        self._stored[place] = k, v

    def read(self, place: Place, q: Array, scale: float, mask: Mask = CAUSAL) -> Array:
        (text_k, text_v), starts = self._text.stored[place], self._starts[:, None, None]
        # Axes: KV head, block, row, query head of the group, then keys and the head's width.
        own_k, own_v = (x.transpose(2, 0, 1, 3) for x in self._stored[place])
        if q.shape[2] > text_k.shape[2]:  # A latent is the rest of its key.
            text_k, own_k = jnp.concatenate([text_k, text_v], axis=2), jnp.concatenate([own_k, own_v], axis=3)
        grouped = (q * scale).reshape(len(starts), len(self._offsets), text_k.shape[1], -1, q.shape[2])
        grouped = grouped.transpose(2, 0, 1, 3, 4)

        index = jnp.arange(len(text_k))
        before = (index < starts) & (index >= starts - self._text.positions[starts])
        sees_text = before & _sees(mask, starts[:, 0] + self._offsets, index)
        sees_own = _sees(mask, self._offsets, jnp.arange(self._size))
        far = jnp.einsum("hangd,lhd->hangl", grouped, text_k, preferred_element_type=jnp.float32)
        near = jnp.einsum("hangd,hamd->hangm", grouped, own_k, preferred_element_type=jnp.float32)
        far, near = (
            jnp.where(sees_text[:, :, None], far, _HIDDEN),
            jnp.where(sees_own[:, None], near, _HIDDEN),
        )

        peak = jax.lax.stop_gradient(jnp.maximum(far.max(axis=-1), near.max(axis=-1)))[..., None]
        far, near = jnp.exp(far - peak), jnp.exp(near - peak)
        mixed = jnp.einsum("hangl,lhd->hangd", far.astype(q.dtype), text_v)
        mixed += jnp.einsum("hangm,hamd->hangd", near.astype(q.dtype), own_v)
        mixed /= (far.sum(axis=-1) + near.sum(axis=-1))[..., None]
        return mixed.transpose(1, 2, 0, 3, 4).reshape(*q.shape[:2], -1).astype(q.dtype)
