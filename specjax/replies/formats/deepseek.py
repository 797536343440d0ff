"""DeepSeek's tool calls: a name, and then the arguments in JSON.

V3 and R1 write the word `function` before the name, and a code fence around the arguments. V3.1 writes
neither. The models mix the two up, so both formats read both, and they differ only in their grammars.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

from specjax.replies.formats.base import NAME, Call, CallFormat, PartialCall, read_json
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.values import JSON
from specjax.replies.grammar import Grammar, Json


def _marker(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_SECTION = _marker("tool calls begin"), _marker("tool calls end")
_OPEN, _SEPARATOR, _CLOSE = _marker("tool call begin"), _marker("tool sep"), _marker("tool call end")
_HEAD = re.compile(
    rf"\s*+(?:function\s*{_SEPARATOR}\s*(?=\w))?([\w.:-]+)\s*(?:{_SEPARATOR})?\s*(?:```(?:json)?)?"
)


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    if not (found := _HEAD.match(body)):
        raise ValueError
    arguments = body[found.end() :].strip().removesuffix("```")
    return Call(found[1], read_json(arguments or "{}", braces=True))


def _stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    name = yield from cursor.word(NAME)
    if (yield from cursor.accept(_SEPARATOR)) and name == "function":
        name = (yield from cursor.word(NAME)) or name
    call.set_name(name)
    yield from cursor.accept("```json", "```")
    yield from cursor.expect("{")
    yield from JSON.stream(cursor, call)


def _v3_rule(grammar: Grammar, name: str, schema: Json) -> str:
    head, tail = grammar.text(f"function{_SEPARATOR}{name}\n```json\n"), grammar.text("\n```")
    return f"{head} {grammar.json(schema)} {tail}"


def _v31_rule(grammar: Grammar, name: str, schema: Json) -> str:
    return f"{grammar.text(name + _SEPARATOR)} {grammar.json(schema)}"


V31 = CallFormat(
    _OPEN,
    _CLOSE,
    _read,
    _stream,
    _v31_rule,
    hints=(_SECTION[0], _SEPARATOR),
    markers=(*_SECTION, _OPEN, _SEPARATOR, _CLOSE),
    opening=_SECTION[0],
    section=_SECTION,
)
V3 = dataclasses.replace(V31, rule=_v3_rule, hints=(*V31.hints, "```json"), between="\n")
