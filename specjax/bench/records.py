"""The prompt in one record of a data set, in the layouts that data sets use."""

from __future__ import annotations

import json
from typing import Any

from specjax.errors import InputError
from specjax.replies.tools import Chat

Message = dict[str, Any]
Prompt = str | list[Message] | Chat

COLUMNS = "prompt prompts messages conversations turns question problem instruction text query input".split()  # noqa: SIM905
COMPANIONS = "tools", "functions", "history"  # Lists that belong to a record's prompt.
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


def read_record(where: str, record: Any, column: str | None) -> Prompt | None:
    """None if it is empty."""
    fields: dict[str, Any] = {}
    if isinstance(record, dict):
        is_batch = "custom_id" in record and isinstance(record.get("body"), dict)  # OpenAI's batch files.
        fields = {str(key).strip().lower(): x for key, x in (record["body"] if is_batch else record).items()}
        record = _prompt_field(where, fields, column)
    if is_dialogue(record):
        turns = [_message(where, turn) for turn in record]
        while turns and turns[-1]["role"] == "assistant":  # The answer is the model's to give.
            turns.pop()
        return _with_companions(where, turns, fields) if turns else None
    if isinstance(record, list):  # MT-Bench's turns: the first stands alone.
        record = record[0] if record else None
    if not isinstance(record, str | None):
        raise InputError(f"{where} has no prompt text, but {record!r:.40}. Fill it in or remove it.")
    if not record or not record.strip():
        return None
    alone = [{"role": "user", "content": record}]
    whole = _with_companions(where, alone, fields)
    return record if whole == alone else whole


def _prompt_field(where: str, fields: dict[str, Any], column: str | None) -> Any:
    name = next((n for n in ([column.strip().lower()] if column else COLUMNS) if n in fields), None)
    if name is None:
        raise InputError(
            f"{where} has no field named {column or 'prompt'!r}, only {', '.join(map(repr, fields))}. "
            "Name the right one with --prompt-column."
        )
    if name == "instruction" and not column and fields.get("input"):  # Alpaca's two halves.
        return f"{fields[name]}\n\n{fields['input']}"
    return fields[name]


def _parsed(where: str, what: str, value: Any) -> list[dict[str, Any]]:
    """Objects, which tables and ShareGPT files hold as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in values):
        raise InputError(f"{where} has {what} that cannot be read. Write a JSON object, or a list of them.")
    return values


def _in_openai_form(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [x if "function" in x else {"type": "function", "function": x} for x in functions]


def _message(where: str, turn: Message) -> Message:
    named = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(named).lower(), named)
    message = turn if "role" in turn else {"content": turn["value"]}
    if role == "function_call":
        calls = _in_openai_form(_parsed(where, "a function call", message.get("content")))
        return {"role": "assistant", "content": "", "tool_calls": calls}
    # Parquet gives each message the keys of all.
    return {key: value for key, value in message.items() if value is not None} | {"role": role}


def _with_companions(where: str, turns: list[Message], fields: dict[str, Any]) -> list[Message] | Chat:
    """With the system prompt, Alpaca's earlier turns and the tools that stand beside them in the record."""
    history = fields.get("history")
    pairs = [x for x in history if isinstance(x, list) and len(x) == 2] if isinstance(history, list) else []
    earlier = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    system = next(
        (text for name in _SYSTEM if isinstance(text := fields.get(name), str) and text.strip()), ""
    )
    is_new = system and all(system != turn.get("content") for turn in turns)
    turns = [{"role": "system", "content": system}] * bool(is_new) + earlier + turns
    given = fields.get("tools") or fields.get("functions")
    tools = _in_openai_form(_parsed(where, "tools", given)) if given else []
    return Chat(turns, tools) if tools else turns
