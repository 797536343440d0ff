"""Qwen3's calls: `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`."""

from __future__ import annotations

from collections.abc import Mapping

from specjax.replies.formats.base import Call, CallFormat, read_json
from specjax.replies.grammar import Grammar, Json


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    call = read_json(body)
    if not isinstance(call, dict) or call.keys() - {"name", "arguments"}:
        raise ValueError
    arguments = call.get("arguments", {})
    return Call(call.get("name"), read_json(arguments) if isinstance(arguments, str) else arguments)


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    head, tail = grammar.text(f'\n{{"name": "{name}", "arguments": '), grammar.text("}\n")
    return f"{head} {grammar.json(schema)} {tail}"


FORMAT = CallFormat(
    "<tool_call>",
    "</tool_call>",
    _read,
    _rule,
    signs=("<tool_call>", "arguments"),
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n{",
    between="\n",
)
