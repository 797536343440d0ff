"""The reference for the lookup's search, which finds where the end of a text has occurred before.

The lookup drafts by copying the tokens that followed that earlier occurrence.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

_WINDOW = 256  # The positions searched at a time, so that the cost grows with the actual context length.


def longest_match(
    texts: Int[Array, "S L"], slots: Int[Array, " R"], ends: Int[Array, " R"], ending: Int[Array, "R M"]
) -> Int[Array, " R"]:
    """Find the longest suffix of each row of `ending` that occurs in the same row of `texts[slots]`.

    The result is `size * L + end`, or 0 if nothing matches. `size` is the length of the match and `end` is
    the position after it, which must be below `ends` and must hold a token. Of equally long matches the
    latest wins. Padding in the inputs is -1.
    """
    (count, longest), width = ending.shape, texts.shape[1]
    window = min(_WINDOW, width)

    def scan(index: Array, best: Array) -> Array:
        positions = index * window + jnp.arange(-longest, window)
        stretch = jnp.where((positions >= 0) & (positions < width), texts[slots[:, None], positions], -1)
        # Without the barrier, XLA would repeat the gather for each comparison.
        stretch, last = jax.lax.optimization_barrier((stretch, ending))
        size, end = jnp.full((count, window), longest), positions[longest:]
        for offset in range(longest):
            differs = stretch[:, offset : offset + window] != last[:, offset : offset + 1]
            size = jax.lax.select(differs, jnp.full_like(size, longest - 1 - offset), size)
        found = (size > 0) & (end < ends[:, None]) & (stretch[:, longest:] >= 0)
        return jnp.maximum(best, jnp.where(found, size * width + end, 0).max(axis=1))

    windows = 1 if window == width else -(-ends.max() // window)
    return jax.lax.fori_loop(0, windows, scan, jnp.zeros(count, jnp.int32))
