"""Choosing a few of many, such as a token's experts, and grouping the rows by their choices."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


class Sorting(NamedTuple):
    """Rows in the order that `grouped_linear` wants, one for each choice of a group."""

    rows: Int[Array, " T*k"]
    counts: Int[Array, " groups"]
    places: Int[Array, "T k"]  # Where each choice went.


def best_few(scores: Float[Array, "*B E"], count: int) -> tuple[Float[Array, "*B k"], Int[Array, "*B k"]]:
    """The highest scores, best first, and their indices. Of equal scores the first comes first."""
    values, ids = jax.lax.top_k(scores, count)
    return values, ids


def sort_by_group(choices: Int[Array, "T k"], groups: int) -> Sorting:
    """A choice of `groups` is none. Those come last."""
    order = jnp.argsort(choices.ravel())
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    counts = jnp.zeros(groups, jnp.int32).at[choices.ravel()].add(1, mode="drop")
    return Sorting(order // choices.shape[1], counts, places.reshape(choices.shape))
