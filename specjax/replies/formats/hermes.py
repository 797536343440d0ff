"""Tool calls in the hermes format, as Qwen3's: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`."""

from __future__ import annotations

from collections.abc import Mapping

from specjax.replies.formats.base import Call, CallFormat, read_json
from specjax.replies.grammar import Grammar, Json


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    call = read_json(body, braces=True)
    # A model may nest the call under "function", which is how the prompt declares tools.
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call.pop("function") | call
    if not isinstance(call, dict) or len(keys := call.keys() - {"name", "id", "type"}) > 1:
        raise ValueError
    if keys - {"arguments", "parameters"}:  # Llama's word for the arguments is "parameters".
        raise ValueError
    arguments = call[keys.pop()] if keys else None
    if isinstance(arguments, str):
        arguments = read_json(arguments or "{}")
    return Call(call.get("name"), {} if arguments is None else arguments)


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    head, tail = grammar.text(f'\n{{"name": "{name}", "arguments": '), grammar.text("}\n")
    return f"{head} {grammar.json(schema)} {tail}"


FORMAT = CallFormat(
    "<tool_call>",
    "</tool_call>",
    _read,
    _rule,
    hints=("<tool_call>", "arguments"),
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n{",
    between="\n",
)
