"""The two routing kernels. One finds each row's top k, and the other groups the rows by their choices."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.gpu.launch import Target, load, padded
from specjax_kernels.gpu.numbers import from_order, to_order
from specjax_kernels.reference.routing import Sorting

TAKEN = -(2**31)  # This marks an entry that is already chosen. It is below `to_order` of every number.
_CHOICES_AT_A_TIME = 1024


def take_best(orders: Array, count: Array | int, room: int) -> tuple[Array, Array, Array]:
    """Take the `count` highest of `orders`, which are scores that went through `to_order`.

    Return their indices and their values, in vectors of size `room`, and `orders` with them set to `TAKEN`.
    """

    def take(turn: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ids, best, left = found
        top, index, here = left.max(), jnp.arange(len(left)), jnp.arange(room) == turn
        first = jnp.where(left == top, index, len(left)).min()
        return jnp.where(here, first, ids), jnp.where(here, top, best), jnp.where(index == first, TAKEN, left)

    blank = jnp.zeros(room, jnp.int32)
    return jax.lax.fori_loop(0, count, take, (blank, blank + TAKEN, orders))


def _best_kernel(scores_ref: Any, values_ref: Any, ids_ref: Any, *, target: Target) -> None:
    row, size, count = pl.program_id(0), scores_ref.shape[1], ids_ref.shape[1]
    index, ranks = jnp.arange(padded(size)), jnp.arange(padded(count))
    orders = to_order(load(scores_ref, (row, index), index < size, 0).astype(jnp.float32))
    ids, best, _ = take_best(jnp.where(index < size, orders, TAKEN), count, len(ranks))
    target.store(values_ref, (row, ranks), from_order(best), ranks < count)
    target.store(ids_ref, (row, ranks), ids, ranks < count)


def best_few(target: Target, scores: Array, *, count: int) -> tuple[Array, Array]:
    rows = scores.reshape(-1, scores.shape[-1])
    values, ids = target.launch(
        "best_few",
        functools.partial(_best_kernel, target=target),
        (len(rows),),
        [Shape((len(rows), count), dtype) for dtype in (scores.dtype, jnp.int32)],
        [rows],
        warps=1 if rows.shape[1] <= 1024 else 8,  # A single warp reduces without shared memory.
    )
    return values.reshape(*scores.shape[:-1], count), ids.reshape(*scores.shape[:-1], count)


def _sort_kernel(*refs: Any, target: Target, choices_each: int) -> None:
    choices_ref, rows_ref, counts_ref, places_ref = refs
    group, total = pl.program_id(0), choices_ref.shape[0]
    size = min(padded(total), _CHOICES_AT_A_TIME)

    def read(step: Array) -> tuple[Array, Array]:
        index = step * size + jnp.arange(size)
        return index, load(choices_ref, (index,), index < total, 2**30)

    def count_before(step: Array, count: Array) -> Array:
        return count + (read(step)[1] < group).astype(jnp.int32).sum()

    def place(step: Array, first: Array) -> Array:
        index, choices = read(step)
        own = (choices == group).astype(jnp.int32)
        places = first + jnp.cumsum(own) - 1
        target.store(places_ref, (index,), places, own > 0)
        target.store(rows_ref, (places,), jax.lax.div(index, choices_each), own > 0)
        return first + own.sum()

    start = jax.lax.fori_loop(0, pl.cdiv(total, size), count_before, jnp.int32(0))
    end = jax.lax.fori_loop(0, pl.cdiv(total, size), place, start)

    @pl.when(group < counts_ref.shape[0])
    def count() -> None:
        counts_ref[group] = end - start


def sort_by_group(target: Target, choices: Array, *, groups: int) -> Sorting:
    """Sort the rows' choices by group. Each program finds and places the choices of one group."""
    rows, counts, places = target.launch(
        "sort_by_group",
        functools.partial(_sort_kernel, target=target, choices_each=choices.shape[1]),
        (groups + 1,),
        [Shape((size,), jnp.int32) for size in (choices.size, groups, choices.size)],
        [choices.ravel()],
        warps=1 if choices.size <= 256 else 4,
    )
    return Sorting(rows, counts, places.reshape(choices.shape))
