"""GLM's tool calls: `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`.

A value is a bare string, or JSON for any other type. GLM-4.5 and 4.6 put each key and each value on a line of
its own, and later models do not. Both formats read both, and they differ only in their grammars.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping

from specjax.replies.formats.base import NAME, CallFormat
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.shapes import shape_of
from specjax.replies.formats.tagged import TAG_TEXT, Tags, looks_whole
from specjax.replies.grammar import Grammar, Json

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class _GlmTags(Tags):
    head_pattern = re.compile(r"([\w.:-]+)")
    parameter_pattern = re.compile(rf"{_KEY} ?([^<>\n]+?) ?{_KEY_END}\s*{_VALUE}")

    def next_head(self, cursor: Cursor) -> Steps[str]:
        return cursor.word(NAME)

    def next_parameter(self, cursor: Cursor) -> Steps[str]:
        key = (yield from cursor.expect(_KEY)) + (yield from cursor.span(TAG_TEXT))
        return key + (yield from cursor.take(_KEY_END)) + (yield from cursor.expect(_VALUE))


_TAGS = _GlmTags(
    begin=_OPEN,
    head="{}",
    parameter=f"{_KEY}{{}}{_KEY_END}{_VALUE}",
    around="",
    foot="",
    close=_CLOSE,
    outer=_OPEN,
    end=_VALUE_END,
    has_lines=False,
)


class _GlmFormat(CallFormat):
    def may_end_reply(self, body: str, schemas: Mapping[str, Json]) -> bool:
        """Only its closing marker shows that a call is whole, since a bare name is a call too."""
        try:
            name, arguments, _ = self.read(body, schemas)
        except (ValueError, RecursionError):
            return False
        return body.rstrip().endswith(_CLOSE) or looks_whole(arguments, schemas.get(name, {}))


def _rule(grammar: Grammar, name: str, schema: Json, line: str = "") -> str:
    """`line` is the fragment that follows the name, each key and each value."""
    parts = [grammar.text(name), line]
    for key, shape, required in shape_of(schema).members():
        tags = f"{grammar.text(_KEY + key + _KEY_END)} {line} {grammar.text(_VALUE)}"
        parts.append(f"({tags} {_TAGS.value_rule(grammar, shape)} {line})" + "?" * (not required))
    return " ".join(parts)


GLM47 = _GlmFormat(
    _OPEN,
    _CLOSE,
    _TAGS.read,
    _TAGS.stream,
    _rule,
    hints=(_KEY_END + _VALUE,),
    markers=(_OPEN, _CLOSE, _KEY, _KEY_END, _VALUE, _VALUE_END),
    opening=_OPEN,
)
# The line feeds are optional, because in vLLM both names mean one parser, and so either is given for GLM-5.
GLM45 = dataclasses.replace(GLM47, rule=functools.partial(_rule, line=r'"\n"?'), hints=(_KEY,), gap="\n")
