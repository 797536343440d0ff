"""Finding where a text's ending has occurred before."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

_WINDOW = 256  # Positions that are searched at a time, so that the cost follows the live context.


def longest_match(
    texts: Int[Array, "S L"], slots: Int[Array, " R"], ends: Int[Array, " R"], ending: Int[Array, "R M"]
) -> Int[Array, " R"]:
    """`size * L + end` of the longest tail of `ending` in `texts[slots]`, or 0. The latest wins a tie.

    A match ends before a position `end` that is below `ends` and holds a token. Padding is -1.
    """
    (count, longest), width = ending.shape, texts.shape[1]
    window = min(_WINDOW, width)

    def scan(index: Array, best: Array) -> Array:
        positions = index * window + jnp.arange(-longest, window)
        stretch = jnp.where((positions >= 0) & (positions < width), texts[slots[:, None], positions], -1)
        stretch, last = jax.lax.optimization_barrier((stretch, ending))  # Or each comparison gathers anew.
        size, end = jnp.full((count, window), longest), positions[longest:]
        for offset in range(longest):
            differs = stretch[:, offset : offset + window] != last[:, offset : offset + 1]
            size = jax.lax.select(differs, jnp.full_like(size, longest - 1 - offset), size)
        found = (size > 0) & (end < ends[:, None]) & (stretch[:, longest:] >= 0)
        return jnp.maximum(best, jnp.where(found, size * width + end, 0).max(axis=1))

    windows = 1 if window == width else -(-ends.max() // window)
    return jax.lax.fori_loop(0, windows, scan, jnp.zeros(count, jnp.int32))
