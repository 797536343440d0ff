"""The earlier replies that the lookup may draft from.

The host finds where a request's ending has occurred, a round late. The device gets an excerpt around that
place, and finds the exact match itself. A request drafts only from the replies of requests with its own cache
salt, since the speed of its reply would tell it what they say.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.drafters import Lookup

_SIZES = (16, 6, 3, 1)  # The sizes of the endings that are indexed. The longest that has occurred wins.


class _Reply(NamedTuple):
    """A reply's place in the ring. Positions count on as the ring wraps."""

    start: int
    end: int
    salt: bytes


class Corpus:
    """A ring of the replies' tokens, and a hash table of where each ending last occurred under each salt."""

    def __init__(self, rule: Lookup) -> None:
        self._rule, self._sizes = rule, sorted({min(size, rule.longest) for size in _SIZES}, reverse=True)
        self._ring = np.zeros(rule.corpus_tokens, np.int32)
        self._ends = np.zeros(len(_SIZES) * rule.corpus_tokens + 1, np.int64)
        self._replies: deque[_Reply] = deque(maxlen=rule.corpus_replies)
        self._length = 0

    def clear(self) -> None:
        self._replies.clear()

    def add(self, reply: Sequence[int], salt: bytes = b"") -> None:
        start, tokens = self._length, tuple(reply[-len(self._ring) :])
        self._length += len(tokens)
        self._ring.put(range(start, self._length), tokens, mode="wrap")
        self._replies.append(_Reply(start, self._length, salt))
        for size in self._sizes:
            ends = range(size, len(tokens))
            self._ends[[self._key(tokens[end - size : end], salt) for end in ends]] = start + np.array(ends)

    def excerpt(self, text: Sequence[int], into: np.ndarray, salt: bytes = b"") -> None:
        """Copy the text around an earlier occurrence of `text`'s ending into `into`, if there is one.

        The ending itself comes to lie just before index `rule.longest`. Nothing of another reply is copied.
        """
        before = self._rule.longest
        for size in self._sizes if self._replies else ():
            ending = tuple(text[-size:])
            end = int(self._ends[self._key(ending, salt)])
            if end - size < (oldest := max(self._replies[0].start, self._length - len(self._ring))):
                continue
            if tuple(self._read(end - size, end).tolist()) != ending:
                continue
            reply = self._replies[bisect.bisect(self._replies, end, key=lambda reply: reply.start) - 1]
            if reply.salt == salt:  # Keys may collide.
                first, last = max(end - before, reply.start, oldest), min(end - before + len(into), reply.end)
                into[first - end + before : last - end + before] = self._read(first, last)
                return

    def _key(self, ending: tuple[int, ...], salt: bytes) -> int:
        # Unlike bytes, numbers hash alike in every process, so a run's drafts can be repeated.
        return hash((ending, int.from_bytes(salt))) % len(self._ends)

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self._ring.take(np.arange(start, stop), mode="wrap")
