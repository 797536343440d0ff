"""JSON schemas as generators write them, put into the spelling that grammars and readers of calls know.

A schema may be nonsense. What is not understood here stays as it is, for llguidance to explain.
"""

from __future__ import annotations

import copy
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_ONE = ("items", "additionalProperties", "additionalItems", "propertyNames", "unevaluatedProperties")
_SOME = ("allOf", "anyOf", "oneOf", "prefixItems")
DEFINITIONS = ("$defs", "definitions")
_NAMED = ("properties", "patternProperties", *DEFINITIONS)
_NOTES = {
    *("$comment", "$schema", "contentEncoding", "contentMediaType", "default", "deprecated", "description"),
    *("discriminator", "example", "examples", "externalDocs", "markdownDescription", "nullable"),
    *("propertyOrdering", "readOnly", "title", "writeOnly"),
}
# The values with which a keyword forbids nothing.
_HARMLESS: dict[str, list[Any]] = {
    **{key: [True, {}] for key in ("additionalItems", "items", "unevaluatedItems", "unevaluatedProperties")},
    **{key: [{}] for key in ("dependencies", "dependentRequired", "dependentSchemas", "patternProperties")},
    **{key: [0] for key in ("minItems", "minLength", "minProperties")},
    **{key: [False] for key in ("exclusiveMaximum", "exclusiveMinimum", "not", "uniqueItems")},
    "allOf": [[]],
    "pattern": ["", ".*"],
    "propertyNames": [True, {}, {"type": "string"}],
    "required": [[], True, False],  # The last two are draft 3's, which current drafts ignore.
}
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MACHINE_LIMIT = 2**53 - 1  # Generators give the range of the machine's type as bounds.
_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_MOST_INLINED, _MOST_DEPTH, _MOST_OPTIONS = 1 << 18, 8, 64  # References may multiply a schema's size.


def simplify(schema: Json) -> Json:
    """It changes `schema`. Keywords that forbid nothing go, and parts that are composed become one."""
    for part in list(_parts(schema))[::-1]:
        _respell(part)
    for _ in range(2):  # The second pass is for what the first has copied out of definitions.
        merger = _Merger(copy.deepcopy(schema))
        for part in list(_parts(schema))[::-1]:
            merger.rewrite(part, inlines=part is schema)
    return schema


def close_objects(schema: Json) -> None:
    """Objects that list their properties get no others, unless they say so or are merged with another."""

    def is_merged(part: Json) -> bool:
        return "allOf" in part or ("properties" in part and bool(part.keys() & {"anyOf", "oneOf", "$ref"}))

    merged = [inner for part in _parts(schema) if is_merged(part) for inner in (part, *_options(part))]
    merged += [target for part in merged if (target := resolve(schema, part.get("$ref")))]
    left_open = set(map(id, merged))
    for part in _parts(schema):
        if "properties" in part and id(part) not in left_open:
            part.setdefault("additionalProperties", False)


def resolve(root: Json, reference: Any) -> Json | None:
    """What a `$ref` names, if it lies within `root`."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: Any = root
    try:
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "number")


def _options(schema: Json) -> list[Json]:
    found = (inner for key in ("allOf", "anyOf", "oneOf") for inner in listed(schema.get(key)))
    return [inner for inner in found if isinstance(inner, dict)]


def _parts(schema: Json) -> Iterator[Json]:
    """`schema`, and then the schemas within it, each before its own."""
    waiting = [schema]
    while waiting:
        yield (part := waiting.pop())
        inner = [value for key in (*_ONE, *_SOME) for value in listed(part.get(key))]
        inner += [value for key in _NAMED if isinstance(part.get(key), dict) for value in part[key].values()]
        waiting += [value for value in inner if isinstance(value, dict)]


def _respell(schema: Json) -> None:
    nullable = schema.get("nullable") is True  # OpenAPI's.
    for key, value in list(schema.items()):
        is_far = key in _BOUNDS and type(value) in (int, float) and _BOUNDS[key] * value >= _MACHINE_LIMIT
        if (
            key in _NOTES
            or key.startswith("x-")
            or (value is None and key != "const")
            or any(type(value) is type(other) and value == other for other in _HARMLESS.get(key, ()))
            or (key == "format" and value not in _FORMATS)  # The standard makes it a mere annotation.
            or is_far
        ):
            del schema[key]
    kinds = [kind.lower() if isinstance(kind, str) else kind for kind in listed(schema.get("type"))]
    if nullable and kinds and "null" not in kinds:
        kinds.append("null")
    if kinds:
        schema["type"] = kinds if len(kinds) > 1 else kinds[0]
    if isinstance(
        options := schema.get("anyOf"), list
    ):  # zod spells "optional" with an option that is nothing.
        schema["anyOf"] = [option for option in options if option not in ({"not": {}}, False)] or options


class _Merger:
    def __init__(self, root: Json) -> None:
        self._root, self._room = root, _MOST_INLINED

    def rewrite(self, schema: Json, inlines: bool) -> None:
        """A lone `$ref` stays, unless it `inlines`."""
        options = schema.get("oneOf")
        if isinstance(options, list) and "anyOf" not in schema and self._are_apart(options):
            schema["anyOf"] = schema.pop("oneOf")
        if isinstance(options := schema.get("anyOf"), list) and len(options) == 1 and "allOf" not in schema:
            schema["allOf"] = schema.pop("anyOf")
        own = {key: value for key, value in schema.items() if key not in DEFINITIONS}
        if list(own) == ["allOf"] and isinstance(own["allOf"], list) and len(own["allOf"]) == 1:
            own = own["allOf"][0] if isinstance(own["allOf"][0], dict) else own
        if "allOf" in own or ("$ref" in own and (inlines or len(own) > 1)):
            own = self._flat(own) or own
        if self._unevaluated_are_additional(own):
            own["additionalProperties"] = own.pop("unevaluatedProperties")
        kept = {key: schema[key] for key in DEFINITIONS if key in schema}
        schema.clear()
        schema.update(own | kept)

    @staticmethod
    def _unevaluated_are_additional(schema: Json) -> bool:
        others = {"$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
        return "unevaluatedProperties" in schema and not schema.keys() & others

    def _flat(self, schema: Any, depth: int = 0) -> Json | None:
        """One schema without `$ref` and `allOf` at its top, or None if there is none so simple."""
        if not isinstance(schema, dict) or depth > _MOST_DEPTH or self._room < 0:
            return None
        parts = listed(schema.get("allOf"))
        if "$ref" in schema:
            text = json.dumps(resolve(self._root, schema["$ref"]))
            self._room -= len(text)
            parts = [json.loads(text), *parts]
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", *DEFINITIONS)}
        whole: Json | None = {}
        for part in [*(self._flat(part, depth + 1) for part in parts), own]:
            whole = None if whole is None or part is None else _both(whole, part)
        return whole

    def _are_apart(self, options: list[Any]) -> bool:
        """Whether no value fits two options, or a tag that has a default tells them apart."""
        flat = [self._flat(option) for option in options]
        if None in flat or (len(flat) > _MOST_OPTIONS and not all(_values(x) for x in flat)):
            return False
        if all(values := [_values(option) for option in flat]):
            texts = [json.dumps(value) for each in values for value in each]
            return len(set(texts)) == len(texts)
        return all(_differ(a, b, self._flat) for a, b in itertools.combinations(flat, 2))


def _values(schema: Any) -> list[Any]:
    return (
        []
        if not isinstance(schema, dict)
        else [schema["const"]]
        if "const" in schema
        else listed(schema.get("enum"))
    )


def _differ(a: Any, b: Any, flat: Callable[[Any], Json | None]) -> bool:
    def kinds(schema: Json) -> set[str]:
        names = {*map(kind_of, _values(schema))} or {*map(str, listed(schema.get("type")))}
        return {"number" if name == "integer" else name for name in names}

    if kinds(a) and kinds(b) and not kinds(a) & kinds(b):
        return True
    first, second = (dict(x["properties"]) if isinstance(x.get("properties"), dict) else {} for x in (a, b))
    tags = ((_values(flat(first[key])), _values(flat(second[key]))) for key in first.keys() & second.keys())
    return any(ours and theirs and not any(value in theirs for value in ours) for ours, theirs in tags)


def _both(first: Json, second: Json) -> Json | None:
    """What fits both, where that takes no more than joining their keywords."""
    for one, other in (first, second), (second, first):
        looks_at_others = one.get("additionalProperties", True) is not True
        if looks_at_others and other.keys() & {"properties", "patternProperties"}:
            return None
    whole = first | second
    for key in (key for key in first.keys() & second.keys() if first[key] != second[key]):
        a, b = first[key], second[key]
        if key == "required" and isinstance(a, list) and isinstance(b, list):
            whole[key] = a + [name for name in b if name not in a]
        elif key == "properties" and isinstance(a, dict) and isinstance(b, dict):
            twice = (name for name in a.keys() & b.keys() if a[name] != b[name])
            whole[key] = a | b | {name: {"allOf": [a[name], b[name]]} for name in twice}
        else:
            return None
    return whole
