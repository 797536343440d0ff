"""Calls with a tag for each parameter, which holds a bare string or JSON: Qwen3.5's and MiniMax-M2's."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from specjax.replies.formats.base import Call, CallFormat, Unfinished
from specjax.replies.formats.shapes import shape_of
from specjax.replies.grammar import Grammar, Json

_END = "</parameter>"


@dataclass(frozen=True)
class _Tags:
    head: str  # With {} for the tool's name.
    parameter: str  # With {} for its name.
    around: str  # On both sides of a value.
    foot: str
    close: str

    def read(self, body: str, schemas: Mapping[str, Json]) -> Call:
        name, rest = _take(self.head, body)
        shape, arguments = shape_of(schemas.get(name, {})), {}
        while rest.strip() != self.foot.strip():
            key, rest = _take(self.parameter, rest)
            member = shape.member(key)
            end = rest.index(_END, 0 if "string" in member.types else _json_length(rest))
            text, rest = rest[:end], rest[end + len(_END) :]
            if key in arguments:
                raise ValueError
            arguments[key] = member.value(text.removeprefix(self.around).removesuffix(self.around))
        return Call(name, arguments)

    def rule(self, grammar: Grammar, name: str, schema: Json) -> str:
        parts, line = [grammar.text(self.head.format(name) + "\n")], grammar.text("\n")
        for key, shape, required in shape_of(schema).members():
            if "string" in shape.types:
                value = shape.text_rule(grammar, _END, self.close, around=self.around)
            else:
                value = f"{grammar.text(self.around)} {shape.json_rule(grammar)} "
                value += grammar.text(self.around + _END)
            parts.append(
                f"({grammar.text(self.parameter.format(key))} {value} {line})" + "?" * (not required)
            )
        return " ".join([*parts, grammar.text(self.foot)])


def _json_length(text: str) -> int:
    """Of the JSON that `text` begins with, whose strings may hold tags. 0 if there is none."""
    try:
        return json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[1]
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise Unfinished from None
        return 0


def _take(tag: str, text: str) -> tuple[str, str]:
    """The name in the tag that `text` begins with, and what follows the tag."""
    before, after = map(re.escape, tag.strip().split("{}"))
    if not (found := re.match(rf"\s*{before}([^<>\n]+?){after}", text)):
        raise ValueError
    return found[1], text[found.end() :]


_QWEN = _Tags("\n<function={}>", "<parameter={}>", "\n", "</function>\n", "</tool_call>")
QWEN = CallFormat(
    "<tool_call>",
    _QWEN.close,
    _QWEN.read,
    _QWEN.rule,
    signs=("<tool_call>", "<function="),
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n<function=",
    between="\n",
)

_SECTION = "<minimax:tool_call>", "</minimax:tool_call>"
_M2 = _Tags(' name="{}">', '<parameter name="{}">', "", "", "</invoke>")
MINIMAX_M2 = CallFormat(
    "<invoke",
    _M2.close,
    _M2.read,
    _M2.rule,
    signs=(_SECTION[0],),
    markers=_SECTION,
    opening=_SECTION[0],
    between="\n",
    section=_SECTION,
)
