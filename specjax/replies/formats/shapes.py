"""Reading a tool's schema for the call formats that are not JSON.

In those formats a value is bare text, so only the schema can say whether `1` is a number or a string. Their
grammars are built from the schema too, and can enforce only simple schemas.
"""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from specjax.replies.formats.base import read_json
from specjax.replies.grammar import Grammar, Json
from specjax.replies.schemas import DEFINITIONS, kind_of, listed, resolve, values_of

_IGNORED = {"$id", *DEFINITIONS}
# Chat templates print these constants in Python's spelling.
_PYTHON = {"True": True, "False": False, "None": None}
_MAX_DEPTH, _MAX_PARTS = 8, 64
# The beginnings of bare text that `Shape.value` may yet read as JSON, with or without a code fence.
_FENCE = r"[`\s]*(?:json\s*)?"
_SCALAR_START = re.compile(rf"{_FENCE}(?:[\d.eE+-]*|[a-zA-Z]{{0,5}})[`\s]*")
_NESTED_START = re.compile(rf'{_FENCE}[\[{{"]')


class Inexact(Exception):
    """A grammar in the format's own syntax cannot enforce this schema."""


@dataclass(frozen=True)
class Shape:
    """The schema of one value within a tool's parameters.

    The schema may be nonsense, since a request without a grammar never compiles it.

    Attributes:
        schema: The value's own schema.
        root: The tool's whole schema, in which references are looked up.
        nullable: Whether the value may also be null, which `schema` then leaves out.
        depth: How deeply the value is nested.
    """

    schema: Json
    root: Json
    nullable: bool = False
    depth: int = 0

    def inner(self, schema: Any) -> Shape:
        """Return the shape of a nested schema, with references followed and "or null" moved to `nullable`."""
        nullable = False
        for _ in range(_MAX_DEPTH):
            schema = schema if isinstance(schema, dict) else {}
            schema = {key: value for key, value in schema.items() if key not in _IGNORED}
            kinds, options = listed(schema.get("type")), listed(schema.get("anyOf"))
            if len(kinds) == 2 and "null" in kinds and "enum" not in schema and "const" not in schema:
                schema, nullable = schema | {"type": kinds[kinds[0] == "null"]}, True
            elif len(schema) == 1 and len(options) == 2 and {"type": "null"} in options:
                schema, nullable = options[options[0] == {"type": "null"}], True
            elif len(schema) == 1 and (target := resolve(self.root, schema.get("$ref"))) is not None:
                schema = target
            else:
                break
        return Shape(schema if isinstance(schema, dict) else {}, self.root, nullable, self.depth + 1)

    @functools.cached_property
    def parts(self) -> list[Json]:
        """The schema and those that it is composed of, up to a limit, since references can form a cycle."""
        parts = [self.schema]
        for part in parts:
            inner = [x for key in ("allOf", "anyOf", "oneOf") for x in listed(part.get(key))[:_MAX_PARTS]]
            inner.append(resolve(self.root, part.get("$ref")))
            parts += [x for x in inner if isinstance(x, dict)][: _MAX_PARTS - len(parts)]
        return parts

    @property
    def keys(self) -> set[str]:
        """The names of the properties that the schema lists."""
        return {key for part in self.parts for key in _named(part, "properties")}

    def member(self, key: str) -> Shape:
        """Return the shape of an object's property."""
        found = [named[key] for part in self.parts if key in (named := _named(part, "properties"))]
        return self._any_of(found or [part.get("additionalProperties") for part in self.parts])

    def item(self, index: int) -> Shape:
        """Return the shape of an array's item at `index`."""

        def of(part: Json) -> Any:
            items = part.get("items")
            placed = listed(part.get("prefixItems")) or (items if isinstance(items, list) else [])
            return placed[index] if index < len(placed) else items

        return self._any_of(list(map(of, self.parts)))

    @property
    def types(self) -> set[str]:
        """The JSON types that the schema allows. The set is empty if the schema does not say."""
        kinds = {"null"} if self.nullable else set()
        for part in self.parts:
            kinds |= {kind for kind in listed(part.get("type")) if isinstance(kind, str)}
            kinds |= set(map(kind_of, values_of(part)))
        return kinds

    def value(self, text: str) -> Any:
        """Convert bare text to a value of a type that the schema allows, or else return the text itself."""
        types, word = self.types, text.strip()
        if any(text in values_of(part) for part in self.parts):
            return text
        if "boolean" in types and word.lower() in ("true", "false"):
            return word.lower() == "true"
        try:
            value = read_json(word) if types != {"string"} else text
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError):
            return text
        fits = kind_of(value) in types or (type(value) is int and "integer" in types)
        return value if "string" not in types or (fits and not isinstance(value, str)) else text

    def begins_string(self, start: str) -> bool:
        """Whether `value` returns the text itself for every text that begins with `start`."""
        if (types := self.types) == {"string"}:
            return True
        may_nest = "string" not in types or types & {"array", "object"}
        return not _SCALAR_START.fullmatch(start) and not (may_nest and _NESTED_START.match(start))

    def _any_of(self, schemas: list[Any]) -> Shape:
        options = [schema for schema in schemas if isinstance(schema, dict)]
        return self.inner(options[0] if len(options) == 1 else {"anyOf": options} if options else {})

    def only(self, *keywords: str) -> None:
        """Raise `Inexact` if the schema has keywords besides `type` and these, or is nested too deeply."""
        if self.schema.keys() - _IGNORED - {"type", *keywords} or self.depth > _MAX_DEPTH:
            raise Inexact

    def members(self) -> list[tuple[str, Shape, bool]]:
        """Return the name and shape of each property, and whether it is required, for building a grammar."""
        self.only("properties", "required", "additionalProperties")
        properties, required = self.schema.get("properties"), self.schema.get("required", [])
        if (
            not isinstance(properties, dict)
            or not isinstance(required, list)
            or self.schema.get("additionalProperties")
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(
                re.fullmatch(r"[\w.-]+", key) and isinstance(properties[key], dict) for key in properties
            )
        ):
            raise Inexact
        needed = set(required)
        return [(key, self.member(key), key in needed) for key in properties]

    def items(self) -> Shape:
        """Return the shape of all of an array's items, for building a grammar."""
        self.only("items")
        return self.inner(self.schema.get("items"))

    def text_rule(self, grammar: Grammar, end: str, *banned: str, around: str = "") -> str:
        """Return the fragment for a string without quotes or escapes, followed by `end`.

        A free string may not contain the `banned` texts. `around` is the text that pads a value.
        """
        self.only("enum", "const")
        if not self.schema.keys() & {"enum", "const"} and self.schema.get("type") == "string":
            return f"{grammar.text(around)} {grammar.until(end, *banned)}"
        words = values_of(self.schema)
        if not words or not all(isinstance(word, str) and "<" not in word for word in words):
            raise Inexact
        words = words + (["null", "None"] if around else ["null"]) * self.nullable
        return f"({' | '.join(grammar.text(around + word + around + end) for word in words)})"

    def python_words(self) -> list[str]:
        """Return those of "True", "False" and "None" whose values the schema certainly allows."""
        words = ["None"] * self.nullable
        for part in listed(self.schema["anyOf"]) if self.schema.keys() == {"anyOf"} else [self.schema]:
            if isinstance(part, dict) and part.keys() <= {"type", "enum", "const"}:
                kinds, values = listed(part.get("type")), values_of(part)
                words += [
                    word
                    for word, value in _PYTHON.items()
                    if (not kinds or kind_of(value) in kinds)
                    and (not values or any(x is value for x in values))
                ]
        return words

    def json_rule(self, grammar: Grammar) -> str:
        """Return the fragment for the value in JSON, including any definitions that it refers to."""
        schema = {"anyOf": [self.schema, {"type": "null"}]} if self.nullable else self.schema
        if '"$ref"' not in (text := json.dumps(schema)):
            return grammar.json(schema)
        shared = {key: self.root[key] for key in DEFINITIONS if key in self.root}
        if re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)', text + json.dumps(shared)):
            raise Inexact
        return grammar.json(schema | shared)


def shape_of(schema: Json) -> Shape:
    """Return the shape of a tool's whole schema."""
    return Shape(schema, schema)


def _named(schema: Json, keyword: str) -> Json:
    return value if isinstance(value := schema.get(keyword), dict) else {}
