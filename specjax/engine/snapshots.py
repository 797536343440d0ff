"""Prefix caching for recurrent layers, which can resume only where a copy of their state was kept."""

from __future__ import annotations

from collections import OrderedDict


class Snapshots:
    """Spare rows of the recurrent state, named like the page with which their prefix ends."""

    def __init__(self, rows: range) -> None:
        self._rows = rows
        self._row_of: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._row_of

    def find(self, digest: bytes) -> int:
        self._row_of.move_to_end(digest)
        return self._row_of[digest]

    def add(self, digest: bytes) -> int:
        """The row to write it to."""
        if digest not in self._row_of:
            is_full = len(self._row_of) == len(self._rows)
            self._row_of[digest] = (
                self._row_of.popitem(last=False)[1] if is_full else self._rows[len(self._row_of)]
            )
        return self.find(digest)

    def clear(self) -> None:
        self._row_of.clear()
