"""MiniMax-M3's tool calls: nested XML-like elements, with a marker before every tag.

An object has an element for each key, and a list has an `<item>` element for each item.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from specjax.replies.formats.base import NAME, Call, CallFormat, PartialCall
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.shapes import Inexact, Shape, shape_of
from specjax.replies.formats.values import MAX_DEPTH, WORD, BareValue
from specjax.replies.grammar import Grammar, Json

_MARK = "]<]minimax[>["

_Children = list[tuple[str, Any]]  # The name of each child element, with its text or its own children.


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    head, *tags = body.split(_MARK)
    if not (found := re.fullmatch(r"""\s+name=["']?([^"'>]+)["']?>\s*""", head)):
        raise ValueError
    # The open elements, each with its name, its text and its children so far.
    stack: list[tuple[str, str, _Children]] = [("", "", [])]

    def close() -> None:
        name, text, children = stack.pop()
        stack[-1][2].append((name, children or text))

    for tag in tags:
        if not (parts := re.fullmatch(r"<(/?)(?!invoke name=)([^>]+)>(.*)", tag, re.DOTALL)):
            raise ValueError
        if stack[-1][1].strip() and (parts[1], parts[2]) != ("/", stack[-1][0]):
            close()  # An element with text has no children, so this one only lacks its closing tag.
        if not parts[1]:
            stack.append((parts[2], parts[3], []))
            continue
        if stack[-1][0] != parts[2] or parts[3].strip():
            raise ValueError
        close()
    if len(stack) == 2 and (stack[-1][1].strip() or stack[-1][2]):
        close()
    if len(stack) > 1:
        raise ValueError
    return Call(found[1], _value(stack[0][2], shape_of(schemas.get(found[1], {}))))


def _value(content: str | _Children, shape: Shape) -> Any:
    """Convert an element's text or children to the value that its schema calls for."""
    types = shape.types
    if isinstance(content, str):
        if content.strip() or "string" in types or not types & {"array", "object"}:
            return shape.value(content)
        content = []
    if "object" not in types and all(name == "item" for name, _ in content):
        return [_value(item, shape.item(index)) for index, (_, item) in enumerate(content)]
    if len(dict(content)) < len(content):
        raise ValueError
    return {name: _value(item, shape.member(name)) for name, item in content}


def _stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    yield from cursor.expect("name=")
    yield from cursor.take('"', "'")
    call.set_name((yield from cursor.span(NAME)))
    yield from cursor.expect('">', "'>", ">")
    yield from _stream_children(cursor, call, shape_of(call.schemas[call.name]), (yield from _tag(cursor)))


def _stream_children(cursor: Cursor, call: PartialCall, shape: Shape, tag: str) -> Steps[str]:
    """Stream an element's children, given the first one's tag. Return the bracket that is yet to write."""
    is_list = tag == "item" and "object" not in shape.types
    if shape.depth > MAX_DEPTH or (is_list and "array" not in shape.types):
        raise ValueError  # Without a schema, a later child may show that this is an object after all.
    keys, count = set[str](), 0
    call.write("[" if is_list else "{")
    while not tag.startswith("/"):
        if not is_list:
            call.write_key(tag, keys)
        elif tag == "item":
            call.write(", " * bool(count))
        else:
            raise ValueError
        bare = BareValue(call, child := shape.item(count) if is_list else shape.member(tag))
        yield from cursor.until((_MARK,), bare.add)
        if (following := (yield from _tag(cursor))) == f"/{tag}":
            bare.finish(_value(bare.text, child))
        elif following.startswith("/") or bare.text.strip():
            raise ValueError
        else:
            call.write((yield from _stream_children(cursor, call, child, following)))
        tag, count = (yield from _tag(cursor)), count + 1
    return "]" if is_list else "}"


def _tag(cursor: Cursor) -> Steps[str]:
    """Read the next tag within a call and return its name, which has a slash if the tag is a closing one."""
    yield from cursor.expect(f"{_MARK}<")
    slash, name = (yield from cursor.take("/")), (yield from cursor.span(WORD))
    if name in ("", "invoke", "tool_call") or not (yield from cursor.take(">")):
        raise ValueError
    return slash + name


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    return grammar.text(f' name="{name}">') + " " + _members_rule(grammar, shape_of(schema))


def _members_rule(grammar: Grammar, shape: Shape) -> str:
    return " ".join(
        _element_rule(grammar, key, member) + "?" * (not required)
        for key, member, required in shape.members()
    )


def _element_rule(grammar: Grammar, name: str, shape: Shape) -> str:
    mark = grammar.text(_MARK)
    if (kinds := shape.types - {"null"}) == {"string"}:
        content = shape.text_rule(grammar, _MARK)
    elif kinds == {"object"}:
        content = f"{_members_rule(grammar, shape)} {mark}"
    elif kinds == {"array"}:
        content = f"{_element_rule(grammar, 'item', shape.items())}* {mark}"
    elif kinds and kinds <= {"integer", "number", "boolean"}:
        content = f"{shape.json_rule(grammar)} {mark}"
    else:
        raise Inexact
    null = f' | "null" {mark}' * shape.nullable
    return grammar.rule(f"{mark} {grammar.text(f'<{name}>')} ({content}{null}) {grammar.text(f'</{name}>')}")


FORMAT = CallFormat(
    f"{_MARK}<invoke",
    f"{_MARK}</invoke>",
    _read,
    _stream,
    _rule,
    hints=(_MARK,),
    markers=(_MARK, "<tool_call>", "</tool_call>"),
    opening=f"{_MARK}<tool_call>",
    between="\n",
    section=(f"{_MARK}<tool_call>", f"{_MARK}</tool_call>"),
    padding="\n",
)
