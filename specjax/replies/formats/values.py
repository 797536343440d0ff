"""Streaming the values of a call's arguments as JSON, whatever syntax the model writes them in.

The functions here raise ValueError at anything whose meaning is in doubt. That ends the streaming of the
call, whose remainder is sent once it is whole.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from specjax.replies.formats.base import PartialCall, dump, read_json
from specjax.replies.formats.cursor import Cursor, Sink, Steps
from specjax.replies.formats.shapes import Shape

WORD = re.compile(r"[\w.+-]*")  # A key without quotes, a number or a constant.
MAX_DEPTH = 32  # Each token passes through a generator for each level of nesting.

_MAX_START = 64  # The characters of a bare value that may decide its type.
# The first half of a surrogate pair is matched only once it is known whether the second half follows.
_JSON_UNITS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB]).{4}|\\u.{4}(?=[^\\]|\\[^u]|\\u.{4}))*', re.DOTALL
)
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Syntax:
    """A notation for values that has JSON's brackets and commas, but its own strings.

    Attributes:
        quotes: The texts that may open a string, the longest first.
        string: Reads a string after its opening quote, and passes the decoded text to a sink.
        bare_keys: Whether an object's keys may lack quotes.
    """

    quotes: tuple[str, ...]
    string: Callable[[Cursor, str, Sink], Steps[None]]
    bare_keys: bool = False

    def stream(self, cursor: Cursor, call: PartialCall, end: str = "}", depth: int = 0) -> Steps[None]:
        """Stream the items between an opening bracket, which has been read, and the closing bracket `end`.

        Parentheses hold keyword arguments. The closing bracket is not written.
        """
        if depth > MAX_DEPTH:
            raise ValueError
        call.write("[" if end == "]" else "{")
        keys, comma = set[str](), ""
        while not (yield from cursor.accept(end)):
            if end == "]":
                call.write(comma)
            else:
                call.write_key((yield from self._key(cursor, end == ")")), keys)
            rest = yield from self._value(cursor, call, depth)
            # Only what follows shows that a value has ended, and is not the start of an expression.
            after, comma = (yield from cursor.expect(",", end)), ", "
            call.write_value(rest)
            if after == end:
                break

    def _key(self, cursor: Cursor, is_keyword: bool) -> Steps[str]:
        parts: list[str] = []
        if quote := (yield from cursor.accept(*self.quotes)):
            yield from self.string(cursor, quote, parts.append)
        elif (self.bare_keys or is_keyword) and (word := (yield from cursor.span(WORD))):
            parts.append(word)
        else:
            raise ValueError
        yield from cursor.expect("=" if is_keyword else ":")
        return "".join(parts)

    def _value(self, cursor: Cursor, call: PartialCall, depth: int) -> Steps[str]:
        """Stream a value up to its closing quote or bracket, and return the JSON that remains to write."""
        if quote := (yield from cursor.accept(*self.quotes)):
            call.write_value('"')
            yield from self.string(cursor, quote, call.write_text)
            return '"'
        if bracket := (yield from cursor.take("{", "[")):
            end = "}" if bracket == "{" else "]"
            yield from self.stream(cursor, call, end, depth + 1)
            return end
        return dump(read_json((yield from cursor.span(WORD))))


def _json_string(cursor: Cursor, quote: str, sink: Sink) -> Steps[None]:
    return cursor.quoted(_JSON_UNITS, quote, lambda run: sink(_DECODER.decode(f'"{run}"')))


JSON = Syntax(('"',), _json_string)


class BareValue:
    """A value without quotes, whose type comes from its schema.

    It is streamed once it is certain to be a string. Any other value is written when it ends, because text
    that turns out not to be JSON becomes a string.
    """

    def __init__(self, call: PartialCall, shape: Shape) -> None:
        self._call, self._shape = call, shape
        self._parts: list[str] = []
        self._start, self._is_string = "", False
        self._unwritten: list[str] = []
        self._written = 0

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, text: str) -> None:
        """Add to the value's text. Whitespace at its end is held back, as it may belong to the next tag."""
        self._parts.append(text)
        self._unwritten.append(text)
        if not self._is_string and len(self._start) < _MAX_START:
            self._start = (self._start + text)[:_MAX_START]
            self._is_string = self._shape.begins_string(self._start)
        if self._is_string and not text.isspace():
            unwritten = "".join(self._unwritten)
            sure = unwritten.rstrip()
            self._call.write_value("" if self._written else '"')
            self._call.write_text(sure)
            self._unwritten, self._written = [unwritten[len(sure) :]], self._written + len(sure)

    def finish(self, value: object) -> None:
        """Write what remains of `value`, which the whole text stands for."""
        if self._written and isinstance(value, str):
            self._call.write_text(value[self._written :])
            self._call.write('"')
        else:
            self._call.write_value(dump(value))
