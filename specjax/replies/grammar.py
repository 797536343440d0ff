"""From a user's constraint to llguidance's grammar. A schema is only read: no `$ref` is ever fetched."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from specjax.config import StructuredOutputsParams
from specjax.errors import InputError
from specjax.replies.schemas import Json, close_objects, simplify

MAX_SIZE = 256 << 10  # Characters of a schema, regex or grammar.
MAX_GBNF_SIZE = 32 << 10  # Its converter is Python, and takes quadratic time.

# One space after each colon and comma. Free whitespace lets a model pad for ever, and forces few tokens.
_SPACED = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}


class Grammar:
    """Lark rules, and the whole grammars that they refer to.

    `markers` has an id for each that is a control token, which no text in a grammar matches.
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
        """The lexer is greedy and never goes back, so texts that begin alike must be cut alike."""
        pieces = re.split(f"({'|'.join(map(re.escape, self._markers))})", text) if self._markers else [text]
        return " ".join(
            literal(piece) if (id := self._markers.get(piece)) is None else f"<[{id}]>"
            for piece in filter(None, pieces)
        )

    def free(self, *banned: str) -> str:
        """Any text without these."""
        return self._terminal(f"/(?s:.*)/ & ~(/(?s:.*)/ ({' | '.join(map(literal, banned))}) /(?s:.*)/)")

    def until(self, marker: str, *banned: str) -> str:
        """Any text, to the end of the first `marker`."""
        rule = f"{self.free(marker, *banned)} {self.text(marker)}"
        # As two terminals, the first would take in the start of the marker, and never give it back.
        return self._terminal(rule) if self._markers.get(marker) is None else rule

    def json(self, schema: Mapping[str, Any], spacing: Json = _SPACED) -> str:
        return self._part(json_schema={**schema, "x-guidance": spacing})

    def constraint(self, given: StructuredOutputsParams) -> str:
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
        if start == "@g0":
            return json.dumps({"grammars": self._parts})
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        top = {"lark_grammar": "\n".join([f"start: {start}", *self._rules, *terminals])}
        return json.dumps({"grammars": [top, *self._parts]})

    def _terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def _counted(self, source: str) -> str:
        self._size += len(source)
        if self._size > 4 * MAX_SIZE:
            raise InputError(f"its grammar has over {4 * MAX_SIZE} characters")
        return source

    def _part(self, **source: Any) -> str:
        self._counted(str(source))
        self._parts.append({"name": f"g{len(self._parts)}", **source})
        return f"@{self._parts[-1]['name']}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def read_schema(given: str | Mapping[str, Any]) -> Json:
    """A copy that is plain JSON, in its simplest spelling."""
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
    if len(text) > MAX_SIZE:
        raise InputError(f"it has {len(text)} characters, and the limit is {MAX_SIZE}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"it is not valid Unicode at character {error.start}") from None
    return text


def _as_lark(text: str) -> str:
    if re.search(r"(?m)^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", text):
        return text
    if len(text) > MAX_GBNF_SIZE:
        raise InputError(f"GBNF may have at most {MAX_GBNF_SIZE} characters, so write it in Lark")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain Exceptions.
        raise InputError(f"it has no Lark `start:` rule, and is not valid GBNF: {error}") from None
