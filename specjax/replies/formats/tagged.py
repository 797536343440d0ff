"""Tool calls with a tag for each parameter, as Qwen3.5 and MiniMax-M2 write them.

A parameter's tag holds a bare string, or JSON for a value of any other type. The formats of GLM and of
DeepSeek-V3.2 build on `Tags` too.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.replies.formats.base import Call, CallFormat, PartialCall, Unfinished
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.shapes import Shape, shape_of
from specjax.replies.formats.values import BareValue
from specjax.replies.grammar import Grammar, Json
from specjax.replies.schemas import listed

TAG_TEXT = re.compile(r"[^<>\n]*")


@dataclass(frozen=True)
class Tags:
    """The tags of one such format, with the parsers and the grammar that follow from them."""

    begin: str  # The text that shows that a call begins.
    head: str  # The call's opening tag, with {} for the tool's name.
    parameter: str  # A parameter's opening tag, with {} for the parameter's name.
    around: str  # The text on both sides of a value.
    foot: str  # The text after the last parameter.
    close: str  # The call's closing marker, which follows `foot`.
    outer: str  # A marker around the calls, which also ends a call that lacks its closing marker.
    pythonic: bool = False  # Whether the chat template prints True, False and None in Python's spelling.
    end: str = "</parameter>"  # A parameter's closing tag.
    has_lines: bool = True  # Whether the last parameter is always followed by a line feed.

    @property
    def head_pattern(self) -> re.Pattern[str]:
        """A regex for the call's opening tag, whose first group is the tool's name."""
        return _pattern(self.head)

    @property
    def parameter_pattern(self) -> re.Pattern[str]:
        """A regex for a parameter's opening tag, whose first group is the parameter's name."""
        return _pattern(self.parameter)

    def next_head(self, cursor: Cursor) -> Steps[str]:
        """Read and return the call's opening tag as it is written."""
        return _next_tag(cursor, self.head)

    def next_parameter(self, cursor: Cursor) -> Steps[str]:
        """Read and return a parameter's opening tag as it is written."""
        return _next_tag(cursor, self.parameter)

    def member(self, shape: Shape, tag: re.Match[str]) -> Shape:
        """Return the shape by which the value after a parameter's opening tag is read."""
        return shape.member(tag[1])

    def holds_back(self, shape: Shape, key: str) -> bool:
        """Whether a call is not streamed from this parameter on."""
        return False

    def read(self, body: str, schemas: Mapping[str, Json]) -> Call:
        head = take(self.head_pattern, body)
        name, rest = head[1], body[head.end() :]
        shape, arguments, foot = shape_of(schemas.get(name, {})), dict[str, Any](), self.foot.strip()
        # If the call ends with its closing marker, that marker is not part of a value.
        if is_closed := rest.rstrip().endswith(self.close):
            rest = rest.rstrip().removesuffix(self.close).rstrip(" ")
            if not foot or not rest.rstrip().endswith(foot):
                rest = rest.removesuffix("\n") + "\n" + foot
        while rest.strip() not in (foot, ""):
            tag = take(self.parameter_pattern, rest)
            if (key := tag[1]) in arguments:
                raise ValueError
            member, rest = self.member(shape, tag), rest[tag.end() :]
            start = 0 if "string" in member.types else _json_length(rest)
            text, rest = self._split(rest, start, shape.keys - {key, *arguments}, is_closed)
            arguments[key] = member.value(text.removeprefix(self.around))
        if rest.strip() != foot and not looks_whole(arguments, shape.schema):
            raise ValueError  # The call may have been cut off.
        return Call(name, arguments)

    def _split(self, rest: str, start: int, missing: set[str], is_closed: bool) -> tuple[str, str]:
        """Split `rest` into a parameter's value and the text after it, searching from `start`.

        If the value's closing tag is absent, it ends at the tag of a `missing` parameter, or with the call.
        """
        end, foot, tags = rest.find(self.end, start), self.foot.strip(), self.parameter_pattern
        inside, after = (rest, "") if end < 0 else (rest[:end], rest[end + len(self.end) :])
        later = (tag for tag in tags.finditer(inside, start) if tag[1] in missing and tag[0] not in after)
        if tag := next(later, None):
            text, after = rest[: tag.start()].removesuffix("\n"), rest[tag.start() :]
        elif end >= 0:
            # A model may write the closing tag twice.
            text, after = inside.removesuffix(self.around), after.lstrip().removeprefix(self.end)
        elif foot and rest.rstrip().endswith(foot):
            text, after = rest.rstrip().removesuffix(foot).removesuffix("\n"), foot
        elif not foot and rest.endswith("\n") and (self.has_lines or is_closed):
            text = rest[:-1]
        else:
            raise Unfinished
        if (at := text.find(self.begin, start)) >= 0 and (tag or end < 0 or tags.search(text, at)):
            raise ValueError  # The value has run on into the next call.
        return text, after

    def stream(self, cursor: Cursor, call: PartialCall) -> Steps[None]:
        call.set_name(take(self.head_pattern, (yield from self.next_head(cursor)))[1])
        shape, keys = shape_of(call.schemas[call.name]), set[str]()
        # Each of these may end a value. Whether any but the first does so is known only when the call ends.
        others = _start(self.parameter), self.foot.strip(), self.close, self.begin, self.outer
        ends = (self.end, *filter(None, others))
        call.write("{")
        while True:
            tag = take(self.parameter_pattern, (yield from self.next_parameter(cursor)))
            if self.holds_back(shape, tag[1]):
                return
            call.write_key(tag[1], keys)
            bare = BareValue(call, member := self.member(shape, tag))
            yield from cursor.take(self.around)
            if (yield from cursor.until(ends, bare.add)) != self.end:
                return
            value = member.value(text := bare.text.removesuffix(self.around))
            if value == text and "string" not in member.types and text.lstrip().startswith(("[", "{", '"')):
                return  # The tag may be inside one of the strings of a JSON value.
            bare.finish(value)
            yield from cursor.take(self.end)
            yield from cursor.accept(self.end)

    def rule(self, grammar: Grammar, name: str, schema: Json) -> str:
        parts, line = [grammar.text(self.head.format(name) + "\n")], grammar.text("\n")
        for key, shape, required in shape_of(schema).members():
            tag = grammar.text(self.parameter.format(key))
            parts.append(f"({tag} {self.value_rule(grammar, shape)} {line})" + "?" * (not required))
        return " ".join([*parts, grammar.text(self.foot)])

    def value_rule(self, grammar: Grammar, shape: Shape) -> str:
        """Return the fragment for a parameter's value and its closing tag."""
        if "string" in shape.types:
            banned = self.close, self.parameter.split("{}")[0]
            return shape.text_rule(grammar, self.end, *banned, around=self.around)
        words = shape.python_words() if self.pythonic else []
        options = " | ".join([shape.json_rule(grammar), *map(grammar.text, words)])
        return f"{grammar.text(self.around)} ({options}) {grammar.text(self.around + self.end)}"


def looks_whole(arguments: Json, schema: Json) -> bool:
    """Whether a call that may have been cut off has some arguments, and all that its schema requires."""
    return bool(arguments) and {*map(str, listed(schema.get("required")))} <= arguments.keys()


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


def take(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    """Match the tag that `text` begins with, after any whitespace. This raises ValueError if it has none."""
    if not (found := pattern.match(text, len(text) - len(text.lstrip()))):
        raise ValueError
    return found


def _start(tag: str) -> str:
    """Return the text of a tag before its name and any quote."""
    return tag.strip().split("{}")[0].strip('"')


def _next_tag(cursor: Cursor, tag: str) -> Steps[str]:
    """Read a tag as it is written, and return its text."""
    start = yield from cursor.expect(_start(tag))
    inside = yield from cursor.span(TAG_TEXT)
    return start + inside + (yield from cursor.take(">"))


_QWEN = Tags(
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
_M2 = Tags("<invoke name=", ' name="{}">', '<parameter name="{}">', "", "", "</invoke>", _SECTION[1])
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
