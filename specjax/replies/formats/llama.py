"""Llama 3's tool calls in JSON: `{"name": "f", "parameters": {}}`, with a semicolon between two calls."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from specjax.replies.formats import hermes
from specjax.replies.formats.base import Call
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.unmarked import SPACE, TAG, LlamaFormat
from specjax.replies.grammar import Grammar, Json


def _recognise(cursor: Cursor, names: Collection[str]) -> Steps[bool]:
    yield from cursor.expect("{")
    key = yield from hermes.quoted_name(cursor)
    yield from cursor.expect(":")
    if key in ("name", "type"):
        return (yield from hermes.quoted_name(cursor)) in (names if key == "name" else ["function"])
    return key in ("function", "parameters", "arguments") and bool((yield from cursor.accept("{")))


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    # Without its arguments, an object such as {"name": "search"} may well be an answer.
    return hermes.read(body, schemas, needs_arguments=True)


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    return f'{grammar.json(schema)} "}}"'


FORMAT = LlamaFormat(
    TAG,
    "",
    _read,
    hermes.stream,
    _rule,
    hints=('{"name": function name, "parameters"',),
    markers=(TAG,),
    opening=TAG,
    between="; ",
    punctuation=(";", ",", "}"),
    bracket="{",
    recognise=_recognise,
    recognised=(
        r'\s*\{\s*"(name"\s*:\s*"NAME"|type"\s*:\s*"function"|(function|parameters|arguments)"\s*:\s*\{)'
    ),
    head=rf'\{{{SPACE}("type": ?"function",{SPACE})?"name": ?"NAME",{SPACE}"parameters": ',
)
