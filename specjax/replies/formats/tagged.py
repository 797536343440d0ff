"""Calls with a tag for each parameter, which holds a bare string or JSON: Qwen3.5's and MiniMax-M2's."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.replies.formats.base import Call, CallFormat, Unfinished
from specjax.replies.formats.shapes import shape_of
from specjax.replies.grammar import Grammar, Json
from specjax.replies.schemas import listed

_END = "</parameter>"


@dataclass(frozen=True)
class _Tags:
    begin: str  # What shows that a call begins.
    head: str  # With {} for the tool's name.
    parameter: str  # With {} for its name.
    around: str  # On both sides of a value.
    foot: str
    close: str
    pythonic: bool = False  # Whether the template prints True, False and None.

    def read(self, body: str, schemas: Mapping[str, Json]) -> Call:
        name, rest = _take(self.head, body)
        shape, arguments, foot = shape_of(schemas.get(name, {})), dict[str, Any](), self.foot.strip()
        if rest.rstrip().endswith(self.close):  # The call ends here, so no value holds that tag.
            rest = rest.rstrip().removesuffix(self.close).rstrip(" ")
            if not foot or not rest.rstrip().endswith(foot):
                rest = rest.removesuffix("\n") + "\n" + foot
        while rest.strip() not in (foot, ""):
            key, rest = _take(self.parameter, rest)
            if key in arguments:
                raise ValueError
            member = shape.member(key)
            start = 0 if "string" in member.types else _json_length(rest)
            text, rest = self._split(rest, start, shape.keys - {key, *arguments})
            arguments[key] = member.value(text.removeprefix(self.around))
        required = {*map(str, listed(shape.schema.get("required")))}
        if rest.strip() != foot and not (arguments and required <= arguments.keys()):
            raise ValueError  # It may have been cut off.
        return Call(name, arguments)

    def _split(self, rest: str, start: int, missing: set[str]) -> tuple[str, str]:
        """A value, and what follows. Without a closing tag, it ends at a `missing` key or with the call."""
        end, foot, tags = rest.find(_END, start), self.foot.strip(), _pattern(self.parameter)
        inside, after = (rest, "") if end < 0 else (rest[:end], rest[end + len(_END) :])
        later = (tag for tag in tags.finditer(inside, start) if tag[1] in missing and tag[0] not in after)
        if tag := next(later, None):
            text, after = rest[: tag.start()].removesuffix("\n"), rest[tag.start() :]
        elif end >= 0:
            text, after = inside.removesuffix(self.around), after.lstrip().removeprefix(_END)  # If doubled.
        elif foot and rest.rstrip().endswith(foot):
            text, after = rest.rstrip().removesuffix(foot).removesuffix("\n"), foot
        elif not foot and rest.endswith("\n"):
            text = rest[:-1]
        else:
            raise Unfinished
        if (at := text.find(self.begin, start)) >= 0 and (tag or end < 0 or tags.search(text, at)):
            raise ValueError  # It has run on into the next call.
        return text, after

    def rule(self, grammar: Grammar, name: str, schema: Json) -> str:
        parts, line = [grammar.text(self.head.format(name) + "\n")], grammar.text("\n")
        for key, shape, required in shape_of(schema).members():
            if "string" in shape.types:
                banned = self.close, self.parameter.split("{}")[0]
                value = shape.text_rule(grammar, _END, *banned, around=self.around)
            else:
                words = shape.python_words() if self.pythonic else []
                options = " | ".join([shape.json_rule(grammar), *map(grammar.text, words)])
                value = f"{grammar.text(self.around)} ({options}) {grammar.text(self.around + _END)}"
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


def _pattern(tag: str) -> re.Pattern[str]:
    """It allows spaces around the name, and any quotes or none."""
    before, after = (re.escape(side.strip('"')) for side in tag.strip().split("{}"))
    return re.compile(rf"""{before} ?["']?([^<>\n"']+?)["']? ?{after}""")


def _take(tag: str, text: str) -> tuple[str, str]:
    """The name in the tag that `text` begins with, and what follows the tag."""
    if not (found := _pattern(tag).match(text, len(text) - len(text.lstrip()))):
        raise ValueError
    return found[1], text[found.end() :]


_QWEN = _Tags(
    "<function=", "\n<function={}>", "<parameter={}>", "\n", "</function>\n", "</tool_call>", pythonic=True
)
QWEN = CallFormat(
    "<tool_call>",
    _QWEN.close,
    _QWEN.read,
    _QWEN.rule,
    hints=("<tool_call>", "<function="),
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n<function=",
    between="\n",
)

_SECTION = "<minimax:tool_call>", "</minimax:tool_call>"
_M2 = _Tags("<invoke name=", ' name="{}">', '<parameter name="{}">', "", "", "</invoke>")
MINIMAX_M2 = CallFormat(
    "<invoke",
    _M2.close,
    _M2.read,
    _M2.rule,
    hints=(_SECTION[0],),
    markers=_SECTION,
    opening=_SECTION[0],
    between="\n",
    section=_SECTION,
)
