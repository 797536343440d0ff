"""Drafting by lookup: find where the text's ending occurred before, and propose the tokens that followed.

The methods `ngram` and `suffix` use the lookup alone. With automatic N it also works beside any other
drafter.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from specjax.config import SpeculativeConfig
from specjax.drafters.base import Drafter, DrafterSpec, Lookup, Setup
from specjax.drafters.method import Method
from specjax.errors import InputError
from specjax_kernels import Backend


def search(
    ops: Backend,
    rule: Lookup,
    num_drafts: int,
    tokens: Int[Array, "S max_len"],
    slots: Int[Array, " R"],
    length: Int[Array, " R"],
    excerpts: Int[Array, "S E"] | None,
) -> tuple[Int[Array, "R N"], Int[Array, " R"]]:
    """Return the tokens that followed each text's longest match, padded with -1, and the size of that match.

    `excerpts` holds a piece of an earlier reply for each slot, which is searched too. Among matches of equal
    size the latest wins, and a match in the text itself beats one in the excerpt.
    """
    longest, ahead, length = rule.longest, jnp.arange(num_drafts), length[:, None]

    def read(texts: Array, positions: Array) -> Array:
        inside = (positions >= 0) & (positions < texts.shape[1])
        return jnp.where(inside, texts[slots[:, None], positions], -1)

    ending = read(tokens, length - longest + jnp.arange(longest))
    ending = jnp.where(ending < 0, -2, ending)  # Padding matches nothing.

    def match(texts: Array, ends: Array) -> tuple[Array, Array]:
        return jnp.divmod(ops.longest_match(texts, slots, ends, ending)[:, None], texts.shape[1])

    size, end = match(tokens, length[:, 0])
    # A continuation that runs into the end of the text repeats with the same period.
    found = read(tokens, end + ahead % jnp.maximum(length - end, 1))
    if excerpts is not None:
        other, end = match(excerpts, jnp.full(len(slots), excerpts.shape[1]))
        found, size = jnp.where(other > size, read(excerpts, end + ahead), found), jnp.maximum(other, size)
    return jnp.where(size >= rule.shortest, found, -1), size[:, 0]


class NoModel(Drafter):
    """The drafter of a method whose drafts all come from the lookup."""

    default_drafts = 5
    uses_pick = False


def suffix_rule(config: SpeculativeConfig) -> Lookup:
    """The rule of the `suffix` method, which takes matches from one token up and searches earlier replies."""
    replies = config.suffix_decoding_max_cached_requests
    corpus = config.suffix_decoding_corpus_tokens if replies else 0
    return Lookup(1, config.suffix_decoding_max_tree_depth, corpus, replies)


def prepare_suffix(setup: Setup) -> DrafterSpec:
    return _alone(setup, suffix_rule(setup.config))


def prepare_ngram(setup: Setup) -> DrafterSpec:
    low, high = setup.config.prompt_lookup_min, setup.config.prompt_lookup_max
    if setup.config.automatic and not (low or high):
        low, high = 1, 24  # Automatic N learns how often a match of each size is accepted.
    shortest, longest = low or high or 5, high or low or 5
    if shortest > longest:
        raise InputError(f"prompt_lookup_min={shortest} exceeds prompt_lookup_max={longest}. Lower it.")
    return _alone(setup, Lookup(shortest, longest))


def _alone(setup: Setup, rule: Lookup) -> DrafterSpec:
    """The spec of a method that drafts only by lookup."""
    if (model := setup.config.model) and model.strip("[]") not in (NGRAM.name, SUFFIX.name):
        raise InputError(
            f'The {setup.config.method} method uses no model. Remove "model": "{model}", or the method.'
        )
    drafter = NoModel()
    return DrafterSpec(drafter, lambda: drafter, block_drafts=0, lookup=rule)


NGRAM = Method("ngram", prepare_ngram, aliases=("ngram_gpu",), uses_model=False)
SUFFIX = Method("suffix", prepare_suffix, uses_model=False)
