"""DeepSeek-V3.2's tool calls in DSML, which has a tag for each call and for each parameter.

Each tag's name begins with the DSML token. A parameter's attribute `string` says whether its value is a bare
string or JSON.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specjax.replies.formats.base import Call, CallFormat, read_json
from specjax.replies.formats.shapes import Inexact, Shape, shape_of
from specjax.replies.formats.tagged import Tags, take
from specjax.replies.grammar import Grammar, Json

_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"
_SECTION = f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"
_OPEN, _CLOSE = f"<{_DSML}invoke", f"</{_DSML}invoke>"
_PARAMETER, _END = f"<{_DSML}parameter name=", f"</{_DSML}parameter>"
_WRAPPERS = ("arguments", "input")  # A model may put all the arguments into one parameter of such a name.


class _JsonString(Shape):
    """A value that is marked as JSON, but has to be a string. Text such as `12` stays as it is."""

    def value(self, text: str) -> Any:
        return value if isinstance(value := super().value(text), str | None) else text


class _DsmlTags(Tags):
    parameter_pattern = re.compile(
        rf"""{_PARAMETER}["']?([^<>\n"']+?)["']?(?: +string=["']?(true|false)["']?)? ?>"""
    )

    def member(self, shape: Shape, tag: re.Match[str]) -> Shape:
        """The attribute `string` gives the type, unless it is absent or the schema rules that type out."""
        member = shape.member(tag[1])
        if not tag[2] or (member.types and "string" not in member.types):
            return member
        if tag[2] == "true":
            return shape_of({"type": "string"})
        return _JsonString({}, {}) if member.types == {"string"} else shape_of({})

    def holds_back(self, shape: Shape, key: str) -> bool:
        return _may_wrap(shape, key)


_TAGS = _DsmlTags(
    begin=f"{_OPEN} name=",
    head=' name="{}">',
    parameter=f'{_PARAMETER}"{{}}">',
    around="",
    foot="",
    close=_CLOSE,
    outer=_SECTION[1],
    end=_END,
)


def _may_wrap(shape: Shape, key: str) -> bool:
    return key in _WRAPPERS and bool(shape.keys) and key not in shape.keys


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    head = take(_TAGS.head_pattern, body)
    if (rest := body[head.end() :]).lstrip().startswith("{"):
        return Call(head[1], read_json(rest))
    call, shape = _TAGS.read(body, schemas), shape_of(schemas.get(head[1], {}))
    if len(call.arguments) == 1 and _may_wrap(shape, *call.arguments):
        [inner] = call.arguments.values()
        inner = shape_of({}).value(inner) if isinstance(inner, str) else inner
        if isinstance(inner, dict) and inner.keys() <= shape.keys:
            return Call(call.name, inner)
    return call


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    members, line = shape_of(schema).members(), grammar.text("\n")
    parts = [grammar.text(f' name="{name}">\n')]
    for key, shape, required in members:
        tag = grammar.text(f'{_PARAMETER}"{key}" string="')
        parts.append(f"({tag} ({_value_rule(grammar, shape)}) {line})" + "?" * (not required))
    # A call without arguments has an empty line.
    return " ".join(parts) + f" ({line})?" * (not any(required for _, _, required in members))


def _value_rule(grammar: Grammar, shape: Shape) -> str:
    """Return the fragment from the value of the attribute `string` through the parameter's closing tag.

    A string that bare text cannot hold to its schema, such as one with a pattern, is written as JSON.
    """
    as_text, as_json, end = grammar.text('true">'), grammar.text('false">'), grammar.text(_END)
    if "string" in shape.types:
        with suppress(Inexact):
            text = dataclasses.replace(shape, nullable=False).text_rule(grammar, _END, _DSML)
            return f"{as_text} {text}" + f' | {as_json} "null" {end}' * shape.nullable
    return f"{as_json} {shape.json_rule(grammar)} {end}"


FORMAT = CallFormat(
    _OPEN,
    _CLOSE,
    _read,
    _TAGS.stream,
    _rule,
    hints=(_DSML, "function_calls"),
    markers=(_DSML,),
    opening=_SECTION[0],
    between="\n",
    section=_SECTION,
    padding="\n",
    gap="\n\n",
)
