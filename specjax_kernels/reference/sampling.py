"""The references for sampling and for log-probabilities.

A token is sampled as the argmax of the logits plus Gumbel noise. The noise is a hash of a key and the token
id, so a drafter that has the same key can add the same noise.

With a `split`, each device holds a shard of the vocabulary, and the devices exchange only a few numbers for
each row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, UInt32

from specjax_kernels.mesh import WHOLE, Split
from specjax_kernels.reference.routing import best_few


class Filters(NamedTuple):
    """Each row's sampling settings.

    A temperature of 0 is greedy. `top_k=0`, `top_p=1` and `min_p=0` turn those filters off.
    """

    temperature: Float[Array, " R"]
    top_k: Int[Array, " R"]
    top_p: Float[Array, " R"]
    min_p: Float[Array, " R"]


class TopLogprobs(NamedTuple):
    """The log-probabilities of each row's given token (column 0) and its likeliest tokens, best first."""

    ids: Int[Array, "R 1+top"]
    logprobs: Float[Array, "R 1+top"]
    ranks: Int[Array, " R"]  # The rank of the given token, counted from 1.


class Best(NamedTuple):
    """Each row's highest logits and two statistics, over one device's shard of the vocabulary."""

    values: Float[Array, "R top"]
    ids: Int[Array, "R top"]
    log_mass: Float[Array, " R"]  # The logsumexp of the logits.
    above: Int[Array, " R"]  # The number of logits that exceed the given token's.


def _scramble(x: Array) -> Array:
    """Mix the bits of `x` with MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _hash(first: Array, second: Array, counter: ArrayLike) -> Array:
    """Hash `counter` under the key whose two words are `first` and `second`."""
    return _scramble(_scramble(jnp.asarray(counter).astype(jnp.uint32) ^ first) + second)


def derive_keys(keys: UInt32[Array, "*B 2"], counter: ArrayLike) -> UInt32[Array, "*B 2"]:
    """Derive an independent key for each value of `counter`."""
    first, second = keys[..., 0], keys[..., 1]
    return jnp.stack([_hash(first, second, counter), _hash(~second, ~first, counter)], axis=-1)


def _fraction(bits: Array) -> Array:
    """Turn 32 random bits into a number that lies strictly between 0 and 1."""
    return jnp.minimum(((bits >> 1).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def uniform(keys: UInt32[Array, "*B 2"], counter: ArrayLike) -> Float[Array, "*B"]:
    """Return a uniform random number in (0, 1) that depends only on the key and the counter."""
    return _fraction(_hash(keys[..., 0], keys[..., 1], counter))


def arrival_times(first: Array, second: Array, ids: Array, weights: Array) -> Array:
    """Return an exponential random time for each token, divided by the token's weight.

    This is an exponential race: the token with the lowest time is the Gumbel argmax, and finding it this way
    takes one logarithm fewer. `first` and `second` are the words of the key.
    """
    return -jnp.log1p(-_fraction(_hash(first, second, ids))) / weights


def _threshold(logits: Array, weights: ArrayLike, needed: Array, split: Split) -> Array:
    """Return the highest threshold that keeps logits whose total weight is at least `needed`.

    A threshold keeps the logits at or above it. The search needs no sort: each pass over the logits finds
    four bits of the threshold.
    """
    sign = np.uint32(1 << 31)

    def as_float(order: Array) -> Array:
        return jax.lax.bitcast_convert_type(jnp.where(order >= sign, order ^ sign, ~order), jnp.float32)

    def try_digit(step: Array, found: Array) -> Array:
        trials = found | np.arange(1, 16, dtype=np.uint32)[:, None] << (28 - 4 * step).astype(jnp.uint32)
        mass = [jnp.where(logits >= edge[:, None], weights, 0).sum(axis=1) for edge in as_float(trials)]
        return jnp.where(split.sum(jnp.stack(mass)) >= needed, trials, found).max(axis=0)

    found = jax.lax.fori_loop(0, 8, try_digit, jnp.zeros(len(logits), jnp.uint32))
    return jnp.where(found > 0, as_float(found), -jnp.inf)


def _gather(values: Array, ids: Array, split: Split) -> tuple[Array, Array]:
    """Gather the candidate values and ids of all devices, in one all-gather."""
    both = split.gather(jnp.stack([values.view(jnp.int32), ids]))
    return both[0].view(jnp.float32), both[1]


def _best(values: Array, split: Split) -> tuple[Array, Array]:
    """Return each row's largest value, and the first token that has it."""
    peak, best = values.max(axis=1), split.first(values.shape[1]) + values.argmax(axis=1)
    if split.count == 1:
        return peak, best
    peaks, ids = _gather(peak[:, None], best[:, None], split)
    return peaks.max(axis=1), ids[jnp.arange(len(ids)), peaks.argmax(axis=1)]


def top_k(logits: Float[Array, "R V"], count: int, split: Split = WHOLE) -> tuple[Array, Array]:
    """Return the values and the ids of each row's `count` highest logits, over all shards."""
    values, ids = jax.lax.top_k(logits, min(count, logits.shape[1]))
    if split.count == 1:
        return values, ids
    values, ids = _gather(values, split.first(logits.shape[1]) + ids, split)
    values, places = jax.lax.top_k(values, count)
    return values, jnp.take_along_axis(ids, places, axis=1)


def sample(
    logits: Float[Array, "R V"],
    filters: Filters,
    keys: UInt32[Array, "R 2"],
    *,
    live: Array,
    split: Split = WHOLE,
    cutoffs: bool = True,
) -> tuple[Int[Array, " R"], Float[Array, " R"]]:
    """Sample a token for each row, and return the tokens and the rows' cutoffs.

    The token is `argmax(filtered logits / temperature + noise(key, token))`. The filters apply in the order
    min_p, top_k, top_p. The cutoff is the threshold at or above which they keep a logit, so tokens that tie
    at the cutoff are all kept.

    If `cutoffs` is false, a kernel may stop as soon as it knows the token, and return any lower cutoff. The
    cutoff is NaN exactly for the rows that have no distribution: rows that contain a NaN or +inf, and rows
    that contain only -inf.
    """
    peak, best = _best(jnp.where(jnp.isnan(logits), jnp.inf, logits), split)
    random = (filters.temperature > 0) & (jnp.arange(len(logits)) < live)

    def weights(cutoff: Array) -> Array:
        scaled = (logits - peak[:, None]) / filters.temperature[:, None]
        return jnp.where(logits >= cutoff[:, None], jnp.exp(scaled), 0)

    def by_count(cutoff: Array) -> Array:
        return _threshold(logits, 1.0, filters.top_k, split)

    def by_mass(cutoff: Array) -> Array:
        kept = weights(cutoff)
        return _threshold(logits, kept, filters.top_p * split.sum(kept.sum(axis=1)), split)

    def draw() -> tuple[Array, Array]:
        cutoff = peak + filters.temperature * jnp.log(filters.min_p)
        for on, find in ((filters.top_k > 0, by_count), (filters.top_p < 1, by_mass)):
            found = jax.lax.cond((on & random).any(), find, lambda cutoff: cutoff, cutoff)
            cutoff = jnp.where(on, found.clip(cutoff, peak), cutoff)
        arrivals = arrival_times(keys[:, :1], keys[:, 1:], split.ids(logits.shape[1]), weights(cutoff))
        return jnp.where(random, _best(-arrivals, split)[1], best), jnp.where(random, cutoff, peak)

    tokens, lowest = jax.lax.cond(random.any(), draw, lambda: (best, peak))
    return tokens, jnp.where(jnp.isfinite(peak), lowest, jnp.nan)


def sample_among(
    logits: Float[Array, "*B C"], ids: Int[Array, "*B C"], filters: Filters, keys: UInt32[Array, "*B 2"]
) -> tuple[Int[Array, "*B"], Float[Array, "*B C"]]:
    """Draw as `sample` would if the tokens `ids` had these logits and all others had -inf.

    Return the winner's place among `ids`, and the probabilities from which it was drawn. The filters compare
    every pair of tokens, which needs no sort and no loop, but suits only a few tokens.
    """
    temperature, top_k, top_p, min_p = (values[..., None] for values in filters)
    best = logits.argmax(axis=-1)
    weights = jnp.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    above = logits[..., None, :] > logits[..., :, None]
    weights = jnp.where((weights >= min_p) & ((top_k == 0) | (above.sum(axis=-1) < top_k)), weights, 0)
    mass_above = (above * weights[..., None, :]).sum(axis=-1)
    weights = jnp.where((top_p >= 1) | (mass_above < top_p * weights.sum(axis=-1, keepdims=True)), weights, 0)
    weights = jnp.where(temperature > 0, weights, jnp.arange(logits.shape[-1]) == best[..., None])
    winner = arrival_times(keys[..., :1], keys[..., 1:], ids, weights).argmin(axis=-1)
    return winner, weights / weights.sum(axis=-1, keepdims=True)


def best_logits(logits: Float[Array, "R V"], own: Float[Array, " R"], top: int) -> Best:
    """Return the `Best` of one shard of the logits. `own` is the logit of each row's given token."""
    return Best(*best_few(logits, top), jax.nn.logsumexp(logits, axis=1), (logits > own[:, None]).sum(axis=1))


def score_tokens(
    logits: Array,
    tokens: Array,
    top: int,
    split: Split,
    find_best: Callable[[Array, Array, int], Best] = best_logits,
    merge: Callable[[Array, int], tuple[Array, Array]] = best_few,
) -> TopLogprobs:
    """Compute `top_logprobs` without its conditional.

    Each device applies `find_best` to its own shard, and `merge` picks the best of all their candidates.
    """
    width, given = logits.shape[1], tokens.clip(0)[:, None]
    own = split.sum(jnp.take_along_axis(logits, split.local(given, width), axis=1, mode="fill", fill_value=0))
    values, ids, log_mass, above = find_best(logits, own[:, 0], min(top, width))
    log_mass, above = log_mass[:, None], above[:, None]
    if split.count > 1:
        both = (
            jnp.concatenate([log_mass, values], axis=1),
            jnp.concatenate([above, split.first(width) + ids], axis=1),
        )
        floats, ints = (x.reshape(len(logits), split.count, -1) for x in _gather(*both, split))
        log_mass, above = jax.nn.logsumexp(floats[..., :1], axis=1), ints[..., :1].sum(axis=1)
        if top:
            values, places = merge(floats[..., 1:].reshape(len(logits), -1), top)
            ids = jnp.take_along_axis(ints[..., 1:].reshape(len(logits), -1), places, axis=1)
    logprobs = jnp.concatenate([own, values], axis=1) - log_mass
    return TopLogprobs(jnp.concatenate([given, ids], axis=1), logprobs, 1 + above[:, 0])


def top_logprobs(
    logits: Float[Array, "R V"],
    tokens: Int[Array, " R"],
    *,
    top: int,
    split: Split = WHOLE,
    ranks: bool = True,
) -> TopLogprobs:
    """Return the log-probabilities of each row's token and of its `top` likeliest tokens.

    A row whose token is negative may be skipped. If `ranks` is false, a kernel may return any ranks.
    """
    rows = len(logits)

    def skip() -> TopLogprobs:
        return TopLogprobs(
            jnp.zeros((rows, top + 1), jnp.int32), jnp.zeros((rows, top + 1)), jnp.zeros(rows, jnp.int32)
        )

    return jax.lax.cond((tokens >= 0).any(), lambda: score_tokens(logits, tokens, top, split), skip)
