"""Packing answers into rows of equal length. A step's batch depends on the seed and the step alone."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from specjax.layers.dense import Texts
from specjax.training.answers import Corpus


class Row(NamedTuple):
    """Several answers packed into L positions, with A anchors from which the drafter drafts."""

    texts: Texts
    remaining: Int[Array, " A"]  # How many tokens follow each anchor in its answer; 0 for an unused anchor.
    labels: Int[Array, " L"]  # Labels and top ids are rows of the drafter's head, or -1 if it lacks them.
    top_ids: Int[Array, "L top"]
    top_probs: Float[Array, "L top"]


def rows_in_head(ids: np.ndarray | None, vocab: int) -> np.ndarray:
    """The row of each of the target's tokens in a head that scores `ids` (all for None), or else -1."""
    ids, rows = np.arange(vocab) if ids is None else ids, np.full(vocab, -1, np.int32)
    rows[ids] = np.arange(len(ids))
    return rows


def pack(lengths: np.ndarray, width: int) -> list[list[int]]:
    """Group texts into rows. A row takes the longest text that is left, then the shortest while they fit."""
    waiting, rows = deque(np.argsort(lengths, kind="stable").tolist()), []
    while waiting:
        rows.append([waiting.pop()])
        while waiting and lengths[rows[-1]].sum() + lengths[waiting[0]] <= width:
            rows[-1].append(waiting.popleft())
    return rows


class Rows:
    """A corpus, packed into rows of equal width."""

    def __init__(self, corpus: Corpus, head_row: np.ndarray, seed: int) -> None:
        """`head_row` is the result of `rows_in_head`."""
        self._corpus, self._head_row, self._seed = corpus, head_row, seed
        self.width = -(-int(corpus.lengths.max()) // 32) * 32
        self._packed = pack(corpus.lengths, self.width)
        self._order = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, 0, epoch]).permutation(len(self))
        )

    def __len__(self) -> int:
        return len(self._packed)

    def sampled(self, number: int, anchors: int) -> Row:
        """Row `number` of an endless, shuffled stream, with newly drawn random anchors."""
        epoch, index = divmod(number, len(self))
        row, rng = self.whole(self._order(epoch)[index]), np.random.default_rng([self._seed, 1, number])
        chosen: Any = np.argsort(rng.random(self.width) + (row.remaining == 0))[:anchors]
        return row._replace(
            texts=row.texts._replace(anchors=chosen.astype(np.int32)), remaining=row.remaining[chosen]
        )

    def whole(self, index: int) -> Row:
        """Row `index` with every position as an anchor. An index past the last row gives unused anchors."""
        answers = [self._corpus[member] for member in self._packed[index % len(self)]]

        def join(arrays: Any) -> Any:
            joined = np.concatenate(list(arrays))
            return np.pad(joined, [(0, self.width - len(joined))] + [(0, 0)] * (joined.ndim - 1))

        tokens, features, top_ids, top_probs = map(join, zip(*answers, strict=True))
        positions = [np.arange(len(answer.tokens), dtype=np.int32) for answer in answers]
        remaining = join(counts[::-1] for counts in positions) * (top_probs[:, 0] > 0) * (index < len(self))
        everywhere: Any = np.arange(self.width, dtype=np.int32)
        head_row: Any = self._head_row
        return Row(
            Texts(tokens, join(positions), features, everywhere),
            remaining,
            head_row[tokens],
            head_row[top_ids],
            top_probs,
        )
