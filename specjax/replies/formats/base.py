"""The description of a tool call format, and the lenient JSON parser that the formats share."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.replies.grammar import Grammar, Json

_MAX_REPAIRS = 32  # Each repair costs another parse, so a text is parsed at most this many times.
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    """A call as a format has parsed it. The reply parser has yet to check its name and its arguments."""

    name: Any
    arguments: Any
    id: str | None = None  # Some formats have the model write an id.


class Unfinished(ValueError):
    """A call's text ends inside a string, so the supposed closing marker may be part of the string."""


@dataclass(frozen=True)
class CallFormat:
    """One way of writing tool calls: its markers, its parser and its grammar.

    Attributes:
        open: The text before the body of each call.
        close: The text after the body of each call.
        read: Parses a body, given each tool's schema. It raises ValueError if the body is garbled.
        rule: Returns the grammar fragment for a body, given a tool's name and schema. It raises `Inexact` if
            the format cannot enforce that schema.
        hints: A chat template that contains all of these texts uses this format.
        markers: The texts that may be tokens of their own. The first is the one that begins the calls.
        opening: The text that real calls begin with, which tells them from a mention of their marker.
        between: The text between two calls.
        section: The texts before and after all the calls of a reply, if the format has such.
    """

    open: str
    close: str
    read: Callable[[str, Mapping[str, Json]], Call]
    rule: Callable[[Grammar, str, Json], str]
    hints: tuple[str, ...]
    markers: tuple[str, ...]
    opening: str
    between: str = ""
    section: tuple[str, str] = ("", "")

    def calls(self, grammar: Grammar, schemas: Mapping[str, Json], parallel: bool, after_text: bool) -> str:
        """Return the grammar fragment for all of a reply's calls.

        With `after_text`, free text may come before the calls, or instead of them.
        """
        options = " | ".join(self.rule(grammar, name, schema) for name, schema in schemas.items())
        call = grammar.rule(f"({options}) {grammar.text(self.close)}")
        first = (self.section[0] and self.section[0] + self.between) + self.open
        between = grammar.text(self.between)
        rest = f"{call} ({between} {grammar.text(self.open)} {call})*" if parallel else call
        if self.section[1]:
            rest += f" {between} {grammar.text(self.section[1])}"
        if not after_text:
            return f"{grammar.text(first)} {rest}"
        lead = self.markers[0]
        return f"{grammar.free(lead)} | {grammar.until(lead)} {grammar.text(first.removeprefix(lead))} {rest}"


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
