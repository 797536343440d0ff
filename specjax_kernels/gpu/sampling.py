"""The kernels for sampling and log-probabilities. All their branches and loops are inside the kernels.

Each op takes two launches. The first spreads over the whole card and summarises each segment of 128 tokens of
the vocabulary. The second has one program for each row. It usually reads only a shortlist of segments: those
with the highest peaks, where a peak is a largest logit.

`reference/sampling.py` explains the race of arrival times by which a token is drawn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.gpu.launch import Target, constant, load, padded
from specjax_kernels.gpu.numbers import from_order, to_order
from specjax_kernels.gpu.routing import TAKEN, take_best
from specjax_kernels.reference.sampling import Best, Filters, arrival_times

Carry = TypeVar("Carry")

_SEGMENT, _SEGMENTS_A_PROGRAM, _SHORTLIST = 128, 16, 64
_LANES = 512  # The threads in a row's program. With fewer, a shortlist would not fit in their registers.
_LOWEST = -3e38  # This stands in for a peak of -inf, which would give NaN when subtracted from -inf.


def _read(logits_ref: Any, row: Array, segments: Array) -> tuple[Array, Array]:
    """Return the logits of some segments, and their token ids. Logits past the vocabulary are -inf."""
    ids = segments[:, None] * _SEGMENT + jnp.arange(_SEGMENT)[None, :]
    return load(logits_ref, (row, ids), ids < logits_ref.shape[1], -jnp.inf), ids


def _first_lowest(values: Array, ids: Array, axis: int | None = None) -> tuple[Array, Array]:
    """Return the lowest of `values`, and the lowest id that has that value."""
    lowest = values.min(axis=axis)
    return lowest, jnp.where(values == (lowest if axis is None else lowest[:, None]), ids, 2**30).min(
        axis=axis
    )


def _summary_kernel(*refs: Any) -> None:
    logits_ref, wanted_ref, temperature_ref, *keys_ref, peaks_ref, mass_ref, winners_ref = refs
    row, first = pl.program_id(0), pl.program_id(1) * _SEGMENTS_A_PROGRAM
    here = row, pl.ds(first, _SEGMENTS_A_PROGRAM)

    @pl.when(wanted_ref[row] >= 0)
    def summarise() -> None:
        values, ids = _read(logits_ref, row, first + jnp.arange(_SEGMENTS_A_PROGRAM))
        # A NaN counts as +inf.
        peaks_ref[here] = peaks = jnp.where(values < jnp.inf, values, jnp.inf).max(axis=1)
        temperature = temperature_ref[row]

        def race() -> Array:
            weights = jnp.exp((values - jnp.maximum(peaks, _LOWEST)[:, None]) / temperature)
            mass_ref[here] = weights.sum(axis=1)
            return (
                arrival_times(keys_ref[0][row, 0], keys_ref[0][row, 1], ids, weights) if keys_ref else -values
            )

        winners = _first_lowest(jax.lax.cond(temperature > 0, race, lambda: -values), ids, axis=1)[1]
        winners_ref[here] = jnp.minimum(winners, logits_ref.shape[1] - 1)


def _summarise(target: Target, logits: Array, wanted: Array, temperature: Array, *keys: Array) -> list[Array]:
    """Return each segment's peak, mass and winner, for the rows where `wanted` is not negative.

    The mass is the sum of `exp((logit - peak) / temperature)`. The winner is the token that wins the race
    within the segment, or its argmax at temperature 0 or without `keys`.
    """
    programs = pl.cdiv(logits.shape[1], _SEGMENT * _SEGMENTS_A_PROGRAM)
    shape = len(logits), programs * _SEGMENTS_A_PROGRAM
    outputs = [Shape(shape, dtype) for dtype in (jnp.float32, jnp.float32, jnp.int32)]
    inputs = [logits, wanted, temperature, *keys]
    return target.launch(
        "summarise_logits", _summary_kernel, (len(logits), programs), outputs, inputs, warps=4
    )


class _Row:
    """One row of logits and its segments' peaks, as a program sees them. It exists only during tracing."""

    def __init__(self, index: Array, logits_ref: Any, peaks_ref: Any) -> None:
        self.index, self._logits, self._segments = index, logits_ref, peaks_ref.shape[1]
        self.peaks = self.summary(peaks_ref, -jnp.inf)
        self.peak = self.peaks.max()

    def summary(self, ref: Any, padding: float) -> Array:
        """Load this row's value for each segment from one of the results of `_summarise`."""
        segments = jnp.arange(padded(self._segments))
        return load(ref, (self.index, segments), segments < self._segments, padding)

    def shortlist(self, count: Array | int) -> Array:
        """Put the `count` segments with the highest peaks on the shortlist, and return their lowest peak."""
        ids, best, left = take_best(to_order(self.peaks), count, _SHORTLIST)
        self._shortlist = jnp.where(best > TAKEN, ids, self._segments)
        # The highest logit outside the shortlist.
        self.rest = from_order(jnp.maximum(left.max(), to_order(constant(-jnp.inf))))
        last = jnp.where(jnp.arange(_SHORTLIST) < count, best, 2**31 - 1).min()
        return jnp.where(last > TAKEN, from_order(last), constant(-jnp.inf))

    def fold(self, edge: Array, visit: Callable[[Carry, Array, Array], Carry], start: Carry) -> Carry:
        """Reduce with `visit` over tiles of logits and ids that include every logit at or above `edge`.

        Only the shortlist is read if no other segment reaches `edge`. Otherwise the whole row is read.
        """
        is_short = edge > self.rest

        def step(index: Array, carry: Carry) -> Carry:
            segments = jnp.where(is_short, self._shortlist, index * _SHORTLIST + jnp.arange(_SHORTLIST))
            return visit(carry, *_read(self._logits, self.index, segments))

        steps = jnp.where(is_short, jnp.int32(1), jnp.int32(pl.cdiv(self._segments, _SHORTLIST)))
        return jax.lax.fori_loop(0, steps, step, start)

    def total(self, edge: Array, weigh: Callable[[Array], Any]) -> Array:
        """Return the sum of `weigh` over the logits at or above `edge`."""

        def add(total: Array, values: Array, _: Array) -> Array:
            return total + jnp.where(values >= edge, weigh(values), 0.0).sum()

        return self.fold(edge, add, jnp.float32(0))

    def first_lowest(
        self, edge: Array, rank: Callable[[Array, Array], tuple[Array, Array]]
    ) -> tuple[Array, Array]:
        """Return `_first_lowest` of `rank(logits, ids)`, over at least the logits at or above `edge`."""

        def better(best: tuple[Array, Array], values: Array, ids: Array) -> tuple[Array, Array]:
            value, token = _first_lowest(*rank(values, ids))
            wins = (value < best[0]) | ((value == best[0]) & (token < best[1]))
            return jnp.where(wins, value, best[0]), jnp.where(wins, token, best[1])

        return self.fold(edge, better, (jnp.float32(jnp.inf), jnp.int32(2**30)))

    def threshold(self, lowest: Array, weigh: Callable[[Array], Any], needed: Array, enough: Array) -> Array:
        """Find by bisection the highest threshold, from `lowest` up, that keeps a total weight of `needed`.

        The search stops early once the result is known to be at most `enough`.
        """
        settled, shortlisted = to_order(enough) + 1, to_order(self.rest) + 1

        def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            trial = (low >> 1) + (high >> 1) + (low & high & 1)
            for guess in (shortlisted, settled):
                trial = jnp.where((low < guess) & (guess < high), guess, trial)
            weight = self.total(from_order(trial), weigh)
            high = jnp.where(weight == needed, trial + 1, jnp.where(weight > needed, high, trial))
            return jnp.where(weight >= needed, trial, low), high

        bounds = to_order(lowest), to_order(self.peak) + 1
        return from_order(
            jax.lax.while_loop(lambda b: b[1] > jnp.maximum(b[0] + 1, settled), halve, bounds)[0]
        )


def _draw_kernel(*refs: Any, cutoffs: bool) -> None:
    """Sample one row's token from the winners of its segments, and find the row's cutoff."""
    (
        logits_ref,
        wanted_ref,
        keys_ref,
        peaks_ref,
        mass_ref,
        winners_ref,
        *filter_refs,
        tokens_ref,
        cutoffs_ref,
    ) = refs
    index, last = pl.program_id(0), logits_ref.shape[1] - 1
    temperature, top_k, top_p, min_p = (ref[index] for ref in filter_refs)

    def choose() -> tuple[Array, Array]:
        row, never = _Row(index, logits_ref, peaks_ref), constant(-jnp.inf)
        winners = row.summary(winners_ref, last)

        def weigh(values: Array) -> Array:
            return jnp.exp((values - row.peak) / temperature)

        def race(cutoff: Array, values: Array, ids: Array) -> tuple[Array, Array]:
            weights = jnp.where(values >= cutoff, weigh(values), 0.0)
            return arrival_times(keys_ref[index, 0], keys_ref[index, 1], ids, weights), ids

        def draw() -> tuple[Array, Array]:
            token = jnp.minimum(_first_lowest(*race(never, logits_ref[index, winners], winners))[1], last)
            logit = logits_ref[index, token]
            filters = ((top_k > 0) | (top_p < 1) | (min_p > 0)) & ((logit < row.peak) | cutoffs)
            return jax.lax.cond(filters, lambda: apply_filters(token, logit), lambda: (token, never))

        def apply_filters(token: Array, logit: Array) -> tuple[Array, Array]:
            """Find the cutoff of the filters, and draw again only if they remove `token`.

            If the winner among all tokens is kept, it is also the winner among the kept tokens.
            """
            row.shortlist(jnp.where(top_k > 0, jnp.minimum(top_k, _SHORTLIST), jnp.int32(_SHORTLIST)))
            cutoff, enough = row.peak + temperature * jnp.log(min_p), never if cutoffs else logit
            by_count = jnp.where(top_k == 0, row.peak, jnp.where(top_p < 1, never, enough))
            cutoff = row.threshold(cutoff, jnp.ones_like, top_k.astype(jnp.float32), by_count)
            mass = jax.lax.cond(
                (top_p < 1) & (cutoff > never),
                lambda: row.total(cutoff, weigh),
                lambda: (row.summary(mass_ref, 0) * weigh(row.peaks)).sum(),
            )
            cutoff = row.threshold(cutoff, weigh, top_p * mass, jnp.where(top_p < 1, enough, row.peak))
            again = functools.partial(row.first_lowest, cutoff, functools.partial(race, cutoff))
            return jax.lax.cond(logit >= cutoff, lambda: token, lambda: again()[1]), cutoff

        is_finite = jnp.abs(row.peak) < jnp.inf
        return jax.lax.cond(
            (temperature > 0) & is_finite,
            draw,
            lambda: (_first_lowest(-row.peaks, winners)[1], jnp.where(is_finite, row.peak, jnp.nan)),
        )

    token, cutoffs_ref[index] = jax.lax.cond(wanted_ref[index] >= 0, choose, lambda: (0 * index, constant(0)))
    tokens_ref[index] = jnp.minimum(token, last)


def sample(
    target: Target, logits: Array, filters: Filters, keys: Array, live: Array, *, cutoffs: bool
) -> tuple[Array, Array]:
    wanted = live - 1 - jnp.arange(len(logits))
    summary = _summarise(target, logits, wanted, filters.temperature, keys)
    tokens, lowest = target.launch(
        "draw",
        functools.partial(_draw_kernel, cutoffs=cutoffs),
        (len(logits),),
        [Shape((len(logits),), dtype) for dtype in (jnp.int32, jnp.float32)],
        [logits, wanted, keys, *summary, *filters],
        warps=_LANES // target.card.wavefront,
    )
    return tokens, lowest


def _top_kernel(*refs: Any, target: Target, top: int) -> None:
    """Find one row's `top` highest logits, its logsumexp, and how many logits exceed the given token's."""
    logits_ref, tokens_ref, own_ref, peaks_ref, mass_ref, values_ref, ids_ref, total_ref, above_ref = refs
    index, ranks, room = pl.program_id(0), jnp.arange(padded(top)), jnp.zeros(padded(top), jnp.int32)

    def score() -> tuple[Array, Array, Array, Array]:
        row = _Row(index, logits_ref, peaks_ref)
        edge = row.shortlist(top)

        def take(rank: Array, found: tuple[Array, ...]) -> tuple[Array, ...]:
            logits, tokens, logit, token = found

            def later(values: Array, ids: Array) -> tuple[Array, Array]:
                left = (ids < logits_ref.shape[1]) & ((values < logit) | ((values == logit) & (ids > token)))
                return jnp.where(left, -values, jnp.inf), jnp.where(left, ids, 2**30)

            negated, best = row.first_lowest(edge, later)
            return (
                jnp.where(ranks == rank, -negated, logits),
                jnp.where(ranks == rank, best, tokens),
                -negated,
                best,
            )

        start: Any = room.astype(jnp.float32), room, jnp.float32(jnp.inf), jnp.int32(-1)
        logits, tokens, _, _ = jax.lax.fori_loop(0, top, take, start)
        peak, own = jnp.maximum(row.peak, _LOWEST), own_ref[index]
        mass = (row.summary(mass_ref, 0) * jnp.exp(row.peaks - peak)).sum()
        above = row.total(own, lambda values: (values > own).astype(jnp.float32))
        return logits, tokens, peak + jnp.log(mass), above

    zero = constant(0)
    logits, tokens, total, above = jax.lax.cond(
        tokens_ref[index] >= 0, score, lambda: (room + zero, room, zero, zero)
    )
    target.store(values_ref, (index, ranks), logits, ranks < top)
    target.store(ids_ref, (index, ranks), tokens, ranks < top)
    total_ref[index], above_ref[index] = total, above.astype(jnp.int32)


def best_logits(target: Target, logits: Array, tokens: Array, own: Array, *, top: int) -> Best:
    """Compute the reference's `best_logits`, skipping the rows whose token is negative."""
    rows = len(logits)
    peaks, mass, _ = _summarise(target, logits, tokens, jnp.ones(rows))
    found = target.launch(
        "best_logits",
        functools.partial(_top_kernel, target=target, top=top),
        (rows,),
        [Shape(shape, dtype) for shape in ((rows, top), (rows,)) for dtype in (jnp.float32, jnp.int32)],
        [logits, tokens, own, peaks, mass],
        warps=_LANES // target.card.wavefront,
    )
    return Best(*found)
