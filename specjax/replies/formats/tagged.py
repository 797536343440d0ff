"""Tool calls with a tag for each parameter, as Qwen3.5 and MiniMax-M2 write them.

A parameter's tag holds a bare string, or JSON for a value of any other type.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.replies.formats.base import Call, CallFormat, PartialCall, Unfinished
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.shapes import shape_of
from specjax.replies.formats.values import BareValue
from specjax.replies.grammar import Grammar, Json
from specjax.replies.schemas import listed

_END = "</parameter>"
_TAG_TEXT = re.compile(r"[^<>\n]*")


@dataclass(frozen=True)
class _Tags:
    """The tags of one such format, with the parsers and the grammar that follow from them."""

    begin: str  # The text that shows that a call begins.
    head: str  # The call's opening tag, with {} for the tool's name.
    parameter: str  # A parameter's opening tag, with {} for the parameter's name.
    around: str  # The text on both sides of a value.
    foot: str  # The text after the last parameter.
    close: str  # The call's closing marker, which follows `foot`.
    outer: str  # A marker around the calls, which also ends a call that lacks its closing marker.
    pythonic: bool = False  # Whether the chat template prints True, False and None in Python's spelling.

    def read(self, body: str, schemas: Mapping[str, Json]) -> Call:
        name, rest = _take(self.head, body)
        shape, arguments, foot = shape_of(schemas.get(name, {})), dict[str, Any](), self.foot.strip()
        if rest.rstrip().endswith(self.close):  # The call ends here, so this marker is not part of a value.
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
            raise ValueError  # The call may have been cut off.
        return Call(name, arguments)

    def _split(self, rest: str, start: int, missing: set[str]) -> tuple[str, str]:
        """Split `rest` into a parameter's value and the text after it, searching from `start`.

        If the value's closing tag is absent, it ends at the tag of a `missing` parameter, or with the call.
        """
        end, foot, tags = rest.find(_END, start), self.foot.strip(), _pattern(self.parameter)
        inside, after = (rest, "") if end < 0 else (rest[:end], rest[end + len(_END) :])
        later = (tag for tag in tags.finditer(inside, start) if tag[1] in missing and tag[0] not in after)
        if tag := next(later, None):
            text, after = rest[: tag.start()].removesuffix("\n"), rest[tag.start() :]
        elif end >= 0:
            # A model may write the closing tag twice.
            text, after = inside.removesuffix(self.around), after.lstrip().removeprefix(_END)
        elif foot and rest.rstrip().endswith(foot):
            text, after = rest.rstrip().removesuffix(foot).removesuffix("\n"), foot
        elif not foot and rest.endswith("\n"):
            text = rest[:-1]
        else:
            raise Unfinished
        if (at := text.find(self.begin, start)) >= 0 and (tag or end < 0 or tags.search(text, at)):
            raise ValueError  # The value has run on into the next call.
        return text, after

    def stream(self, cursor: Cursor, call: PartialCall) -> Steps[None]:
        call.set_name((yield from _next_tag(cursor, self.head)))
        shape, keys = shape_of(call.schemas[call.name]), set[str]()
        # Each of these may end a value. Whether any but the first does so is known only when the call ends.
        others = _start(self.parameter), self.foot.strip(), self.close, self.begin, self.outer
        ends = (_END, *filter(None, others))
        call.write("{")
        while True:
            key = yield from _next_tag(cursor, self.parameter)
            call.write_key(key, keys)
            bare = BareValue(call, member := shape.member(key))
            yield from cursor.take(self.around)
            if (yield from cursor.until(ends, bare.add)) != _END:
                return
            value = member.value(text := bare.text.removesuffix(self.around))
            if value == text and "string" not in member.types and text.lstrip().startswith(("[", "{", '"')):
                return  # The tag may be inside one of the strings of a JSON value.
            bare.finish(value)
            yield from cursor.take(_END)
            yield from cursor.accept(_END)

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
    """Return the length of the JSON value that `text` begins with, or 0 if there is none.

    The strings in that value may contain tags, which must not be taken for its end.
    """
    try:
        return json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[1]
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise Unfinished from None
        return 0


def _pattern(tag: str) -> re.Pattern[str]:
    """Return a regex for a tag that captures its name. It allows spaces around the name, and any quotes."""
    before, after = (re.escape(side.strip('"')) for side in tag.strip().split("{}"))
    return re.compile(rf"""{before} ?["']?([^<>\n"']+?)["']? ?{after}""")


def _take(tag: str, text: str) -> tuple[str, str]:
    """Return the name in the tag that `text` begins with, and the text after that tag."""
    if not (found := _pattern(tag).match(text, len(text) - len(text.lstrip()))):
        raise ValueError
    return found[1], text[found.end() :]


def _start(tag: str) -> str:
    """Return the text of a tag before its name and any quote."""
    return tag.strip().split("{}")[0].strip('"')


def _next_tag(cursor: Cursor, tag: str) -> Steps[str]:
    """Read a tag as it is written, and return the name in it."""
    start = yield from cursor.expect(_start(tag))
    inside = yield from cursor.span(_TAG_TEXT)
    return _take(tag, start + inside + (yield from cursor.take(">")))[0]


_QWEN = _Tags(
    "<function=",
    "\n<function={}>",
    "<parameter={}>",
    "\n",
    "</function>\n",
    "</tool_call>",
    "<tool_call>",
    pythonic=True,
)
QWEN = CallFormat(
    "<tool_call>",
    _QWEN.close,
    _QWEN.read,
    _QWEN.stream,
    _QWEN.rule,
    hints=("<tool_call>", "<function="),
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n<function=",
    between="\n",
)

_SECTION = "<minimax:tool_call>", "</minimax:tool_call>"
_M2 = _Tags("<invoke name=", ' name="{}">', '<parameter name="{}">', "", "", "</invoke>", _SECTION[1])
MINIMAX_M2 = CallFormat(
    "<invoke",
    _M2.close,
    _M2.read,
    _M2.stream,
    _M2.rule,
    hints=(_SECTION[0],),
    markers=_SECTION,
    opening=_SECTION[0],
    between="\n",
    section=_SECTION,
    padding="\n",
)
