"""Fitting a client's messages to a model's chat template, so that every message reaches the prompt.

A template silently skips a role or a tool call that it has no place for. This module moves such content to a
place that the template does render, and refuses the request if there is none.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import pydantic_core

from specjax.checkpoint.mistral_messages import is_mistral_template, render_for_mistral
from specjax.errors import InputError

log = logging.getLogger("specjax")

Message = Mapping[str, Any]
# A message whose content is one string, and whose tool calls have dicts as their arguments.
TextMessage = dict[str, Any]
Render = Callable[[list[TextMessage]], str]

_SYSTEM_ROLES = ("system", "developer")
_MARKER = "70319{}91307"  # Digits pass unchanged through whatever a template does to text.


def render_all(messages: list[TextMessage], template: str, render: Render) -> str:
    """Render all the messages with `render`, which applies the Jinja source `template`."""
    if "tool_calls" not in template:
        messages = [_with_calls_as_text(message) for message in messages]
    has_developer = any(message["role"] == "developer" for message in messages)
    if has_developer and not re.search("[\"']developer[\"']", template):
        messages = _with_one_system_message(messages)  # As vLLM does.
    if any(message.get("tool_calls") for message in messages):
        render = functools.partial(_render_calls, render)
    if is_mistral_template(template):
        render = functools.partial(render_for_mistral, render, template)
    try:
        return _render_or_refuse(messages, render)
    except InputError:
        if not any(message["role"] in _SYSTEM_ROLES for message in messages[1:]):
            raise
    return _render_or_refuse(_with_one_system_message(messages), render)


@functools.lru_cache(64)
def warn_if_tools_are_hidden(template: str) -> None:
    """Warn, once for each template, if it never reads the variable `tools`."""
    if not re.search(r"""(?<![\w.'"])tools\b""", template):
        log.warning(
            "The chat template never shows tools, so the model does not know of those in a request. Give a "
            "template that does (--chat-template), or describe the tools in a message."
        )


def _render_calls(render: Render, messages: list[TextMessage]) -> str:
    """Render messages that have tool calls.

    Most templates take them as they are. DeepSeek's want a call's arguments as JSON text and not as a dict,
    and Llama's allow only one call in a message, so those forms are tried next.
    """
    try:
        return render(messages)
    except InputError as error:
        with contextlib.suppress(InputError):
            if isinstance(error.__cause__, TypeError):
                return render([_with_arguments(each, lambda _, given: _dump(given)) for each in messages])
            if len(single := _with_single_calls(messages)) > len(messages):
                return render(single)
        raise


def _render_or_refuse(messages: list[TextMessage], render: Render) -> str:
    """Render the messages, or raise an `InputError` if the template leaves one of them out.

    To find that out, the messages are rendered a second time, with a unique marker in place of each one's
    content. A marker that is missing from the result belongs to content that was left out.
    """
    text, marked = render(messages), list[TextMessage]()
    parts: list[str] = []  # A description of the content that each marker stands for.

    def marker(part: str) -> str:
        parts.append(part)
        return _MARKER.format(len(parts) - 1)

    for message in messages:
        # Only the calls are checked. Some templates, such as Llama's, drop the text beside them on purpose.
        if message.get("tool_calls"):
            message = _with_arguments(message, lambda name, _: {"a": marker(f"a call of {name!r:.40}")})
        elif message["content"].strip():
            part = f"the message with the role {message['role']!r:.40} that begins {message['content']!r:.40}"
            message = {**message, "content": marker(part)}
        marked.append(message)
    try:
        shown = set(re.findall(_MARKER.format(r"(\d+?)"), render(marked)))
    except InputError:  # The template rejects the markers, so this check cannot be made.
        return text
    for part in (part for index, part in enumerate(parts) if str(index) not in shown):
        raise InputError(
            f"The model's chat template has no place for {part}. Give it another role or another place."
        )
    return text


def _with_arguments(message: TextMessage, change: Callable[[str, Any], Any]) -> TextMessage:
    """A copy of a message in which each tool call's arguments are `change(name, arguments)`."""
    calls = []
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        calls.append({**call, "function": {"name": name, "arguments": change(name, arguments)}})
    return {**message, "tool_calls": calls} if calls else message


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_one_system_message(messages: list[TextMessage]) -> list[TextMessage]:
    """Merge all system and developer messages into one system message at the start."""
    texts = [each["content"] for each in messages if each["role"] in _SYSTEM_ROLES and each["content"]]
    others = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _with_single_calls(messages: list[TextMessage]) -> list[TextMessage]:
    """Give each tool call a message of its own."""
    result = []
    for message in messages:
        first, *others = message.get("tool_calls") or [None]
        result.append({**message, "tool_calls": [first]} if others else message)
        result += [{"role": message["role"], "content": "", "tool_calls": [call]} for call in others]
    return result


def _with_calls_as_text(message: TextMessage) -> TextMessage:
    """Move a message's tool calls into its text, for a template that has no place for calls.

    They are written in the `hermes` format, which is also what such a model is made to write.
    """
    rest = dict(message)
    calls = [f"<tool_call>\n{_dump(call['function'])}\n</tool_call>" for call in rest.pop("tool_calls", ())]
    return {**rest, "content": "\n".join(filter(None, [message["content"], *calls]))}


def as_text(message: Message) -> TextMessage:
    """Check a client's message, and bring it into the form that chat templates expect."""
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
    result = {**message, "content": content}
    older = [result["function_call"]] if result.get("function_call") else None  # OpenAI's deprecated field.
    if calls := result.pop("tool_calls", None) or older:
        listed = calls if isinstance(calls, list | tuple) else [None]  # `_as_call` refuses None.
        result["tool_calls"] = [_as_call(call) for call in listed]
    if isinstance(thought := result.get("reasoning") or result.get("reasoning_content"), str):
        result |= {"reasoning": thought, "reasoning_content": thought}  # A template may read either key.
    return result


def _as_call(call: Any) -> dict[str, Any]:
    """Check a tool call, and parse its arguments, which clients send as JSON text."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            'A message\'s tool_calls look like [{"id": "1", "function": {"name": "f", "arguments": "{}"}}].'
        )
    arguments = as_arguments(function.get("arguments"))
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def as_arguments(given: Any) -> dict[str, Any]:
    """Return a call's arguments as a dict, which is empty if they are not a JSON object, as in vLLM.

    A client sends a call that was cut off back with every later request, so an error would end its chat.
    """
    try:
        if isinstance(given, str):
            # No tokenizer takes half of a surrogate pair, which JSON can escape. It becomes a question mark.
            given = pydantic_core.from_json(_dump(json.loads(given)).encode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return dict(given) if isinstance(given, Mapping) else {}
