"""Schemas, for formats that are not JSON: what a bare value means, and what a grammar can say of it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from specjax.replies.grammar import Grammar, Json

_NOTES = {"$comment", "$defs", "$schema", "default", "definitions", "description", "examples", "title"}
_PYTHON = {"True": True, "False": False, "None": None}  # As templates print them.
_TYPES = {str: "string", list: "array", dict: "object", type(None): "null"}
_DEPTH = 8


class Inexact(Exception):
    """The format's own syntax cannot be held to this schema."""


@dataclass(frozen=True)
class Shape:
    """Part of a tool's schema. That may be nonsense, as nothing has to compile it."""

    schema: Json
    root: Json
    nullable: bool = False
    depth: int = 0

    def inner(self, schema: Any) -> Shape:
        """With references followed, and "or null" taken out."""
        nullable = False
        for _ in range(_DEPTH):
            schema = {k: v for k, v in schema.items() if k not in _NOTES} if isinstance(schema, dict) else {}
            kinds, options = _listed(schema.get("type")), _listed(schema.get("anyOf"))
            if len(kinds) == 2 and "null" in kinds and "enum" not in schema and "const" not in schema:
                schema, nullable = schema | {"type": kinds[kinds[0] == "null"]}, True
            elif len(schema) == 1 and len(options) == 2 and {"type": "null"} in options:
                schema, nullable = options[options[0] == {"type": "null"}], True
            elif len(schema) == 1 and (target := self._target(schema)) is not None:
                schema = target
            else:
                break
        return Shape(schema if isinstance(schema, dict) else {}, self.root, nullable, self.depth + 1)

    def member(self, key: str) -> Shape:
        return self.inner(_named(self.schema, "properties").get(key, self.schema.get("additionalProperties")))

    @property
    def types(self) -> set[str]:
        schema = self.schema
        kinds = {kind for kind in _listed(schema.get("type")) if isinstance(kind, str)}
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        kinds |= {_TYPES.get(type(value), "number") for value in values}
        if self.depth < _DEPTH:  # One level of options: references could make more take for ever.
            for option in [*_listed(schema.get("anyOf")), *_listed(schema.get("oneOf"))][:32]:
                kinds |= Shape(self.inner(option).schema, self.root, depth=_DEPTH).types
        return kinds | {"null"} if self.nullable else kinds

    def value(self, text: str) -> Any:
        """What `text` stands for. It stays text if it is nothing else."""
        types, word = self.types, text.strip()
        if "string" in types:
            return None if "null" in types and word in ("null", "None") else text
        try:
            return _PYTHON[word] if word in _PYTHON else json.loads(word, strict=False, parse_constant=int)
        except ValueError:
            return text

    def only(self, *keywords: str) -> None:
        if self.schema.keys() - _NOTES - {"type", *keywords} or self.depth > _DEPTH:
            raise Inexact

    def members(self) -> list[tuple[str, Shape, bool]]:
        """Each property's name and shape, and whether it is required."""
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
        self.only("items")
        return self.inner(self.schema.get("items"))

    def text_rule(self, grammar: Grammar, end: str, *banned: str, around: str = "") -> str:
        """A string without quotes or escapes, then `end`."""
        self.only("enum")
        if "enum" not in self.schema and self.schema.get("type") == "string":
            return f"{grammar.text(around)} {grammar.until(end, *banned)}"
        words = _listed(self.schema.get("enum"))
        if not words or not all(isinstance(word, str) and "<" not in word for word in words):
            raise Inexact
        words = words + ["null"] * (self.nullable and bool(around))
        return f"({' | '.join(grammar.text(around + word + around + end) for word in words)})"

    def json_rule(self, grammar: Grammar) -> str:
        schema = {"anyOf": [self.schema, {"type": "null"}]} if self.nullable else self.schema
        if '"$ref"' not in (text := json.dumps(schema)):
            return grammar.json(schema)
        shared = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        if re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)', text + json.dumps(shared)):
            raise Inexact
        return grammar.json(schema | shared)

    def _target(self, schema: Json) -> Any:
        found = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref")))
        return found and _named(self.root, found[1]).get(found[2])


def shape_of(schema: Json) -> Shape:
    return Shape(schema, schema)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _named(schema: Json, keyword: str) -> Json:
    return value if isinstance(value := schema.get(keyword), dict) else {}
