"""Following one tool call while the model writes it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from specjax.replies.formats.base import CallFormat, PartialCall
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.unmarked import UnmarkedFormat
from specjax.replies.grammar import Json


class CallStream:
    """Streams the part of a call whose meaning is clear into `call`, and then waits for the call's end.

    It never decides whether the call is valid. The format's `read` does that, once, on the whole body.

    Attributes:
        call: What is known of the call so far.
        cursor: The text, in which the call's body begins at `start`.
        ended: Whether the cursor has reached the first place where the body may end. If a text without a
            marker turns out to be no call, that place is `start`.
    """

    def __init__(self, format: CallFormat, schemas: Mapping[str, Json], text: str, start: int) -> None:
        self.call, self.cursor, self.start = PartialCall(schemas), Cursor(text, start), start
        self.ended = False
        self._steps = self._unmarked(format) if isinstance(format, UnmarkedFormat) else self._marked(format)

    def feed(self, text: str) -> None:
        """Add text, and read as far as possible."""
        self.cursor.add(text)
        self.ended = next(self._steps, True) is True

    def _marked(self, format: CallFormat) -> Steps[None]:
        with suppress(ValueError):
            yield from format.stream(self.cursor, self.call)
        # A closing marker that has been read whole was inside a string. One may also have been read in part.
        self.cursor.seek(max(self.cursor.position - len(format.close) + 1, self.start))
        yield from self.cursor.until((format.close,))

    def _unmarked(self, format: UnmarkedFormat) -> Steps[None]:
        is_call = False
        with suppress(ValueError):
            is_call = yield from format.recognise(self.cursor, self.call.schemas)
        self.cursor.seek(self.start)
        if is_call:
            with suppress(ValueError):
                yield from format.stream(self.cursor, self.call)
            self.cursor.seek(self.start)
            yield from format.skip(self.cursor)
