"""JSON schemas as generators write them, put into the spelling that grammars and readers of calls know.

A schema may be nonsense. What is not understood here stays as it is, for llguidance to explain.
"""

from __future__ import annotations

import copy
import itertools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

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
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# Generators give a machine type's range as bounds. llguidance compiles none that is much past the first.
_MAX_BOUND, _NO_BOUND = 9 * 10**18, 2**64
_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_MAX_INLINED, _MAX_DEPTH, _MAX_OPTIONS = 1 << 18, 8, 64  # References may multiply a schema's size.


def simplify(schema: Json) -> Json:
    """It changes `schema`. Keywords that forbid nothing go, and parts that are composed become one."""
    _define_targets(schema)
    for part in list(_subschemas(schema))[::-1]:
        _normalise(part)
    for _ in range(2):  # The second pass is for what the first has copied out of definitions.
        merger = _Merger(copy.deepcopy(schema))
        for part in list(_subschemas(schema))[::-1]:
            merger.rewrite(part, inlines=part is schema)
    return schema


def close_objects(schema: Json) -> None:
    """Objects that list their properties get no others, unless they say so or are merged with another."""

    def is_merged(part: Json) -> bool:
        return "allOf" in part or ("properties" in part and bool(part.keys() & {"anyOf", "oneOf", "$ref"}))

    merged = [inner for part in _subschemas(schema) if is_merged(part) for inner in (part, *_options(part))]
    merged += [target for part in merged if (target := resolve(schema, part.get("$ref")))]
    left_open = set(map(id, merged))
    for part in _subschemas(schema):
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


def values_of(schema: Any) -> list[Any]:
    """Those that its `const` or `enum` lists."""
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def _options(schema: Json) -> list[Json]:
    found = (inner for key in ("allOf", "anyOf", "oneOf") for inner in listed(schema.get(key)))
    return [inner for inner in found if isinstance(inner, dict)]


def _subschemas(schema: Json) -> Iterator[Json]:
    """`schema`, and then the schemas within it, each before its own."""
    waiting = [schema]
    while waiting:
        yield (part := waiting.pop())
        inner = [value for key in (*_ONE_SCHEMA, *_SCHEMA_LISTS) for value in listed(part.get(key))]
        maps = [part[key] for key in _SCHEMA_MAPS if isinstance(part.get(key), dict)]
        inner += [value for named in maps for value in named.values()]
        waiting += [value for value in inner if isinstance(value, dict)]


def _define_targets(root: Json) -> None:
    """zod refers to a schema by the place of its first use, which may be rewritten. It moves to `$defs`."""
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
    nullable = schema.get("nullable") is True  # OpenAPI's.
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
    if isinstance(options := schema.get("anyOf"), list):  # zod's "optional" has an option that is nothing.
        schema["anyOf"] = [option for option in options if option not in ({"not": {}}, False)] or options


class _Merger:
    def __init__(self, root: Json) -> None:
        self._root, self._budget = root, _MAX_INLINED

    def rewrite(self, schema: Json, inlines: bool) -> None:
        """A lone `$ref` stays, unless it `inlines`."""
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
        """One schema without `$ref` and `allOf` at its top, or None if there is none so simple."""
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
        """The options, if no value fits two. A tag that tells them apart is required, even with a default."""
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
        """The properties that list their values, if those are no lists or objects."""
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        found = {key: values_of(self._flat(inner)) for key, inner in properties.items()}
        return {
            key: set(values)
            for key, values in found.items()
            if values and not any(isinstance(value, list | dict) for value in values)
        }


def _kinds(schema: Json) -> set[str]:
    names = {*map(kind_of, values_of(schema))} or {*map(str, listed(schema.get("type")))}
    return {"number" if name == "integer" else name for name in names}


def _intersection(first: Json, second: Json) -> Json | None:
    """What fits both, where that takes no more than joining their keywords."""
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
