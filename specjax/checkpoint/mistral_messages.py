"""Fitting a client's messages to the rules of Mistral's chat templates.

Those templates refuse much of what clients send, such as OpenAI's call ids and two messages of the user in a
row. Mistral's own tokenizer library adjusts a conversation in similar ways before it renders one.
"""

from __future__ import annotations

import hashlib
import itertools
import re
import string
from collections.abc import Callable
from typing import Any

ID = "[a-zA-Z0-9]{9}"  # A regex for the call ids that the templates take.

_Messages = list[dict[str, Any]]
_ID_CHARACTERS = string.ascii_letters + string.digits


def is_mistral_template(template: str) -> bool:
    return "[INST]" in template and "[TOOL_CALLS]" in template


def short_id(given: object) -> str:
    """Return `given` if it is a valid call id, and else one that depends only on it.

    A conversation therefore has the same prompt in every request, which the prefix cache needs.
    """
    if isinstance(given, str) and re.fullmatch(ID, given):
        return given
    digest = hashlib.sha256(ascii(given).encode()).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:9])


def render_for_mistral(render: Callable[[_Messages], str], template: str, messages: _Messages) -> str:
    """Fit the messages to the Jinja source `template`, and render them with `render`."""
    messages = _with_short_ids(messages, sort="tool_call_id" not in template)
    if "[THINK]" in template and "reasoning_content" not in template:
        messages = [_with_thinking_as_text(message) for message in messages]
    messages = _with_alternating_roles(messages)
    if "loop.last and system_message" in template:
        messages = _with_system_message_in_last_turn(messages)
    return render(messages)


def _with_short_ids(messages: _Messages, sort: bool) -> _Messages:
    """Give every call and every result a valid id. `sort` is for a template that shows no ids."""
    fitted: _Messages = []
    calls: _Messages = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            fitted += _results(list(group), calls, sort)
            continue
        for message in group:
            calls = [
                {**call, "id": short_id(call.get("id") or (len(fitted), place))}
                for place, call in enumerate(message.get("tool_calls", ()))
            ]
            fitted.append({**message, "tool_calls": calls} if calls else message)
    return fitted


def _results(results: _Messages, calls: _Messages, sort: bool) -> _Messages:
    """Give each result its call's id and name. With `sort`, put the results in the order of the calls.

    A result without an id answers the call in its place.
    """
    places, placed = {call["id"]: place for place, call in enumerate(calls)}, []
    for index, result in enumerate(results):
        id = short_id(result.get("tool_call_id") or (calls[index]["id"] if index < len(calls) else index))
        name = {"name": calls[places[id]]["function"]["name"]} if id in places else {}
        placed.append((places.get(id, len(calls)) if sort else index, {**result, **name, "tool_call_id": id}))
    return [result for _, result in sorted(placed, key=lambda pair: pair[0])]


def _with_thinking_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Put an assistant's reasoning before its content, for a template that does not read that field."""
    if message["role"] != "assistant" or not (thought := message.get("reasoning")):
        return message
    return {**message, "content": f"[THINK]{thought}[/THINK]{message['content']}"}


def _with_alternating_roles(messages: _Messages) -> _Messages:
    """Join the neighbouring messages of one speaker, and end the assistant's turn before a user speaks."""
    runs: list[_Messages] = []
    for message in messages:
        role, last = message["role"], runs[-1][-1] if runs else {}
        if role in ("user", "assistant") and last.get("role") == role and not last.get("tool_calls"):
            runs[-1].append(message)
            continue
        if role == "user" and (last.get("role") == "tool" or last.get("tool_calls")):
            runs.append([{"role": "assistant", "content": " "}])  # Some templates refuse an empty message.
        runs.append([message])
    return [{**run[-1], "content": _joined(*run)} for run in runs]


def _with_system_message_in_last_turn(messages: _Messages) -> _Messages:
    """Move the system message to the start of the user's last message.

    The older templates put it there themselves, but leave it out if a call or a result follows that message.
    """
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if messages[0]["role"] != "system" or not users:
        return messages
    last = {**messages[users[-1]], "content": _joined(messages[0], messages[users[-1]])}
    return [*messages[1 : users[-1]], last, *messages[users[-1] + 1 :]]


def _joined(*messages: dict[str, Any]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])
