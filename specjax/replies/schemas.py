"""Rewriting JSON schemas into the simple form that llguidance and the parsers of tool calls understand.

Generators such as pydantic, zod and OpenAPI tools spell the same constraint in many ways. A schema may also
be nonsense. Whatever is not understood here is left as it is, so that llguidance can report it.
"""

from __future__ import annotations

import copy
import itertools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

# The keywords whose value is a schema, a list of schemas, or a map from names to schemas.
_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems", "propertyNames", "unevaluatedProperties")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
DEFINITIONS = ("$defs", "definitions")
_SCHEMA_MAPS = ("properties", "patternProperties", *DEFINITIONS)
_ANNOTATIONS = {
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
# The string formats that are enforced. Any other is dropped.
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
# Each numeric bound, with the sign of the direction in which it limits a value.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# Generators give the range of a machine type as bounds, but llguidance cannot compile a bound far beyond
# _MAX_BOUND. Such a bound is clamped, and one beyond _NO_BOUND, as for a float, is dropped.
_MAX_BOUND, _NO_BOUND = 9 * 10**18, 2**64
_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
# References can multiply a schema's size, so there are limits on the characters that are inlined, on the
# depth of the inlining, and on the options of a oneOf that are compared in pairs.
_MAX_INLINED, _MAX_DEPTH, _MAX_OPTIONS = 1 << 18, 8, 64


def simplify(schema: Json) -> Json:
    """Simplify `schema` in place and return it.

    Keywords that forbid nothing are removed, and schemas that `allOf` or `$ref` composes are merged.
    """
    _define_targets(schema)
    for part in list(_subschemas(schema))[::-1]:
        _normalise(part)
    for _ in range(2):  # The second pass simplifies what the first has copied out of the definitions.
        merger = _Merger(copy.deepcopy(schema))
        for part in list(_subschemas(schema))[::-1]:
            merger.rewrite(part, inlines=part is schema)
    return schema


def close_objects(schema: Json) -> None:
    """Forbid extra properties, in place, in each object schema that lists its properties.

    An object is left alone if it sets `additionalProperties` itself, or if it is combined with another
    schema, whose properties it would then forbid.
    """

    def is_merged(part: Json) -> bool:
        return "allOf" in part or ("properties" in part and bool(part.keys() & {"anyOf", "oneOf", "$ref"}))

    merged = [inner for part in _subschemas(schema) if is_merged(part) for inner in (part, *_options(part))]
    merged += [target for part in merged if (target := resolve(schema, part.get("$ref")))]
    left_open = set(map(id, merged))
    for part in _subschemas(schema):
        if "properties" in part and id(part) not in left_open:
            part.setdefault("additionalProperties", False)


def resolve(root: Json, reference: Any) -> Json | None:
    """Return the schema that a `$ref` points to, or None if it is not within `root`."""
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
    """Return a keyword's value as a list: empty for None, and of one item for a single value."""
    return value if isinstance(value, list) else [] if value is None else [value]


def kind_of(value: Any) -> str:
    """Return the JSON type of a value. An integer counts as a "number"."""
    return _KINDS.get(type(value), "number")


def values_of(schema: Any) -> list[Any]:
    """Return the values that a schema's `const` or `enum` allows, or an empty list if it has neither."""
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def _options(schema: Json) -> list[Json]:
    """Return the schemas in a schema's `allOf`, `anyOf` and `oneOf`."""
    found = (inner for key in ("allOf", "anyOf", "oneOf") for inner in listed(schema.get(key)))
    return [inner for inner in found if isinstance(inner, dict)]


def _subschemas(schema: Json) -> Iterator[Json]:
    """Yield `schema` and every schema within it, each before the schemas that it contains."""
    waiting = [schema]
    while waiting:
        yield (part := waiting.pop())
        inner = [value for key in (*_ONE_SCHEMA, *_SCHEMA_LISTS) for value in listed(part.get(key))]
        maps = [part[key] for key in _SCHEMA_MAPS if isinstance(part.get(key), dict)]
        inner += [value for named in maps for value in named.values()]
        waiting += [value for value in inner if isinstance(value, dict)]


def _define_targets(root: Json) -> None:
    """Move every schema that a `$ref` points to into `$defs`, unless it is a definition or the root.

    zod refers to a schema by the place of its first use, and simplifying may rewrite that place.
    """
    parts = {id(part): part for part in _subschemas(root)}
    has_inner_id = any("$id" in part for part in parts.values() if part is not root)
    if not isinstance(root.get("$defs", {}), dict) or has_inner_id:
        return
    defined = (
        value for key in DEFINITIONS if isinstance(root.get(key), dict) for value in root[key].values()
    )
    settled = {id(root), *map(id, defined)}
    names = (name for n in itertools.count() if (name := f"part{n}") not in root.get("$defs", ()))
    moves: dict[int, str] = {}
    for part in parts.values():
        if (target := id(resolve(root, part.get("$ref")))) in parts and target not in settled:
            part["$ref"] = "#/$defs/" + moves.setdefault(target, next(names))
    for target, name in moves.items():
        root.setdefault("$defs", {})[name] = dict(parts[target])
        parts[target].clear()
        parts[target]["$ref"] = f"#/$defs/{name}"


def _normalise(schema: Json) -> None:
    """Remove the keywords of one schema that forbid nothing, and put the others in their standard form."""
    nullable = schema.get("nullable") is True  # This keyword comes from OpenAPI.
    for key, value in list(schema.items()):
        magnitude = _BOUNDS[key] * value if key in _BOUNDS and type(value) in (int, float) else 0
        if (
            key in _ANNOTATIONS
            or key.startswith("x-")
            or (value is None and key != "const")
            or any(type(value) is type(other) and value == other for other in _HARMLESS.get(key, ()))
            or (key == "format" and value not in _FORMATS)  # The standard makes it a mere annotation.
            or magnitude > _NO_BOUND
        ):
            del schema[key]
        elif magnitude > _MAX_BOUND:
            schema[key] = _BOUNDS[key] * _MAX_BOUND
    kinds = [kind.lower() if isinstance(kind, str) else kind for kind in listed(schema.get("type"))]
    if nullable and kinds and "null" not in kinds:
        kinds.append("null")
    if kinds:
        schema["type"] = kinds if len(kinds) > 1 else kinds[0]
    if (kinds and "array" not in kinds) or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if "if" not in schema or not schema.keys() & {"then", "else"}:
        for key in ("if", "then", "else"):
            schema.pop(key, None)
    # zod writes "optional" as an anyOf with an option that matches nothing.
    if isinstance(options := schema.get("anyOf"), list):
        schema["anyOf"] = [option for option in options if option not in ({"not": {}}, False)] or options


class _Merger:
    """Merges composed schemas. References are looked up in `root`, within a budget of inlined text."""

    def __init__(self, root: Json) -> None:
        self._root, self._budget = root, _MAX_INLINED

    def rewrite(self, schema: Json, inlines: bool) -> None:
        """Merge a schema's `allOf` and `$ref` into it, and turn its `oneOf` into `anyOf` where that is safe.

        A `$ref` with no other keyword beside it is kept, unless `inlines` is set.
        """
        options = schema.get("oneOf")
        if isinstance(options, list) and "anyOf" not in schema and (disjoint := self._disjoint(options)):
            del schema["oneOf"]
            schema["anyOf"] = disjoint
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
        """Return an equivalent schema without `$ref` and `allOf` at its top, or None if merging fails."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._budget < 0:
            return None
        parts = listed(schema.get("allOf"))
        if "$ref" in schema:
            text = json.dumps(resolve(self._root, schema["$ref"]))
            self._budget -= len(text)
            parts = [json.loads(text), *parts]
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", *DEFINITIONS)}
        whole: Json | None = {}
        for part in [*(self._flat(part, depth + 1) for part in parts), own]:
            whole = None if whole is None or part is None else _intersection(whole, part)
        return whole

    def _disjoint(self, options: list[Any]) -> list[Any] | None:
        """Return the options of a `oneOf` if no value can fit two of them, and otherwise None.

        Objects are told apart by a tag, which is a property with different listed values in each. The
        returned options make the tag required, even if it has a default.
        """
        flat = [found for option in options if (found := self._flat(option)) is not None]
        if len(flat) < len(options):
            return None
        if all(values := list(map(values_of, flat))):
            texts = [json.dumps(value) for each in values for value in each]
            return options if len(set(texts)) == len(texts) else None
        if len(flat) > _MAX_OPTIONS:
            return None
        kinds, tags, disjoint = list(map(_kinds, flat)), list(map(self._tags, flat)), list(options)
        for a, b in itertools.combinations(range(len(flat)), 2):
            if kinds[a] and kinds[b] and not kinds[a] & kinds[b]:
                continue
            differing = (key for key, ours in tags[a].items() if not ours & tags[b].get(key, ours))
            if (tag := next(differing, None)) is None or (kinds[a] & kinds[b]) - {"object"}:
                return None
            for index in a, b:
                required = listed(flat[index].get("required"))
                if tag not in required or not kinds[index]:
                    flat[index].setdefault("type", "object")
                    flat[index]["required"] = required + [tag] * (tag not in required)
                    disjoint[index] = flat[index]
        return disjoint

    def _tags(self, schema: Json) -> dict[str, set[Any]]:
        """Return an object's possible tags, which are the properties that list only scalar values."""
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        found = {key: values_of(self._flat(inner)) for key, inner in properties.items()}
        return {
            key: set(values)
            for key, values in found.items()
            if values and not any(isinstance(value, list | dict) for value in values)
        }


def _kinds(schema: Json) -> set[str]:
    """Return the JSON types that a schema allows, or an empty set if it does not say."""
    names = {*map(kind_of, values_of(schema))} or {*map(str, listed(schema.get("type")))}
    return {"number" if name == "integer" else name for name in names}


def _intersection(first: Json, second: Json) -> Json | None:
    """Return the schema of what fits both schemas, or None if joining their keywords does not give it."""
    for one, other in (first, second), (second, first):
        looks_at_others = one.get("additionalProperties", True) is not True
        if looks_at_others and other.keys() & {"properties", "patternProperties"}:
            return None
        if "items" in one and "prefixItems" in other:
            return None
    whole = first | second
    for key in (key for key in first.keys() & second.keys() if first[key] != second[key]):
        a, b = first[key], second[key]
        if key == "required" and isinstance(a, list) and isinstance(b, list):
            whole[key] = list({repr(name): name for name in a + b}.values())
        elif key == "properties" and isinstance(a, dict) and isinstance(b, dict):
            twice = (name for name in a.keys() & b.keys() if a[name] != b[name])
            whole[key] = a | b | {name: {"allOf": [a[name], b[name]]} for name in twice}
        else:
            return None
    return whole
