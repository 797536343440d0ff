"""Drafting by lookup: find where the text's ending occurred before, and propose what followed."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.drafters.base import Blueprint, Context, Draft, Memory, Observed, Pick, Setup
from specjax.errors import InputError
from specjax.layers.cache_spec import CacheSpec
from specjax.layers.ragged import Ragged

_WINDOW = 2048  # Positions searched at a time, so that the cost follows the live context.


class Ngram(nnx.Module):
    taps: tuple[int, ...] = ()
    cache_spec: CacheSpec | None = None
    default_depth = 5
    uses_pick = False

    def __init__(self, shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest

    def new_carry(self, num_slots: int) -> None:
        return None

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        return memory

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        rows = Ragged.pack(draft.counts > 0, width)
        length = jnp.where(rows.mask, context.length[rows.slots], 0)[:, None]
        max_len = context.tokens.shape[1]
        window = min(_WINDOW, max_len)

        def read(positions: Array) -> Array:
            return jnp.where(positions >= 0, context.tokens[rows.slots[:, None], positions], -1)

        ending = read(length - 1 - jnp.arange(self.longest))  # Backwards.

        def search(index: Array, best: Array) -> Array:
            """Matches rank by their size, then by their end: the longest wins, and of those the latest."""
            text = read((index * window + jnp.arange(-self.longest, window))[None])
            ends = index * window + jnp.arange(window)
            matching, size = ends < length, jnp.int32(0)
            for back in range(self.longest):
                earlier = text[:, self.longest - 1 - back : -1 - back]
                matching &= (earlier == ending[:, back, None]) & (earlier >= 0)
                size += matching
            return jnp.maximum(best, (size * max_len + ends * (size > 0)).max(axis=1))

        windows = 1 if window == max_len else -(-length.max() // window)
        size, end = jnp.divmod(jax.lax.fori_loop(0, windows, search, jnp.zeros(width, jnp.int32)), max_len)
        # A continuation that runs into the end of the text repeats with the same period.
        source = end[:, None] + jnp.arange(draft.tokens.shape[1]) % jnp.maximum(length - end[:, None], 1)
        count = jnp.where(size >= self.shortest, draft.counts[rows.slots], 0)
        return draft._replace(
            tokens=draft.tokens.at[rows.owners].set(read(source), mode="drop"),
            counts=draft.counts.at[rows.owners].set(count, mode="drop"),
        ), memory


def prepare(setup: Setup) -> Blueprint:
    low, high = setup.config.prompt_lookup_min, setup.config.prompt_lookup_max
    shortest, longest = low or high or 5, high or low or 5
    if shortest > longest:
        raise InputError(f"prompt_lookup_min={shortest} exceeds prompt_lookup_max={longest}. Lower it.")
    if setup.config.model not in (None, "ngram", "[ngram]"):
        raise InputError(
            f'The ngram method uses no model. Remove "model": "{setup.config.model}", or the method.'
        )
    drafter = Ngram(shortest, longest)
    return Blueprint(drafter, lambda: drafter)
