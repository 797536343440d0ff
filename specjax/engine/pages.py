"""The host's bookkeeping for the KV cache: who holds each page, and which prefixes the pages store."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from specjax.layers.cache_spec import pages_for
from specjax_kernels import PAGE_SIZE


def extend_digests(digests: list[bytes], tokens: list[int], lookahead: int = 0, salt: bytes = b"") -> None:
    """Append a digest for each full page that lacks one. It is the page's key in the prefix cache.

    A digest covers the request's salt, all the tokens up to the page's end, and `lookahead` more.
    """
    span = PAGE_SIZE + lookahead
    for start in range(len(digests) * PAGE_SIZE, len(tokens) - span + 1, PAGE_SIZE):
        content = array("i", tokens[start : start + span]).tobytes()
        digests.append(hashlib.sha256((digests[-1] if digests else salt) + content).digest())


@dataclass
class Table:
    """The pages of one sequence in one pool."""

    pages: list[int] = field(default_factory=list)
    mapped: int = 0  # How many of the pages the device knows of.
    published: int = 0  # How many of them have been offered to other sequences.
    dropped: int = 0  # How many of them lie behind the window, and are no longer its own.


class PagePool:
    """The pages of one group of layers, numbered from 1 to `size`.

    A page that no sequence holds keeps its prefix until the pool has no blank page left.
    """

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size, self.window = size, window
        self._blank = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Stored prefixes without a holder, oldest first.
        self._holders: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def count_hits(self, digests: list[bytes]) -> int:
        return next((i for i, digest in enumerate(digests) if digest not in self._page_of), len(digests))

    def has_window(self, digests: list[bytes], count: int) -> bool:
        """Return whether the window at the end of a prefix of `count` pages is stored, if there is one."""
        needed = range(self._first_needed(count * PAGE_SIZE), count)
        return not self.window or all(digests[index] in self._page_of for index in reversed(needed))

    def can_start(self, hits: list[bytes], tokens: int) -> bool:
        first = self._first_needed(len(hits) * PAGE_SIZE)
        held_by_others = sum(self._page_of[digest] not in self._idle for digest in hits[first:])
        return pages_for(tokens) - first - held_by_others <= self.free

    def start(self, hits: list[bytes], tokens: int) -> Table:
        """Return a table with room for `tokens` that begins with a stored prefix.

        All its pages count as mapped, because the device gets the whole table when the request is admitted.
        """
        first = self._first_needed(len(hits) * PAGE_SIZE)
        pages = [self._page_of[digest] for digest in hits[first:]]
        for page in pages:
            self._idle.pop(page, None)
        self._holders.update(pages)
        table = Table([0] * first + pages, pages_for(tokens), len(hits), first)
        self.grow(table, tokens)
        return table

    def grow(self, table: Table, tokens: int) -> bool:
        """Give `table` room for `tokens` positions, or change nothing and return False."""
        missing = pages_for(tokens) - len(table.pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            if not self._blank:
                self._forget(next(iter(self._idle)))
            table.pages.append(self._blank.pop())
            self._holders[table.pages[-1]] = 1
        return True

    def publish(self, table: Table, digests: list[bytes], committed: int) -> None:
        """Add the pages that `committed` positions fill to the prefix cache, and free those behind the
        window.
        """
        while table.published < min(committed // PAGE_SIZE, len(table.pages), len(digests)):
            digest, page = digests[table.published], table.pages[table.published]
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest
            table.published += 1
        if self.window and (first := self._first_needed(committed)) > table.dropped:
            self._let_go(table.pages[table.dropped : first])
            table.dropped = first

    def release(self, table: Table) -> None:
        self._let_go(table.pages[table.dropped :][::-1])  # So that a prefix is evicted from its end.

    def _first_needed(self, committed: int) -> int:
        """Return the first page in the window of the last committed position, which a drafter may read."""
        return max(committed - self.window, 0) // PAGE_SIZE if self.window else 0

    def _let_go(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._digest_of:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._blank.append(page)

    def forget_prefixes(self) -> None:
        self._blank.extend(self._idle)
        for index in (self._idle, self._page_of, self._digest_of):
            index.clear()

    def _forget(self, page: int) -> None:
        del self._idle[page], self._page_of[self._digest_of.pop(page)]
        self._blank.append(page)


class Snapshots:
    """The prefix cache of recurrent layers, which can resume only where a copy of their state was kept.

    The copies lie in spare rows of the state. Each has the digest of the page with which its prefix ends.
    """

    def __init__(self, rows: range) -> None:
        self._rows = rows
        self._row_of: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._row_of

    def find(self, digest: bytes) -> int:
        self._row_of.move_to_end(digest)
        return self._row_of[digest]

    def add(self, digest: bytes) -> int:
        """Return the row to which the snapshot should be written. The least recently used one makes room."""
        if digest not in self._row_of:
            is_full = len(self._row_of) == len(self._rows)
            self._row_of[digest] = (
                self._row_of.popitem(last=False)[1] if is_full else self._rows[len(self._row_of)]
            )
        return self.find(digest)

    def clear(self) -> None:
        self._row_of.clear()
