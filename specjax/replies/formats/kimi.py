"""Kimi's tool calls: an id such as `functions.f:0`, and then the arguments in JSON.

The id is kept as the call's id, because the model expects it back with the result.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from specjax.replies.formats.base import NAME, Call, CallFormat, PartialCall, read_json
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.values import JSON
from specjax.replies.grammar import Grammar, Json

_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_OPEN, _ARGUMENTS, _CLOSE = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    if _ARGUMENTS not in body:
        body = body.replace("{", _ARGUMENTS + "{", 1)
    head, _, arguments = body.partition(_ARGUMENTS)
    name, id = _name_and_id(head)
    return Call(name, read_json(arguments.strip() or "{}", braces=True), id)


def _stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    name, call.id = _name_and_id((yield from cursor.word(NAME)))
    call.set_name(name)
    yield from cursor.accept(_ARGUMENTS)
    yield from cursor.expect("{")
    yield from JSON.stream(cursor, call)


def _name_and_id(head: str) -> tuple[str, str | None]:
    if not (found := re.fullmatch(r"(?:functions\.)?(.+?)(:\d+)?", head.strip())):
        raise ValueError
    return found[1], found[0] if found[2] else None


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    head = grammar.text(f"functions.{name}:")
    return f"{head} /[0-9]{{1,4}}/ {grammar.text(_ARGUMENTS)} {grammar.json(schema)}"


FORMAT = CallFormat(
    _OPEN,
    _CLOSE,
    _read,
    _stream,
    _rule,
    hints=(_SECTION[0],),
    markers=(*_SECTION, _OPEN, _ARGUMENTS, _CLOSE),
    opening=_SECTION[0],
    section=_SECTION,
)
