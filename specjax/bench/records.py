"""The prompt in one record of a data set, in the layouts that data sets use."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from specjax.errors import InputError
from specjax.replies.tools import Chat, Tools

Message = dict[str, Any]
Prompt = str | list[Message] | Chat
Remark = Callable[[str], None]  # Takes what is odd about a record, in words that go on from "2 records".

COLUMNS = "prompt prompts messages conversations turns question problem instruction text query input".split()  # noqa: SIM905
COMPANIONS = "tools", "functions", "history", "system"  # Lists that belong to a record's prompt.
_SYSTEM = "system", "system_prompt", "instructions"
_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", "assistant"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "function", "tool"], "tool"),
    **{role: role for role in ("system", "developer", "function_call")},
}


def is_dialogue(value: Any) -> bool:
    def is_turn(turn: Any) -> bool:
        keys = set(turn) if isinstance(turn, dict) else set()
        return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls"}))

    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def read_record(where: str, record: Any, column: str | None, raw: bool, remark: Remark) -> Prompt | None:
    """None if it is empty. With `raw`, text stays text, whatever stands beside it."""
    fields: dict[str, Any] = {}
    if isinstance(record, dict):
        is_batch = "custom_id" in record and isinstance(record.get("body"), dict)  # OpenAI's batch files.
        fields = {str(key).strip().lower(): x for key, x in (record["body"] if is_batch else record).items()}
        record = _prompt_field(where, fields, column)
    if is_dialogue(record):
        turns = [_message(turn, remark) for turn in record]
        while turns and turns[-1]["role"] == "assistant":  # The answer is the model's to give.
            turns.pop()
        return _with_companions(turns, fields, remark) if any(turn["content"] for turn in turns) else None
    if isinstance(record, list):  # MT-Bench's turns: the first stands alone.
        record = record[0] if record else None
    if not isinstance(record, str | None):
        raise InputError(f"{where} has no prompt text, but {record!r:.40}. Fill it in or remove it.")
    if not record or not record.strip():
        return None
    alone = [{"role": "user", "content": record}]
    whole = alone if raw else _with_companions(_history(fields, remark) + alone, fields, remark)
    return record if whole == alone else whole


def _prompt_field(where: str, fields: dict[str, Any], column: str | None) -> Any:
    name = next((n for n in ([column.strip().lower()] if column else COLUMNS) if n in fields), None)
    if name is None:
        raise InputError(
            f"{where} has no field named {column or 'prompt'!r}, only {', '.join(map(repr, fields))}. "
            "Name the right one with --prompt-column."
        )
    if name == "instruction" and not column and fields.get("input"):  # Alpaca's two halves.
        return f"{fields[name]}\n\n{fields['input']}" if fields[name] else str(fields["input"])
    return fields[name]


def _functions(value: Any) -> list[dict[str, Any]] | None:
    """Tools or calls in OpenAI's form, if that is what they are. Tables and ShareGPT hold them as text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    items = value if isinstance(value, list) else [] if value is None else [value]
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]
    named = [x for x in functions if isinstance(x, dict) and isinstance(x.get("name"), str)]
    if len(named) < len(items):
        return None
    renamed = {"input_schema": "parameters"}  # Anthropic's name.
    return [
        {"type": "function", "function": {renamed.get(k, k): v for k, v in x.items() if k != "type"}}
        for x in named
    ]


def _message(turn: Message, remark: Remark) -> Message:
    named = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(named).strip().lower())
    if role is None:
        remark("have an unknown role, which goes to the chat template as it is")
    content = turn.get("content" if "role" in turn else "value") or ""
    if role == "function_call":
        if calls := _functions(content):
            return {"role": "assistant", "content": "", "tool_calls": calls}
        remark("have a function call that is not JSON, which is taken as the assistant's text")
        role = "assistant"
    # Parquet gives each message the keys of all.
    others = {key: value for key, value in turn.items() if value is not None and "role" in turn}
    return others | {"role": role or named, "content": content}


def _history(fields: dict[str, Any], remark: Remark) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs."""
    history = fields.get("history")
    if is_dialogue(history):
        return [_message(turn, remark) for turn in fields["history"]]
    pairs = [x for x in history if isinstance(x, list) and len(x) == 2] if isinstance(history, list) else []
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
        if all(isinstance(text, str) for text in pair)
    ]


def _system(value: Any) -> str:
    """Text, or Anthropic's blocks of it."""
    blocks = value if isinstance(value, list) else [{"text": value}]
    texts = [block.get("text") for block in blocks if isinstance(block, dict)]
    return "\n".join(text for text in texts if isinstance(text, str) and text.strip())


def _with_companions(turns: list[Message], fields: dict[str, Any], remark: Remark) -> list[Message] | Chat:
    """With the system prompt and the tools that stand beside them in the record."""
    system = next(filter(None, (_system(fields.get(name)) for name in _SYSTEM)), "")
    if system and all(system != turn["content"] for turn in turns):
        turns = [{"role": "system", "content": system}, *turns]
    tools = _functions(fields.get("tools") or fields.get("functions") or None)
    try:
        Tools.parse(tools)
    except InputError:
        tools = None
    if tools is None:
        remark("have tools that are no valid function definitions, and are used without them")
    return Chat(turns, tools) if tools else turns
