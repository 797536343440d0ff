"""The description of the cache that a model needs: its shapes and sizes on one device."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax_kernels import PAGE_SIZE, KVPages


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


class Group(NamedTuple):
    """A KV cache group: layers whose pages have the same shape and window.

    The layers of a group share one page table and one pool of pages.
    """

    kv_heads: int
    dim: int
    value_dim: int
    window: int | None = None  # The size of the sliding window. Pages that lie before it are freed.
    layers: int = 1

    def shapes(self, pages: int) -> tuple[tuple[int, ...], ...]:
        return KVPages.shapes(self.layers, pages, self.kv_heads, self.dim, self.value_dim)


class Recurrence(NamedTuple):
    """The sizes of a model's recurrent (DeltaNet) layers, which keep a state of fixed size for each slot."""

    heads: int
    dim: int
    value_dim: int
    taps: int  # The length of the convolution.
    width: int  # The width of one position's inputs, as the history stores them.
    dtype: jnp.dtype
    layers: int = 1

    def shapes(self, rows: int, max_drafts: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """Return the shapes of a `DeltaState` with `rows` sequences that can verify `max_drafts` drafts."""
        ring = max(self.taps - 1 + max_drafts, 1)
        return (
            jax.ShapeDtypeStruct((self.layers, rows, self.heads, self.dim, self.value_dim), jnp.float32),
            jax.ShapeDtypeStruct((self.layers, rows, ring, self.width), self.dtype),
        )


class CacheSpec(NamedTuple):
    """Everything that is needed to size and allocate a model's cache."""

    groups: tuple[Group, ...]
    dtype: jnp.dtype
    max_len: int
    # How many later tokens a position's entry depends on. It is 1 for a drafter that pairs each hidden state
    # with the next token.
    lookahead: int = 0
    recurrence: Recurrence | None = None

    def page_bytes(self, group: Group) -> int:
        """Return the bytes of one page of `group`, over all the group's layers."""
        return sum(map(math.prod, group.shapes(1))) * self.dtype.itemsize

    def state_bytes(self, max_drafts: int) -> int:
        """Return the bytes of the recurrent layers' state for one sequence."""
        shapes = self.recurrence.shapes(1, max_drafts) if self.recurrence else ()
        return sum(x.size * x.dtype.itemsize for x in shapes)

    def sequence_bytes(self, tokens: int) -> int:
        """Return the bytes of the pages that a sequence of this length holds."""
        return sum(
            pages_for(min(tokens, group.window or tokens)) * self.page_bytes(group) for group in self.groups
        )


class Place(NamedTuple):
    """Where a layer's keys and values are stored: its cache group, and its index within that group."""

    group: int
    layer: int


class CacheClaims:
    """A builder of a `CacheSpec`. Each layer claims its place in the cache while the model is being built."""

    def __init__(self) -> None:
        self._groups: Counter[Group] = Counter()
        self._recurrence: Recurrence | None = None

    def claim(self, group: Group) -> Place:
        """Add a layer with pages like those of `group`, and return the layer's place."""
        self._groups[group] += 1
        return Place(list(self._groups).index(group), self._groups[group] - 1)

    def claim_recurrent(self, recurrence: Recurrence) -> int:
        """Add a recurrent layer, and return its index among the recurrent layers."""
        layer = self._recurrence.layers if self._recurrence else 0
        self._recurrence = recurrence._replace(layers=layer + 1)
        return layer

    def latest(self, group: Group) -> Place | None:
        """Return the place of the last layer that claimed such pages, for a layer that shares its cache."""
        return (
            Place(list(self._groups).index(group), self._groups[group] - 1) if group in self._groups else None
        )

    @classmethod
    def of(cls, spec: CacheSpec) -> CacheClaims:
        """Rebuild the claims on pages behind `spec`, for a drafter that reads the target's cache."""
        claims = cls()
        claims._groups.update({group._replace(layers=1): group.layers for group in spec.groups})
        return claims

    def spec(self, dtype: jnp.dtype, max_len: int, lookahead: int = 0) -> CacheSpec:
        groups = tuple(group._replace(layers=count) for group, count in self._groups.items())
        return CacheSpec(groups, dtype, max_len, lookahead, self._recurrence)
