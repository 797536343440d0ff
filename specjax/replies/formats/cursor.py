"""Reading a text that is still being written, in time that is linear in its length."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
# A generator that reads from a `Cursor`. It yields whenever it needs more text, and returns its result.
Steps = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Cursor:
    """A position in a growing text.

    The methods that read are generators, to be called with `yield from`. Each waits until the text decides
    its result, so a parser that uses them is written as if the whole text were there.
    """

    def __init__(self, text: str, position: int) -> None:
        self._pieces = [text]
        # `_rest` is the text from `_offset` on, and `_at` is the cursor's position within it.
        self._rest, self._offset, self._at = text, 0, position

    @property
    def text(self) -> str:
        """All of the text so far."""
        return "".join(self._pieces)

    @property
    def position(self) -> int:
        return self._offset + self._at

    def add(self, text: str) -> None:
        """Append to the text."""
        self._pieces.append(text)
        self._rest, self._offset, self._at = self._rest[self._at :] + text, self.position, 0

    def seek(self, position: int) -> None:
        self._rest, self._offset, self._at = self.text, 0, position

    def take(self, *words: str) -> Steps[str]:
        """Read and return the first of `words` that comes next, or return "" if none does."""
        for word in words:
            while len(ahead := self._rest[self._at : self._at + len(word)]) < len(word):
                if not word.startswith(ahead):
                    break
                yield
            if ahead == word:
                self._at += len(word)
                return word
        return ""

    def accept(self, *words: str) -> Steps[str]:
        """Skip whitespace, and then `take` one of `words`."""
        yield from self.span(_SPACE)
        return (yield from self.take(*words))

    def expect(self, *words: str) -> Steps[str]:
        """`accept` one of `words`, and raise ValueError if none comes next."""
        if not (word := (yield from self.accept(*words))):
            raise ValueError
        return word

    def span(self, characters: re.Pattern[str]) -> Steps[str]:
        """Read and return a run of characters. The pattern has the form `[...]*`."""
        parts = [self._match(characters)]
        while self._at == len(self._rest):
            yield
            parts.append(self._match(characters))
        return "".join(parts)

    def word(self, characters: re.Pattern[str]) -> Steps[str]:
        """Skip whitespace, and then read a `span`."""
        yield from self.span(_SPACE)
        return (yield from self.span(characters))

    def until(self, markers: tuple[str, ...], sink: Sink | None = None) -> Steps[str]:
        """Pass the text before the next of `markers` to `sink`. Return that marker, without reading it."""
        (whole, begun), longest = _patterns(markers), max(map(len, markers))
        while True:
            tail = max(self._at, len(self._rest) - longest)
            found = whole.search(self._rest, self._at) or begun.search(self._rest, tail)
            start, self._at = self._at, found.start() if found else len(self._rest)
            if sink and start < self._at:
                sink(self._rest[start : self._at])
            if found and found[0] in markers:
                return found[0]
            yield

    def quoted(self, units: re.Pattern[str], quote: str, sink: Sink) -> Steps[None]:
        """Read through a string's closing `quote`, and pass the text before it to `sink`.

        `units` matches a run of plain characters and of whole escapes, so `sink` never gets half an escape.
        """
        while True:
            start = self._at
            if run := self._match(units):
                # The cursor stays before the run if `sink` rejects it.
                end, self._at = self._at, start
                sink(run)
                self._at = end
            if self._rest.startswith(quote, self._at):
                self._at += len(quote)
                return
            yield

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._rest, self._at)
        assert found is not None
        self._at = found.end()
        return found[0]


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a regex for any of the markers, and one for the beginning of one at the end of the text."""
    starts = (marker[:length] for marker in markers for length in range(1, len(marker) + 1))
    return re.compile("|".join(map(re.escape, markers))), re.compile(
        rf"(?:{'|'.join(map(re.escape, starts))})\Z"
    )
