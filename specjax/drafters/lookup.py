"""Drafting by lookup: find where the text's ending occurred before, and propose what followed.

It is a method of its own (`ngram`, `suffix`), and with automatic N it works beside any other.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Int

from specjax.config import SpeculativeConfig
from specjax.drafters.base import Blueprint, Context, Draft, Lookup, Memory, Observed, Pick, Setup
from specjax.errors import InputError
from specjax.layers.cache_spec import CacheSpec


def search(
    rule: Lookup,
    depth: int,
    window: int,
    tokens: Int[Array, "S max_len"],
    slots: Int[Array, " R"],
    length: Int[Array, " R"],
    excerpts: Int[Array, "S E"] | None,
) -> tuple[Int[Array, "R N"], Int[Array, " R"]]:
    """What followed each text's longest match, padded with -1, and that match's size.

    Of equal matches the latest wins, and the text's own beats one in its excerpt of an earlier reply.
    It searches `window` positions at a time, so that its cost follows the live context.
    """
    longest, ahead, length = rule.longest, jnp.arange(depth), length[:, None]

    def read(texts: Array, positions: Array) -> Array:
        inside = (positions >= 0) & (positions < texts.shape[1])
        return jnp.where(inside, texts[slots[:, None], positions], -1)

    ending = read(tokens, length - longest + jnp.arange(longest))
    ending = jnp.where(ending < 0, -2, ending)  # Padding matches nothing.

    def rank(texts: Array, first: Array | int, count: int) -> tuple[Array, Array]:
        """The matches that end before each of `count` positions, and those positions."""
        stretch = read(texts, first - longest + jnp.arange(longest + count)[None])
        stretch, last = jax.lax.optimization_barrier((stretch, ending))  # Or each comparison gathers anew.
        ends, size = first + jnp.arange(count), jnp.full((len(slots), count), longest)
        for index in range(longest):
            differs = stretch[:, index : index + count] != last[:, index : index + 1]
            size = jax.lax.select(differs, jnp.full_like(size, longest - 1 - index), size)
        return jnp.where(size > 0, size * texts.shape[1] + ends, 0), ends

    def scan(index: Array, best: Array) -> Array:
        ranks, ends = rank(tokens, index * window, window)
        return jnp.maximum(best, jnp.where(ends < length, ranks, 0).max(axis=1))

    windows = 1 if window >= tokens.shape[1] else -(-length.max() // window)
    best = jax.lax.fori_loop(0, windows, scan, jnp.zeros(len(slots), jnp.int32))
    size, end = jnp.divmod(best[:, None], tokens.shape[1])
    # A continuation that runs into the end of the text repeats with the same period.
    found = read(tokens, end + ahead % jnp.maximum(length - end, 1))
    if excerpts is not None:
        best = jnp.where(excerpts[slots] >= 0, rank(excerpts, 0, excerpts.shape[1])[0], 0).max(axis=1)
        other, end = jnp.divmod(best[:, None], excerpts.shape[1])
        found, size = jnp.where(other > size, read(excerpts, end + ahead), found), jnp.maximum(other, size)
    return jnp.where(size >= rule.shortest, found, -1), size[:, 0]


class NoModel(nnx.Module):
    """The drafter of a method that has only its lookup."""

    taps: tuple[int, ...] = ()
    cache_spec: CacheSpec | None = None
    default_depth = 5
    uses_pick = False

    def new_carry(self, num_slots: int) -> None:
        return None

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        return memory

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        return draft._replace(counts=0 * draft.counts), memory


def suffix_rule(config: SpeculativeConfig) -> Lookup:
    """Matches of any size, in earlier replies too."""
    replies = config.suffix_decoding_max_cached_requests
    corpus = config.suffix_decoding_corpus_tokens if replies else 0
    return Lookup(1, config.suffix_decoding_max_tree_depth, corpus, replies)


def prepare_suffix(setup: Setup) -> Blueprint:
    return _alone(setup, suffix_rule(setup.config))


def prepare_ngram(setup: Setup) -> Blueprint:
    low, high = setup.config.prompt_lookup_min, setup.config.prompt_lookup_max
    if setup.config.automatic and not (low or high):
        low, high = 1, 24  # It learns what each size is worth.
    shortest, longest = low or high or 5, high or low or 5
    if shortest > longest:
        raise InputError(f"prompt_lookup_min={shortest} exceeds prompt_lookup_max={longest}. Lower it.")
    return _alone(setup, Lookup(shortest, longest))


def _alone(setup: Setup, rule: Lookup) -> Blueprint:
    if (model := setup.config.model) and model.strip("[]") not in ("ngram", "suffix"):
        raise InputError(
            f'The {setup.config.method} method uses no model. Remove "model": "{model}", or the method.'
        )
    drafter = NoModel()
    return Blueprint(drafter, lambda: drafter, limit=0, lookup=rule)
