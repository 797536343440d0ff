"""The description of a tool call format, and the reading and writing of JSON that the formats share."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.grammar import Grammar, Json

NAME = re.compile(r"[\w.:-]*")  # The characters of a tool's name.
# Where a grammar's calls stand: as the whole answer, as an alternative to content that has a constraint, or
# after free text, which may also come instead of them.
Setting = Literal["alone", "beside_constraint", "after_text"]

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_MAX_REPAIRS = 32  # Each repair costs another parse, so a text is parsed at most this many times.
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    """A call as a format has parsed it. The reply parser has yet to check its name and its arguments."""

    name: Any
    arguments: Any
    id: str | None = None  # Some formats have the model write an id.


class PartialCall:
    """A call that is still being written: its name, and the start of what `dump` will make of its arguments.

    The last brace of the arguments is never written here, so they are never valid JSON.
    """

    def __init__(self, schemas: Mapping[str, Json]) -> None:
        self.schemas, self.name = schemas, ""
        self.id: str | None = None
        self._parts: list[str] = []
        self._has_value = False

    def set_name(self, name: str) -> None:
        """Name the tool. This raises ValueError if the request has no such tool."""
        if name not in self.schemas:
            raise ValueError
        self.name = name

    def write(self, punctuation: str) -> None:
        self._parts.append(punctuation)

    def write_key(self, key: str, earlier: set[str]) -> None:
        """Write a key, after a comma if there are `earlier` ones, and add it to them.

        A repeated key raises ValueError, since its value would replace one that has been written.
        """
        if key in earlier:
            raise ValueError
        self._parts.append(", " * bool(earlier) + f"{dump(key)}: ")
        earlier.add(key)

    def write_value(self, json_text: str) -> None:
        """Write a value or a part of one."""
        self._parts.append(json_text)
        self._has_value = True

    def write_text(self, text: str) -> None:
        """Write more of a string whose opening quote has been written."""
        self._parts.append(dump(text)[1:-1])

    def release(self) -> str:
        """Return what has been written since the last call. That is nothing until the first value begins."""
        if not self._has_value:
            return ""
        text, self._parts = "".join(self._parts), []
        return text


class Unfinished(ValueError):
    """A call's text ends inside a string, so the supposed closing marker may be part of the string."""


@dataclass(frozen=True)
class CallFormat:
    """One way of writing tool calls: its markers, its parsers and its grammar.

    Attributes:
        open: The text before the body of each call.
        close: The text after the body of each call.
        read: Parses a body, given each tool's schema. It raises ValueError if the body is garbled.
        stream: Reads a body while it is being written, and writes the part that `read` will agree with. It
            stops, or raises ValueError, at the end of the arguments or at the first thing that is in doubt.
        rule: Returns the grammar fragment for a body, given a tool's name and schema. It raises `Inexact` if
            the format cannot enforce that schema.
        hints: A chat template that contains all of these texts uses this format.
        markers: The texts that may be tokens of their own, starting with the one that the calls have first.
        opening: The text that real calls begin with, which tells them from a mention of their marker.
        between: The text between two calls.
        section: The texts before and after all the calls of a reply, if the format has such.
        padding: The text between those texts and the calls.
        punctuation: The texts that are skipped after a call.
        gap: Whitespace that a grammar allows before the calls, and between them if `between` is empty.
    """

    open: str
    close: str
    read: Callable[[str, Mapping[str, Json]], Call]
    stream: Callable[[Cursor, PartialCall], Steps[None]]
    rule: Callable[[Grammar, str, Json], str]
    hints: tuple[str, ...]
    markers: tuple[str, ...]
    opening: str
    between: str = ""
    section: tuple[str, str] = ("", "")
    padding: str = ""
    punctuation: tuple[str, ...] = ()
    gap: str = ""

    def may_end_reply(self, body: str, schemas: Mapping[str, Json]) -> bool:
        """Whether a body that `read` accepts is a call if the reply stops without any closing marker."""
        return not self.section[0]

    def calls(self, grammar: Grammar, schemas: Mapping[str, Json], parallel: bool, setting: Setting) -> str:
        """Return the grammar fragment for all of a reply's calls."""
        options = " | ".join(self.rule(grammar, name, schema) for name, schema in schemas.items())
        call = grammar.rule(f"({options}) {grammar.text(self.close)}")
        first = self.section[0] + self.padding + self.open
        gap = f"({grammar.text(self.gap)})?" if self.gap else ""
        between = grammar.text(self.between) or gap
        rest = f"{call} ({between} {grammar.text(self.open)} {call})*" if parallel else call
        if self.section[1]:
            rest += f" {grammar.text(self.padding)} {grammar.text(self.section[1])}"
        if setting != "after_text":
            return f"{gap} {grammar.text(first)} {rest}"
        lead = "".join(first.partition(self.markers[0])[:2])
        return f"{grammar.free(lead)} | {grammar.until(lead)} {grammar.text(first.removeprefix(lead))} {rest}"


def dump(value: Any) -> str:
    """Return a value in the JSON that clients get. This raises ValueError for NaN and infinity."""
    # Half of a surrogate pair cannot be encoded, so it stays a JSON escape.
    return _ENCODER.encode(value).encode(errors="backslashreplace").decode()


def read_json(text: str, braces: bool = False) -> Any:
    """Parse JSON, repairing the mistakes whose meaning is not in doubt.

    Those are a code fence, a trailing comma, and Python's spelling of strings and constants. With `braces`,
    an object may also have surplus closing braces, or lack its last one directly after another.
    """
    text = text.strip()
    if fenced := re.fullmatch(r"```(?:json)?(.*)```", text, re.DOTALL):
        text = fenced[1].strip()
    for _ in range(_MAX_REPAIRS):
        try:
            return json.loads(text, strict=False)  # Models put raw line feeds in strings.
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string"):
                raise Unfinished from None
            before, rest = text[: error.pos].rstrip(), text[error.pos :]
            if before.endswith(",") and rest.startswith(("]", "}")):
                text = before[:-1] + rest
            elif error.msg.startswith("Illegal trailing comma"):  # This is the message from Python 3.13 on.
                text = before + rest[1:]
            elif braces and error.msg == "Extra data" and not rest.strip("} \n"):
                text = before
            elif braces and not rest and before.endswith("}"):
                text, braces = before + "}", False
            elif word := re.match(r"(True|False|None)\b", rest):
                text = before + _JSON_WORDS[word[1]] + rest[word.end() :]
            elif rest.startswith("'") and before.endswith(("{", "[")):
                return _read_python(text)
            else:
                raise
    raise ValueError


def _read_python(text: str) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError from error
