"""What a format of tool calls says about itself."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.replies.grammar import Grammar, Json

_MAX_REPAIRS = 32  # Each costs another reading.
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    name: Any
    arguments: Any
    id: str | None = None  # If the model writes one.


class Unfinished(ValueError):
    """The text ends inside a string, so the closing marker may be part of that."""


@dataclass(frozen=True)
class CallFormat:
    open: str
    close: str
    # From the text between those two and each tool's schema. It raises ValueError if the text is garbled.
    read: Callable[[str, Mapping[str, Json]], Call]
    # The rule for that text, from a tool's name and schema. It raises Inexact if there is none.
    rule: Callable[[Grammar, str, Json], str]
    hints: tuple[str, ...]  # A chat template that holds them all uses this format.
    markers: tuple[str, ...]  # The texts that may be tokens of their own. The first begins the calls.
    opening: str  # How calls begin, as opposed to a mention of their marker.
    between: str = ""
    section: tuple[str, str] = ("", "")  # Around all the calls.

    def calls(self, grammar: Grammar, schemas: Mapping[str, Json], parallel: bool, after_text: bool) -> str:
        """The rule for a reply's calls. With `after_text`, free text may come first, or alone."""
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
    """JSON, with the slips that leave no doubt: a code fence, a comma too many, or Python's spelling.

    With `braces`, an object may have closing braces to spare, or lack its own after another one.
    """
    text = text.strip()
    if fenced := re.fullmatch(r"```(?:json)?(.*)```", text, re.DOTALL):
        text = fenced[1].strip()
    for _ in range(_MAX_REPAIRS):
        try:
            return json.loads(text, strict=False)  # Models leave line feeds in strings.
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string"):
                raise Unfinished from None
            before, rest = text[: error.pos].rstrip(), text[error.pos :]
            if before.endswith(",") and rest.startswith(("]", "}")):
                text = before[:-1] + rest
            elif error.msg.startswith("Illegal trailing comma"):  # From Python 3.13 on.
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
