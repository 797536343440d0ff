"""Fitting a client's messages to a chat template, so that each of them reaches the prompt."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from specjax.errors import InputError

Message = Mapping[str, Any]
Turn = dict[str, Any]  # A message whose content is text, and whose calls have objects as arguments.

_INSTRUCTING = ("system", "developer")
_TRACER = "70319{}91307"  # Digits pass unchanged through whatever a template does to text.


def render_all(turns: list[Turn], template: str, render: Callable[[list[Turn]], str]) -> str:
    """Templates skip what they have no place for. That is moved to where they do, or refused."""
    if "tool_calls" not in template:
        turns = [_with_calls_as_text(turn) for turn in turns]
    if any(turn["role"] == "developer" for turn in turns) and not re.search("[\"']developer[\"']", template):
        turns = _with_one_system_message(turns)  # As vLLM does.
    try:
        return _render_or_refuse(turns, render)
    except InputError:
        if not any(turn["role"] in _INSTRUCTING for turn in turns[1:]):
            raise
    return _render_or_refuse(_with_one_system_message(turns), render)


def _render_or_refuse(turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
    text = render(turns)
    # Llama's template, among others, means to leave out what an assistant said beside its calls.
    spoken = [i for i, turn in enumerate(turns) if turn["content"].strip() and not turn.get("tool_calls")]
    traced = [dict(turn) for turn in turns]
    for index in spoken:
        traced[index]["content"] = _TRACER.format(index)
    try:
        shown = set(re.findall(_TRACER.format(r"(\d+?)"), render(traced)))
    except InputError:  # The template insists on some content, so this test does not work with it.
        return text
    for turn in (turns[index] for index in spoken if str(index) not in shown):
        raise InputError(
            f"The model's chat template has no place for the message with the role {turn['role']!r:.40} that "
            f"begins {turn['content']!r:.40}. Give it another role or another place."
        )
    return text


def _with_one_system_message(turns: list[Turn]) -> list[Turn]:
    texts = [turn["content"] for turn in turns if turn["role"] in _INSTRUCTING and turn["content"]]
    others = [turn for turn in turns if turn["role"] not in _INSTRUCTING]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _with_calls_as_text(turn: Turn) -> Turn:
    """In the `hermes` format, in which a model without one of its own is made to write them."""
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False, default=str)}\n</tool_call>"
        for call in turn.get("tool_calls", ())
    ]
    return {**turn, "content": "\n".join(filter(None, [turn["content"], *calls]))}


def as_text(message: Message) -> dict[str, Any]:
    if (
        not isinstance(message, Mapping)
        or not isinstance(message.get("role"), str)
        or not ("content" in message or message.get("tool_calls"))
    ):
        raise InputError(f'A message looks like {{"role": "user", "content": "..."}}, not {message!r:.80}.')
    content = message.get("content") or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(
            f"specjax takes only text in messages, without images or audio, not {content!r:.80}."
        )
    turn = {**message, "content": content}
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [
            _as_call(call) for call in (calls if isinstance(calls, list | tuple) else [None])
        ]
    if isinstance(thought := turn.get("reasoning") or turn.get("reasoning_content"), str):
        turn |= {"reasoning": thought, "reasoning_content": thought}  # Templates differ.
    return turn


def _as_call(call: Any) -> dict[str, Any]:
    """Clients hold a call's arguments as JSON text, and templates want an object."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            'A message\'s tool_calls look like [{"id": "1", "function": {"name": "f", "arguments": "{}"}}].'
        )
    arguments = function.get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise InputError(
            f"The arguments of a message's tool call must be a JSON object, not {arguments!r:.80}."
        )
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}
