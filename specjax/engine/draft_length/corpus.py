"""The earlier replies that the lookup may draft from.

The host finds where a request's ending has occurred, a round late. The device gets an excerpt around that
place, and finds the exact match itself.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from specjax.drafters import Lookup

_SIZES = (16, 6, 3, 1)  # The sizes of the endings that are indexed. The longest that has occurred wins.


class Corpus:
    """A ring of tokens, with -1 between replies, and a hash table of where each ending last occurred."""

    def __init__(self, rule: Lookup) -> None:
        self._rule, self._sizes = rule, sorted({min(size, rule.longest) for size in _SIZES}, reverse=True)
        self._ring = np.zeros(rule.corpus_tokens, np.int32)
        self._ends = np.zeros(len(_SIZES) * rule.corpus_tokens + 1, np.int64)
        self._starts: deque[int] = deque(maxlen=rule.corpus_replies)  # Positions count on as the ring wraps.
        self._length = 0

    def clear(self) -> None:
        self._starts.clear()

    def add(self, reply: Sequence[int]) -> None:
        start, tokens = self._length, (*reply, -1)[-len(self._ring) :]
        self._ring.put(range(start, start + len(tokens)), tokens, mode="wrap")
        self._starts.append(start)
        self._length += len(tokens)
        for size in self._sizes:
            ends = range(size, len(tokens) - 1)
            self._ends[[hash(tokens[end - size : end]) % len(self._ends) for end in ends]] = start + np.array(
                ends
            )

    def excerpt(self, text: Sequence[int], into: np.ndarray) -> None:
        """Copy the text around an earlier occurrence of `text`'s ending into `into`, if there is one.

        The ending itself comes to lie just before index `rule.longest`.
        """
        if not self._starts:
            return
        oldest, before = max(self._starts[0], self._length - len(self._ring)), self._rule.longest
        for size in self._sizes:
            ending = tuple(text[-size:])
            end = int(self._ends[hash(ending) % len(self._ends)])
            if end - size >= oldest and tuple(self._read(end - size, end).tolist()) == ending:
                first, last = max(end - before, oldest), min(end - before + len(into), self._length)
                into[first - end + before : last - end + before] = self._read(first, last)
                return

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self._ring.take(np.arange(start, stop), mode="wrap")
