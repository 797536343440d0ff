"""Judging a drafter on held-out answers, as it would be served.

The drafter runs as in the engine: with its cache, its kernels and its quantised weights, and with each
request's own noise and filters. Only the target is left out, since its states and tokens were captured.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from specjax.decoding.acceptance import leading
from specjax.decoding.sampling import pick_draft
from specjax.decoding.state import Layout, Penalties, Requests
from specjax.drafters import Context, Draft, Memory, Observed
from specjax.drafters.tapped import Tapped
from specjax.layers.cache import Cache
from specjax.layers.cache_spec import pages_for
from specjax.layers.ragged import Ragged
from specjax.learning.store import Notes
from specjax.models import Hidden, Tables
from specjax.training.answers import Corpus
from specjax_kernels import Filters

_SLOTS, _PROMPT_ROWS = 8, 256
_LEAST_GAIN = 1.01  # A smaller one is not worth a version.
_FALSE_ALARMS = 0.01  # The chance that a drafter which is no better gets in.


class Counts(NamedTuple):
    """For each answer, the rounds that had drafts, and the drafts that were accepted."""

    drafts: np.ndarray
    accepted: np.ndarray

    @property
    def accepted_length(self) -> float:
        return 1 + float(self.accepted.sum() / max(self.drafts.sum(), 1))


def is_better(before: Counts, after: Counts, prompts: np.ndarray) -> bool:
    """Whether the gain is large enough, and passes a paired t-test over the different `prompts`."""
    gains = np.bincount(np.unique(prompts, return_inverse=True)[1], after.accepted - before.accepted)
    if len(gains) < 2 or after.accepted_length < _LEAST_GAIN * before.accepted_length:
        return False
    error = gains.std(ddof=1) / len(gains) ** 0.5
    return bool(gains.mean() > scipy.special.stdtrit(len(gains) - 1, 1 - _FALSE_ALARMS) * error)


def served_drafts(layout: Layout) -> int:
    """The N at which a drafter is trained and judged. With automatic N, it is the drafter's default."""
    return min(layout.default_drafts or layout.max_drafts, layout.max_drafter_drafts)


class _Borrowed(NamedTuple):
    """All that such a drafter uses of its target."""

    tables: Tables


class _Answers(NamedTuple):
    """A batch of whole answers, with a row for each slot. An unused slot has a `total` of 0."""

    tokens: Array
    features: Array
    total: Array
    notes: Notes


class _Progress(NamedTuple):
    memory: Memory
    observed: Array  # The positions that the drafter has been shown.
    length: Array  # The tokens that are committed, with the anchor.
    drafts: Array
    accepted: Array


class Replay:
    """Counts what drafters of one shape would have had accepted in a corpus of captured answers."""

    def __init__(self, layout: Layout, tables: Tables, corpus: Corpus) -> None:
        self._layout, self._tables, self._corpus = layout, tables, corpus
        self.notes = Notes(*map(corpus.column, Notes._fields))
        self._block = served_drafts(layout) + 1
        self._length = -(-(int(corpus.lengths.max()) + self._block) // 256) * 256
        options = layout.ops.compiler_options
        self._round = jax.jit(self._run_round, static_argnums=0, compiler_options=options)

    def count(self, drafter: Tapped) -> Counts:
        order = np.argsort(self._corpus.lengths)  # A batch takes as many rounds as its longest answer.
        counts = Counts(np.zeros(len(order), int), np.zeros(len(order), int))
        for members in np.split(order, range(_SLOTS, len(order), _SLOTS)):
            answers, length = self._batch(members)
            zeros = jnp.zeros(_SLOTS, jnp.int32)
            progress = _Progress(self._new_memory(drafter), zeros, jnp.asarray(length), zeros, zeros)
            total = np.asarray(answers.total)
            while (unseen := (length - 1 - np.asarray(progress.observed)) * (length < total)).any():
                width = _SLOTS * self._block if unseen.sum() <= _SLOTS * self._block else _PROMPT_ROWS
                progress = self._round(width, drafter, self._tables, answers, progress)
                length = np.asarray(progress.length)
            counts.drafts[members] = np.asarray(progress.drafts)[: len(members)]
            counts.accepted[members] = np.asarray(progress.accepted)[: len(members)]
        return counts

    def _batch(self, members: np.ndarray) -> tuple[_Answers, np.ndarray]:
        """Return the answers, and the length of each one's text when its prompt has been run."""
        answers, shape = [self._corpus[member] for member in members], (_SLOTS, self._length)
        tokens, total, length = np.zeros(shape, np.int32), *np.zeros((2, _SLOTS), np.int32)
        features = np.zeros((*shape, answers[0].features.shape[1]), np.float16)
        for slot, answer in enumerate(answers):
            total[slot], length[slot] = len(answer.tokens), 1 + np.argmax(answer.top_probs[:, 0] > 0)
            tokens[slot, : total[slot]], features[slot, : total[slot]] = answer.tokens, answer.features
        notes = Notes(*(column[np.resize(members, _SLOTS)] for column in self.notes))
        return jax.device_put(cast(Any, _Answers)(tokens, features, total, notes)), length

    def _new_memory(self, drafter: Tapped) -> Memory:
        assert drafter.cache_spec is not None
        spec, pages = drafter.cache_spec._replace(max_len=self._length), pages_for(self._length)
        cache = Cache.empty(self._layout.ops, spec, _SLOTS, [_SLOTS * pages] * len(spec.groups))
        table = 1 + jnp.arange(_SLOTS * pages, dtype=jnp.int32).reshape(_SLOTS, pages)
        return Memory(cache._replace(tables=(table,) * len(spec.groups)), drafter.new_carry(_SLOTS))

    def _run_round(
        self, width: int, drafter: Tapped, tables: Tables, answers: _Answers, progress: _Progress
    ) -> _Progress:
        """Show the drafter up to `width` committed rows, and judge its drafts where it has seen all."""
        memory, observed, length, drafts, accepted = progress
        rows = Ragged.pack((length - 1 - observed) * (length < answers.total), width)
        positions = observed[rows.slots] + rows.offsets
        taps = jnp.split(answers.features[rows.slots, positions], len(drafter.taps), axis=1)
        final = dict[Any, Array](zip(drafter.taps, taps, strict=True)).get(drafter.normed_tap, taps[0])
        context = Context(cast(Any, _Borrowed(tables)), cast(Any, None), answers.tokens, length)
        memory = drafter.observe(
            memory, context, Observed(rows, positions, Hidden(final, (*taps,)), rows.counts)
        )
        observed += rows.counts

        ready, size = (rows.counts > 0) & (observed == length - 1), self._block - 1
        blank = jnp.zeros((_SLOTS, size), jnp.int32)
        draft = Draft(blank, ready * (answers.total - length - 1).clip(0, size), None, blank + 1.0, blank)
        pick = functools.partial(pick_draft, self._layout, self._requests(answers, length), None)
        draft, memory = drafter.propose(memory, context, draft, pick, _SLOTS)
        truth = jnp.take_along_axis(answers.tokens, length[:, None] + jnp.arange(size), axis=1)
        hits = leading((jnp.arange(size) < draft.counts[:, None]) & (draft.tokens == truth))
        return _Progress(
            memory, observed, length + ready * (hits + 1), drafts + (draft.counts > 0), accepted + hits
        )

    def _requests(self, answers: _Answers, length: Array) -> Requests:
        """The requests as the sampler of drafts sees them. They have no penalties, bias or grammar."""
        zeros, vocabulary = jnp.zeros(_SLOTS), jnp.zeros((_SLOTS, self._layout.vocab_size))
        temperature, top_k, top_p, min_p = answers.notes.filters.T
        return cast(Any, Requests)(
            # The sampler reads only the anchor, and an index past the end gives the last column.
            tokens=jnp.take_along_axis(answers.tokens, length[:, None] - 1, axis=1),
            length=answers.notes.first_positions + length,  # The noise depends on the true position.
            min_length=0 * length,
            max_length=answers.notes.first_positions + answers.total,
            running=zeros == 0,
            keys=answers.notes.keys,
            filters=cast(Any, Filters)(temperature, top_k.astype(jnp.int32), top_p, min_p),
            penalties=Penalties(zeros + 1, zeros, zeros),
            marks=vocabulary.astype(jnp.int32),
            bias=vocabulary,
            **dict.fromkeys(["adjusts", "guided", "scores_output", "scores_prompt"], zeros > 0),
        )
