"""Forward passes over whole texts, without a KV cache. They have gradients, so training uses them.

Both passes implement `Pass`, so a drafter's layers run unchanged in training and in inference.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from specjax.layers.cache_spec import Place
from specjax_kernels import CAUSAL, Backend, Heads, Mask

_MASKED = -1e30


class Texts(NamedTuple):
    """A training batch: texts laid end to end, and the places in them from which to draft."""

    tokens: Int[Array, " L"]
    positions: Int[Array, " L"]  # Each token's position in its own text, so 0 marks the start of a text.
    # The target's hidden states that the drafter reads (its taps), concatenated.
    features: Float[Array, "L taps*D"]
    anchors: Int[Array, " A"]  # The indices of the tokens from which to draft.


def _sees(mask: Mask, queries: Array, keys: Array) -> Array:
    """Return whether each of the positions `queries` sees each of the positions `keys`."""
    begin, end = mask.bounds(queries[..., None], jnp.iinfo(jnp.int32).max)
    return (keys >= begin) & (keys < end)


class _DensePass:
    """What the two passes share: splitting heads with the reference ops, which have gradients."""

    positions: Array
    live: Array

    def store(self, place: Place, k: Array, v: Array) -> None:
        raise NotImplementedError

    def store_heads(self, place: Place, fused: Array, heads: Heads) -> Array:
        q, k, v = Backend().heads_of(fused, self.positions, heads, live=self.live)
        self.store(place, k, v)
        return q


class TextPass(_DensePass):
    """A pass over every row of the texts. It keeps their keys and values for the `BlockPass` that follows."""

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
    """A pass over blocks of draft rows, each of which branches off a text at one of `starts`.

    A block attends to its own text before that index, and to its own rows.
    """

    def __init__(self, text: TextPass, starts: Int[Array, " A"]) -> None:
        self._text, self._starts, self._size = text, starts, 0
        self._stored: dict[Place, tuple[Array, Array]] = {}

    def advance(self, count: int) -> BlockPass:
        """Move on to the next `count` rows of each block. The pass's rows are ordered block by block."""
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
        # The axes are h for the KV head, a for the block, n for the row, g for the query head within its
        # group and d for the head's width. The keys' axis is l in the text and m in the block.
        own_k, own_v = (x.transpose(2, 0, 1, 3) for x in self._stored[place])
        if q.shape[2] > text_k.shape[2]:  # In latent attention, the value is also the rest of the key.
            text_k, own_k = jnp.concatenate([text_k, text_v], axis=2), jnp.concatenate([own_k, own_v], axis=3)
        grouped = (q * scale).reshape(len(starts), len(self._offsets), text_k.shape[1], -1, q.shape[2])
        grouped = grouped.transpose(2, 0, 1, 3, 4)

        index = jnp.arange(len(text_k))
        before = (index < starts) & (index >= starts - self._text.positions[starts])
        sees_text = before & _sees(mask, starts[:, 0] + self._offsets, index)
        sees_own = _sees(mask, self._offsets, jnp.arange(self._size))
        on_text = jnp.einsum("hangd,lhd->hangl", grouped, text_k, preferred_element_type=jnp.float32)
        on_block = jnp.einsum("hangd,hamd->hangm", grouped, own_k, preferred_element_type=jnp.float32)
        on_text, on_block = (
            jnp.where(sees_text[:, :, None], on_text, _MASKED),
            jnp.where(sees_own[:, None], on_block, _MASKED),
        )

        peak = jax.lax.stop_gradient(jnp.maximum(on_text.max(axis=-1), on_block.max(axis=-1)))[..., None]
        on_text, on_block = jnp.exp(on_text - peak), jnp.exp(on_block - peak)
        mixed = jnp.einsum("hangl,lhd->hangd", on_text.astype(q.dtype), text_v)
        mixed += jnp.einsum("hangm,hamd->hangd", on_block.astype(q.dtype), own_v)
        mixed /= (on_text.sum(axis=-1) + on_block.sum(axis=-1))[..., None]
        return mixed.transpose(1, 2, 0, 3, 4).reshape(*q.shape[:2], -1).astype(q.dtype)
