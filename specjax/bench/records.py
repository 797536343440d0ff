"""Finding the prompt in one record of a data set, in the layouts that data sets commonly use."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from specjax.errors import InputError
from specjax.replies.tools import Chat, Tools

Message = dict[str, Any]
Prompt = str | list[Message] | Chat
# Reports something unusual about a record, in words that complete a sentence such as "2 of 9 records ...".
Remark = Callable[[str], None]

# The fields that may hold the prompt, in order of preference.
COLUMNS = "prompt prompts messages conversations turns question problem instruction text query input".split()  # noqa: SIM905
COMPANIONS = "tools", "functions", "history", "system"  # The fields whose lists add to a record's prompt.
_SYSTEM = "system", "system_prompt", "instructions"
_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", "assistant"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "function", "tool"], "tool"),
    **{role: role for role in ("system", "developer", "function_call")},
}


def is_dialogue(value: Any) -> bool:
    """Whether a value is a list of messages, in OpenAI's form or in ShareGPT's."""

    def is_turn(turn: Any) -> bool:
        keys = set(turn) if isinstance(turn, dict) else set()
        return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls"}))

    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def read_record(where: str, record: Any, column: str | None, raw: bool, remark: Remark) -> Prompt | None:
    """Return the prompt in a record, or None if the prompt is empty.

    `where` names the record in errors. With `raw`, a text prompt stays text, and the system prompt, history
    and tools beside it are ignored.
    """
    fields: dict[str, Any] = {}
    if isinstance(record, dict):
        is_batch = "custom_id" in record and isinstance(record.get("body"), dict)  # OpenAI's batch files.
        fields = {str(key).strip().lower(): x for key, x in (record["body"] if is_batch else record).items()}
        record = _prompt_field(where, fields, column)
    if is_dialogue(record):
        turns = [_message(turn, remark) for turn in record]
        while turns and turns[-1]["role"] == "assistant":  # The model is to write the final answer itself.
            turns.pop()
        return _with_companions(turns, fields, remark) if any(turn["content"] for turn in turns) else None
    if isinstance(record, list):  # MT-Bench lists several questions, of which the first stands alone.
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
    if name == "instruction" and not column and fields.get("input"):  # Alpaca splits a prompt in two.
        return f"{fields[name]}\n\n{fields['input']}" if fields[name] else str(fields["input"])
    return fields[name]


def _functions(value: Any) -> list[dict[str, Any]] | None:
    """Convert tool definitions or tool calls to OpenAI's form, or return None if `value` is neither.

    `value` may be JSON text, which is how tables and ShareGPT hold them.
    """
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    items = value if isinstance(value, list) else [] if value is None else [value]
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]
    named = [x for x in functions if isinstance(x, dict) and isinstance(x.get("name"), str)]
    if len(named) < len(items):
        return None
    renamed = {"input_schema": "parameters"}  # Anthropic's format calls the parameters input_schema.
    return [
        {"type": "function", "function": {renamed.get(k, k): v for k, v in x.items() if k != "type"}}
        for x in named
    ]


def _message(turn: Message, remark: Remark) -> Message:
    """Convert a message to OpenAI's roles and keys."""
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
    # Parquet gives every message the keys of all the others, with None as their values.
    others = {key: value for key, value in turn.items() if value is not None and "role" in turn}
    return others | {"role": role or named, "content": content}


def _history(fields: dict[str, Any], remark: Remark) -> list[Message]:
    """The earlier messages in a record's `history`, which holds messages or Alpaca's pairs of texts."""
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
    """The text of a system prompt that is given as a string or as Anthropic's list of text blocks."""
    blocks = value if isinstance(value, list) else [{"text": value}]
    texts = [block.get("text") for block in blocks if isinstance(block, dict)]
    return "\n".join(text for text in texts if isinstance(text, str) and text.strip())


def _with_companions(turns: list[Message], fields: dict[str, Any], remark: Remark) -> list[Message] | Chat:
    """Add the system prompt and the tools that the record gives beside its messages."""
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
