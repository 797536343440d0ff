"""Fitting a client's messages to a chat template, so that each of them reaches the prompt."""

from __future__ import annotations

import contextlib
import functools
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
    if any(turn.get("tool_calls") for turn in turns):
        render = functools.partial(_render_calls, render)
    try:
        return _render_or_refuse(turns, render)
    except InputError:
        if not any(turn["role"] in _INSTRUCTING for turn in turns[1:]):
            raise
    return _render_or_refuse(_with_one_system_message(turns), render)


def _render_calls(render: Callable[[list[Turn]], str], turns: list[Turn]) -> str:
    """Most templates want a call's arguments as an object. DeepSeek's want them as JSON text."""
    try:
        return render(turns)
    except InputError as error:
        with contextlib.suppress(InputError):
            if isinstance(error.__cause__, TypeError):
                return render([_with_arguments(turn, lambda _, given: _dump(given)) for turn in turns])
        raise


def _render_or_refuse(turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
    text, traced = render(turns), list[Turn]()
    parts: list[str] = []  # What each tracer stands for.

    def tracer(part: str) -> str:
        parts.append(part)
        return _TRACER.format(len(parts) - 1)

    for turn in turns:
        # Llama's template, among others, means to leave out what an assistant said beside its calls.
        if turn.get("tool_calls"):
            turn = _with_arguments(turn, lambda name, _: {"a": tracer(f"a call of {name!r:.40}")})
        elif turn["content"].strip():
            part = f"the message with the role {turn['role']!r:.40} that begins {turn['content']!r:.40}"
            turn = {**turn, "content": tracer(part)}
        traced.append(turn)
    try:
        shown = set(re.findall(_TRACER.format(r"(\d+?)"), render(traced)))
    except InputError:  # The template insists on some content, so this test does not work with it.
        return text
    for part in (part for index, part in enumerate(parts) if str(index) not in shown):
        raise InputError(
            f"The model's chat template has no place for {part}. Give it another role or another place."
        )
    return text


def _with_arguments(turn: Turn, change: Callable[[str, Any], Any]) -> Turn:
    """`change` makes each call's new arguments from its name and its old ones."""
    calls = []
    for call in turn.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        calls.append({**call, "function": {"name": name, "arguments": change(name, arguments)}})
    return {**turn, "tool_calls": calls} if calls else turn


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_one_system_message(turns: list[Turn]) -> list[Turn]:
    texts = [turn["content"] for turn in turns if turn["role"] in _INSTRUCTING and turn["content"]]
    others = [turn for turn in turns if turn["role"] not in _INSTRUCTING]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _with_calls_as_text(turn: Turn) -> Turn:
    """In the `hermes` format, in which a model without one of its own is made to write them."""
    calls = [f"<tool_call>\n{_dump(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", ())]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [turn["content"], *calls]))}


def as_text(message: Message) -> dict[str, Any]:
    if (
        not isinstance(message, Mapping)
        or not isinstance(message.get("role"), str)
        or not ("content" in message or message.get("tool_calls") or message.get("function_call"))
    ):
        raise InputError(f'A message looks like {{"role": "user", "content": "..."}}, not {message!r:.80}.')
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(
            f"specjax takes only text in messages, without images or audio, not {content!r:.80}."
        )
    turn = {**message, "content": content}
    older = [turn["function_call"]] if turn.get("function_call") else None  # OpenAI's first spelling.
    if calls := turn.pop("tool_calls", None) or older:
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
