"""Gemma 4's tool calls: `<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`.

Keys have no quotes. A string stands between two `<|"|>` markers, and has no escapes.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from specjax.replies.formats.base import NAME, Call, CallFormat, PartialCall, Unfinished, read_json
from specjax.replies.formats.cursor import Cursor, Sink, Steps
from specjax.replies.formats.shapes import Inexact, Shape, shape_of
from specjax.replies.formats.values import Syntax
from specjax.replies.grammar import Grammar, Json

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
# A string in Gemma's quotes, or in those of JSON or Python.
_STRING = rf"""\s*(?:{re.escape(_QUOTE)}.*?{re.escape(_QUOTE)}|"(?:[^"\\]|\\.)*"|'[^'\\]*')"""
_WORD = re.compile(rf"{_STRING}|[][{{}}:,]|[^][{{}}:,<]+|<", re.DOTALL)
_BARE = re.compile(r"(?!(true|false|null|True|False|None)$)[^\W\d][\w ./-]*")  # A string without quotes.


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    if body.count(_QUOTE) % 2:
        raise Unfinished
    if not (found := re.match(r"\s*(?:call)?:([^{]+)", body)):
        raise ValueError
    words = deque(filter(None, map(str.strip, _WORD.findall(body, found.end()))))
    words.append("")  # This marks the end of the text, and does not parse as a value.
    arguments = _value(words)
    if set(words) - {"}", ""}:
        raise ValueError
    return Call(found[1].strip(), arguments)


def _value(words: deque[str]) -> Any:
    """Parse one value, and remove its words from the front of `words`."""
    word = words.popleft()
    if word.startswith(_QUOTE):
        return word[len(_QUOTE) : -len(_QUOTE)]
    if re.fullmatch(r"'[^'\\]*'", word):
        return word[1:-1]
    if word not in ("{", "["):
        return word if _BARE.fullmatch(word) else read_json(word)
    end, items = "}" if word == "{" else "]", list[Any]()
    while words[0] != end:
        if items and words.popleft() != ",":
            raise ValueError
        if items and words[0] == end:
            break
        if end == "]":
            items.append(_value(words))
            continue
        key = words.popleft().removeprefix(_QUOTE).removesuffix(_QUOTE).strip("\"'")
        if len(words) < 2 or key in "<>[]{}:," or words.popleft() != ":":
            raise ValueError
        items.append((key, _value(words)))
    words.popleft()
    return items if end == "]" else dict(items)


def _string(cursor: Cursor, quote: str, sink: Sink) -> Steps[None]:
    yield from cursor.until((quote,), sink)
    yield from cursor.take(quote)


def _stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    yield from cursor.expect("call:", ":")
    call.set_name((yield from cursor.word(NAME)))
    yield from cursor.expect("{")
    yield from Syntax((_QUOTE,), _string, bare_keys=True).stream(cursor, call)


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    return f"{grammar.text(f'call:{name}')} {_object_rule(grammar, shape_of(schema))}"


def _object_rule(grammar: Grammar, shape: Shape) -> str:
    """Return the fragment for an object, with its keys in alphabetical order."""
    members = [
        (f"{grammar.text(f'{key}:')} {_value_rule(grammar, member)}", required)
        for key, member, required in sorted(shape.members(), key=lambda entry: entry[0].lower())
    ]
    return f'"{{" {grammar.separated(members, ",")} "}}"'


def _value_rule(grammar: Grammar, shape: Shape) -> str:
    if (kinds := shape.types - {"null"}) == {"string"}:
        rule = f"{grammar.text(_QUOTE)} {shape.text_rule(grammar, _QUOTE)}"
    elif kinds == {"object"}:
        rule = _object_rule(grammar, shape)
    elif kinds == {"array"}:
        item = _value_rule(grammar, shape.items())
        rule = f'"[" ({item} ("," {item})*)? "]"'
    elif kinds and kinds <= {"integer", "number", "boolean"}:
        return shape.json_rule(grammar)
    else:
        raise Inexact
    return grammar.rule(rule + ' | "null"' * shape.nullable)


FORMAT = CallFormat(
    _OPEN,
    _CLOSE,
    _read,
    _stream,
    _rule,
    hints=(_OPEN,),
    markers=(_OPEN, _CLOSE, _QUOTE),
    opening=f"{_OPEN}call:",
)
