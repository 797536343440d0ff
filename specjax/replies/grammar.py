"""Building a grammar for llguidance from a user's constraint and a model's formats.

A schema is only read: no `$ref` is ever fetched.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from specjax.config import StructuredOutputsParams
from specjax.errors import InputError
from specjax.replies.schemas import Json, close_objects, simplify

MAX_SIZE = 256 << 10  # The most characters that a schema, regex or grammar may have.
MAX_GBNF_SIZE = 32 << 10  # The converter from GBNF is written in Python, and takes quadratic time.

# The default spacing of JSON is one space after each colon and comma. Free whitespace would let a model pad
# its reply for ever, and would leave the grammar few tokens to force.
_SPACED = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}


class Grammar:
    """A builder for a grammar: Lark rules, and the sub-grammars, such as JSON schemas, that they refer to.

    The methods return fragments of Lark, which the caller combines and finally passes to `dump`.

    `markers` gives the id of each marker that is a control token, and None for any other. No text in a
    grammar matches a control token, so such a marker has to be written as its id.
    """

    def __init__(self, markers: Mapping[str, int | None]) -> None:
        self._markers, self._size = markers, 0
        self._terminals: dict[str, str] = {}
        self._rules: list[str] = []
        self._parts: list[Json] = []

    def rule(self, body: str) -> str:
        """Add a rule, and return its name."""
        self._rules.append(f"r{len(self._rules)}: {self._counted(body)}")
        return f"r{len(self._rules) - 1}"

    def text(self, text: str) -> str:
        """Return a fragment that matches exactly `text`.

        The text is always split at its markers. llguidance's lexer is greedy and never backtracks, so texts
        that begin alike must be split alike.
        """
        pieces = re.split(f"({'|'.join(map(re.escape, self._markers))})", text) if self._markers else [text]
        return " ".join(
            literal(piece) if (id := self._markers.get(piece)) is None else f"<[{id}]>"
            for piece in filter(None, pieces)
        )

    def regex(self, pattern: str) -> str:
        """Return a fragment that matches a regex, which must have no slash."""
        return self._terminal(self._counted(f"/{pattern}/"))

    def free(self, *banned: str, unlike: str = "") -> str:
        """Return a fragment that matches any text that contains none of the `banned` strings.

        If the regex `unlike` is given, the text may begin neither with a match of it nor with a marker.
        """
        body = f"/(?s:.*)/ & ~(/(?s:.*)/ ({' | '.join(map(literal, banned))}) /(?s:.*)/)"
        starts = " | ".join([f"/{unlike}/", *map(literal, self._markers)])
        return self._terminal(f"{body} & ~(({starts}) /(?s:.*)/)" if unlike else body)

    def until(self, marker: str, *banned: str, unlike: str = "") -> str:
        """Return a fragment that matches any text, without `banned` strings, through the first `marker`."""
        free = self.free(marker, *banned, unlike=unlike)
        controls = (text for text, id in self._markers.items() if id is not None and text in marker)
        at = min(map(marker.find, controls), default=len(marker))
        # The marker's plain text up to any control token must be in the same terminal as the text before it.
        # Otherwise the first terminal would consume the start of the marker, and never give it back.
        start = self._terminal(f"{free} {self.text(marker[:at])}") if at else free
        return f"{start} {self.text(marker[at:])}"

    def separated(self, members: Sequence[tuple[str, bool]], comma: str) -> str:
        """Return a fragment for a list with commas. Each member is a fragment, and whether it is required."""
        # The rules are built from the last member backwards. `first` matches the members from the current one
        # on when none came before, and `later` matches them when a comma must come first.
        first = later = '""'
        for member, required in reversed(members):
            rest = self.rule(f"{member} {later}")
            first = rest if required else self.rule(f"{rest} | {first}")
            later = self.rule(f"{literal(comma)} {rest}" + f" | {later}" * (not required))
        return first

    def json(self, schema: Mapping[str, Any], spacing: Json = _SPACED) -> str:
        """Return a fragment that matches JSON that fits `schema`."""
        return self._part(json_schema={**schema, "x-guidance": spacing})

    def constraint(self, given: StructuredOutputsParams) -> str:
        """Return a fragment for a request's `structured_outputs`."""
        if given.regex is not None:
            return self._part(lark_grammar=f"start: /{regex_to_lark(_bounded(given.regex), 'd')}/")
        if given.choice is not None:
            options = _bounded("|".join(map(literal, given.choice)))
            return self._part(lark_grammar=f"start: CHOICE\nCHOICE: {options}")
        if given.grammar is not None:
            return self._part(lark_grammar=_as_lark(_bounded(given.grammar)))
        schema = {"type": "object"} if given.json is None else read_schema(given.json)
        if given.disable_additional_properties:
            close_objects(schema)
        if given.whitespace_pattern is not None:
            return self.json(schema, {"whitespace_pattern": _bounded(given.whitespace_pattern)})
        return self.json(schema, {"whitespace_flexible": False} if given.disable_any_whitespace else _SPACED)

    def dump(self, start: str) -> str:
        """Return the whole grammar in llguidance's JSON form, with the fragment `start` as its start rule."""
        if start == "@g0":
            return json.dumps({"grammars": self._parts})
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        top = {"lark_grammar": "\n".join([f"start: {start}", *self._rules, *terminals])}
        return json.dumps({"grammars": [top, *self._parts]})

    def _terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def _counted(self, source: str) -> str:
        """Add `source` to the grammar's size, which is limited, and return it."""
        self._size += len(source)
        if self._size > 4 * MAX_SIZE:
            raise InputError(f"its grammar has over {4 * MAX_SIZE} characters")
        return source

    def _part(self, **source: Any) -> str:
        """Add a sub-grammar, and return the reference to it."""
        self._counted(str(source))
        self._parts.append({"name": f"g{len(self._parts)}", **source})
        return f"@{self._parts[-1]['name']}"


def literal(text: str) -> str:
    """Quote a text as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def read_schema(given: str | Mapping[str, Any]) -> Json:
    """Return a user's schema as a simplified copy that consists of plain JSON values."""
    try:
        text = given if isinstance(given, str) else json.dumps(dict(given), ensure_ascii=False)
        schema = pydantic_core.from_json(_bounded(text).encode(), allow_inf_nan=False)
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError("a schema must be a JSON object")
    return simplify(schema)


def _bounded(text: str) -> str:
    """Return `text` after checking that it is valid Unicode and within the size limit."""
    if len(text) > MAX_SIZE:
        raise InputError(f"it has {len(text)} characters, and the limit is {MAX_SIZE}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"it is not valid Unicode at character {error.start}") from None
    return text


def _as_lark(text: str) -> str:
    """Return a user's grammar in Lark. One without a Lark start rule is converted from GBNF."""
    if re.search(r"(?m)^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", text):
        return text
    if len(text) > MAX_GBNF_SIZE:
        raise InputError(f"GBNF may have at most {MAX_GBNF_SIZE} characters, so write it in Lark")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain Exceptions.
        raise InputError(f"it has no Lark `start:` rule, and is not valid GBNF: {error}") from None
