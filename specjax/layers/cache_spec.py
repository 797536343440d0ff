"""What a model's layers keep of a sequence, as one device holds it."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax_kernels import PAGE_SIZE, KVPages


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Group(NamedTuple):
    """Layers whose pages are alike, and so share a table and a pool."""

    kv_heads: int
    dim: int
    value_dim: int
    window: int | None = None  # Pages that lie further back are given up.
    layers: int = 1

    def shapes(self, pages: int) -> tuple[tuple[int, ...], ...]:
        return KVPages.shapes(self.layers, pages, self.kv_heads, self.dim, self.value_dim)


class Recurrence(NamedTuple):
    """Layers that keep a state of fixed size for each slot."""

    heads: int
    dim: int
    value_dim: int
    taps: int
    width: int
    dtype: jnp.dtype
    layers: int = 1

    def shapes(self, rows: int, max_drafts: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """Those of a `DeltaState` that can verify `max_drafts` drafts."""
        return (
            jax.ShapeDtypeStruct((self.layers, rows, self.heads, self.dim, self.value_dim), jnp.float32),
            jax.ShapeDtypeStruct(
                (self.layers, rows, max(self.taps - 1 + max_drafts, 1), self.width), self.dtype
            ),
        )


class CacheSpec(NamedTuple):
    groups: tuple[Group, ...]
    dtype: jnp.dtype
    max_len: int
    lookahead: int = 0  # How many of the tokens after a position its row depends on.
    recurrence: Recurrence | None = None

    def page_bytes(self, group: Group) -> int:
        return sum(map(math.prod, group.shapes(1))) * self.dtype.itemsize

    def state_bytes(self, max_drafts: int) -> int:
        """Of the recurrent layers, for one sequence."""
        return (
            sum(x.size * x.dtype.itemsize for x in self.recurrence.shapes(1, max_drafts))
            if self.recurrence
            else 0
        )

    def sequence_bytes(self, tokens: int) -> int:
        """Of the pages that a sequence of this length holds."""
        return sum(
            pages_for(min(tokens, group.window or tokens)) * self.page_bytes(group) for group in self.groups
        )


class Place(NamedTuple):
    """Where a layer's keys and values lie."""

    group: int
    layer: int


class CacheClaims:
    """Layers claim their room as they are built."""

    def __init__(self) -> None:
        self._groups: Counter[Group] = Counter()
        self._recurrence: Recurrence | None = None

    def claim(self, group: Group) -> Place:
        self._groups[group] += 1
        return Place(list(self._groups).index(group), self._groups[group] - 1)

    def claim_recurrent(self, recurrence: Recurrence) -> int:
        layer = self._recurrence.layers if self._recurrence else 0
        self._recurrence = recurrence._replace(layers=layer + 1)
        return layer

    def latest(self, group: Group) -> Place | None:
        """The last layer that claimed such pages, for one that shares them."""
        return (
            Place(list(self._groups).index(group), self._groups[group] - 1) if group in self._groups else None
        )

    @classmethod
    def of(cls, spec: CacheSpec) -> CacheClaims:
        claims = cls()
        claims._groups.update({group._replace(layers=1): group.layers for group in spec.groups})
        return claims

    def spec(self, dtype: jnp.dtype, max_len: int, lookahead: int = 0) -> CacheSpec:
        groups = tuple(group._replace(layers=count) for group, count in self._groups.items())
        return CacheSpec(groups, dtype, max_len, lookahead, self._recurrence)
