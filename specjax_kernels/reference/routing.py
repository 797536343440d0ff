"""The references for routing: choosing each row's top k, such as its experts, and grouping rows by choice."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


class Sorting(NamedTuple):
    """The choices of all rows sorted by group, which is the order that `grouped_linear` needs."""

    rows: Int[Array, " T*k"]  # The row that made each choice, in sorted order.
    counts: Int[Array, " groups"]  # How often each group was chosen.
    places: Int[Array, "T k"]  # The index of each choice in the sorted order.


def best_few(scores: Float[Array, "*B E"], count: int) -> tuple[Float[Array, "*B k"], Int[Array, "*B k"]]:
    """Return the `count` highest scores, best first, and their indices. The lower index wins a tie."""
    values, ids = jax.lax.top_k(scores, count)
    return values, ids


def sort_by_group(choices: Int[Array, "T k"], groups: int) -> Sorting:
    """Sort the rows' choices by group. The value `groups` stands for no choice, and sorts last."""
    order = jnp.argsort(choices.ravel())
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    counts = jnp.zeros(groups, jnp.int32).at[choices.ravel()].add(1, mode="drop")
    return Sorting(order // choices.shape[1], counts, places.reshape(choices.shape))
