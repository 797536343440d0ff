"""The kernel for the lookup's search (see `reference/lookup.py`).

Its loop runs only as far as the text goes. Inside a kernel, such a loop causes no wait for the host.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.gpu.launch import Target, load

_WINDOW, _MOST_PARTS = 1024, 32


def _kernel(texts_ref: Any, slots_ref: Any, ends_ref: Any, ending_ref: Any, out_ref: Any) -> None:
    """Find the best match in every `parts`-th window of one text."""
    row, part, parts = pl.program_id(0), pl.program_id(1), out_ref.shape[1]
    slot, limit, longest = slots_ref[row], ends_ref[row], ending_ref.shape[1]

    def scan(turn: Array, best: Array) -> Array:
        ends = (turn * parts + part) * _WINDOW + jnp.arange(_WINDOW)
        has_token = load(texts_ref, (slot, ends), ends < limit, -1) >= 0

        def extend(back: Array, size: Array) -> Array:
            unbroken = has_token & (size == back) & (ends > back)
            tokens = load(texts_ref, (slot, ends - 1 - back), unbroken, -1)
            return size + (tokens == ending_ref[row, longest - 1 - back]).astype(jnp.int32)

        size = jax.lax.fori_loop(0, longest, extend, jnp.zeros(_WINDOW, jnp.int32))
        return jnp.maximum(best, jnp.where(size > 0, size * texts_ref.shape[1] + ends, 0).max())

    turns = pl.cdiv(pl.cdiv(limit, _WINDOW) - part, parts)
    out_ref[row, part] = jax.lax.fori_loop(0, turns, scan, jnp.int32(0))


def longest_match(target: Target, texts: Array, slots: Array, ends: Array, ending: Array) -> Array:
    grid = len(slots), min(pl.cdiv(texts.shape[1], _WINDOW), _MOST_PARTS)
    inputs = [texts, slots, ends, ending]
    return target.launch("longest_match", _kernel, grid, Shape(grid, jnp.int32), inputs, warps=4).max(axis=1)
