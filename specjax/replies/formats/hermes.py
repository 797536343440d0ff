"""Tool calls in the hermes format, as Qwen3's: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`."""

from __future__ import annotations

from collections.abc import Mapping

from specjax.replies.formats.base import NAME, Call, CallFormat, PartialCall, read_json
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.values import JSON
from specjax.replies.grammar import Grammar, Json

_ARGUMENTS = ("arguments", "parameters")  # The second is Llama's word.


def read(body: str, schemas: Mapping[str, Json], needs_arguments: bool = False) -> Call:
    """Parse a JSON object that has a call's name and arguments."""
    call = read_json(body, braces=True)
    # A model may nest the call under "function", which is how the prompt declares tools.
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call.pop("function") | call
    if not isinstance(call, dict) or len(keys := call.keys() - {"name", "id", "type"}) > 1:
        raise ValueError
    if keys - set(_ARGUMENTS) or (needs_arguments and not keys):
        raise ValueError
    arguments = call[keys.pop()] if keys else None
    if isinstance(arguments, str):
        arguments = read_json(arguments or "{}")
    return Call(call.get("name"), {} if arguments is None else arguments)


def stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    """Stream the arguments of such an object, provided that the name comes before them."""
    yield from cursor.expect("{")
    name = ""
    while (key := (yield from quoted_name(cursor))) in ("name", "type", "id", "function"):
        yield from cursor.expect(":")
        if key != "function":
            value = yield from quoted_name(cursor)
            name = value if key == "name" else name
        yield from cursor.expect("{" if key == "function" else ",")
    if key in _ARGUMENTS:
        call.set_name(name)
        yield from cursor.expect(":")
        yield from cursor.expect("{")
        yield from JSON.stream(cursor, call)


def quoted_name(cursor: Cursor) -> Steps[str]:
    """Read a JSON string that has only the characters of a name, and raise ValueError at anything else."""
    yield from cursor.expect('"')
    name = yield from cursor.span(NAME)
    if not (yield from cursor.take('"')):
        raise ValueError
    return name


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    head, tail = grammar.text(f'\n{{"name": "{name}", "arguments": '), grammar.text("}\n")
    return f"{head} {grammar.json(schema)} {tail}"


FORMAT = CallFormat(
    "<tool_call>",
    "</tool_call>",
    read,
    stream,
    _rule,
    hints=("<tool_call>", "arguments"),
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n{",
    between="\n",
)
