"""From a user's constraint to llguidance's grammar. A schema is only read: no `$ref` is ever fetched."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import pydantic_core
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from specjax.config import StructuredOutputsParams
from specjax.errors import InputError

MAX_SIZE = 256 << 10  # Characters of a schema, regex or grammar.

Json = dict[str, Any]

# One space after each colon and comma. Free whitespace lets a model pad for ever, and forces few tokens.
_SPACED = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}
_ONE_SCHEMA, _SOME_SCHEMAS = ("items", "additionalProperties"), ("anyOf", "oneOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class Grammar:
    """Lark rules, and the whole grammars that they refer to."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._parts: list[Json] = []

    def rule(self, body: str, attributes: str = "") -> str:
        """Add a rule, and return its name."""
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def json(self, schema: Mapping[str, Any], spacing: Json = _SPACED) -> str:
        return self._part(json_schema={**schema, "x-guidance": spacing})

    def constraint(self, given: StructuredOutputsParams) -> str:
        if given.regex is not None:
            return self._part(lark_grammar=f"start: /{regex_to_lark(_bounded(given.regex))}/")
        if given.choice is not None:
            return self._part(lark_grammar="start: " + _bounded(" | ".join(map(literal, given.choice))))
        if given.grammar is not None:
            return self._part(lark_grammar=_as_lark(_bounded(given.grammar)))
        schema = {"type": "object"} if given.json is None else read_schema(given.json)
        if given.disable_additional_properties:
            close_objects(schema)
        if given.whitespace_pattern is not None:
            return self.json(schema, {"whitespace_pattern": _bounded(given.whitespace_pattern)})
        return self.json(schema, {"whitespace_flexible": False} if given.disable_any_whitespace else _SPACED)

    def dump(self, start: str) -> str:
        if not self._rules and start == "@g0":
            return json.dumps({"grammars": self._parts})
        top = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [top, *self._parts]})

    def _part(self, **source: Any) -> str:
        self._parts.append({"name": f"g{len(self._parts)}", **source})
        return f"@{self._parts[-1]['name']}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def read_schema(given: str | Mapping[str, Any]) -> Json:
    """A copy that is plain JSON."""
    try:
        text = given if isinstance(given, str) else json.dumps(dict(given), ensure_ascii=False)
        schema = pydantic_core.from_json(_bounded(text).encode(), allow_inf_nan=False)
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError("a schema must be a JSON object")
    return schema


def close_objects(schema: Any) -> None:
    """Objects that list their properties get no others, unless they say so or are merged with another."""
    if not isinstance(schema, dict):
        return
    merged = "properties" in schema and schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    if "properties" in schema and not merged:
        schema.setdefault("additionalProperties", False)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            value = list(value.values())
        elif key in _ONE_SCHEMA:
            value = [value]
        elif key not in _SOME_SCHEMAS or merged:
            continue
        for inner in value if isinstance(value, list) else []:
            close_objects(inner)


def _bounded(text: str) -> str:
    if len(text) > MAX_SIZE:
        raise InputError(f"it has {len(text)} characters, and the limit is {MAX_SIZE}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"it is not valid Unicode at character {error.start}") from None
    return text


def _as_lark(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # The converter raises plain Exceptions.
        raise InputError(f"it has no Lark `start:` rule, and is not valid GBNF: {error}") from None
