"""Fitting a chat to gpt-oss's template, which writes the Harmony format.

That template takes less than clients send. It shows one call of a message, names each result after the call
just before it, and raises on a tool without a description, or on thinking and text beside a call.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from specjax.checkpoint.messages import TextMessage
from specjax.errors import InputError

# A message is START, a header, MESSAGE, a body, and one of END, CALL and RETURN. The last two end a reply.
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
ASSISTANT = f"{START}assistant"

# The model knows three levels of `reasoning_effort`. Each other level becomes the nearest of them.
_LEVELS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}
# The format has no switch for thinking, so the prompt turns it off with an empty message of analysis.
_NO_THINKING = f"{{%- if add_generation_prompt %}}{CHANNEL}analysis{MESSAGE}{END}{ASSISTANT}{{% endif %}}"
_CORRECTIONS = {
    # The template would quote a tool's result as a JSON string, which OpenAI's library and vLLM do not.
    "message.content|tojson": "message.content",
    # It searches for a later answer from every call, in quadratic time. `_fit_messages` has done that.
    "in loop_messages[loop.index:]": "in []",
}
_THINKING_KEYS = ("thinking", "reasoning", "reasoning_content")


def is_harmony(template: object) -> bool:
    """Whether a chat template writes the Harmony format."""
    return isinstance(template, str) and all(marker in template for marker in (START, CHANNEL, MESSAGE))


def fit_chat(
    messages: list[TextMessage], options: Mapping[str, Any], template: str
) -> tuple[list[TextMessage], dict[str, Any], str]:
    """Return the messages, the template's variables and the Jinja source with which to render a chat."""
    options = dict(options)
    if (effort := options.pop("reasoning_effort", None)) is not None:
        if not isinstance(effort, str) or effort not in _LEVELS:
            raise InputError(
                f"reasoning_effort is one of {', '.join(_LEVELS)}, not {effort!r:.40}.", "reasoning_effort"
            )
        options["reasoning_effort"] = _LEVELS[effort]
    if isinstance(options.get("tools"), list):
        options["tools"] = [_fit_tool(tool) for tool in options["tools"]]
    for written, corrected in _CORRECTIONS.items():
        template = template.replace(written, corrected)
    thinks = options.get("enable_thinking", effort != "none")
    # A reply that was cut off while it thought would appear as an empty answer, unless it is to be continued.
    last = messages[-1] if options.get("continue_final_message") else None
    messages = [each for each in messages if each["content"] or not _is_answer(each) or each is last]
    return _fit_messages(messages), options, template if thinks else template + _NO_THINKING


def _fit_messages(messages: list[TextMessage]) -> list[TextMessage]:
    """Give each call a message of its own, directly followed by its result."""
    answered = max((at for at, message in enumerate(messages) if _is_answer(message)), default=-1)
    groups: list[list[TextMessage]] = []
    waiting: list[list[TextMessage]] = []  # The groups of the latest calls that have no result yet.
    ids: list[Any] = []  # The ids of those calls.
    for at, message in enumerate(messages):
        if message["role"] == "tool" and waiting:
            index = ids.index(id) if (id := message.get("tool_call_id")) in ids else 0
            waiting.pop(index).append(message)
            del ids[index]
        elif message["role"] != "assistant":
            groups.append([message])
        elif _is_answer(message):
            groups.append([_assistant(message["content"], _thinking(message))])
        else:
            # The model expects to see the thinking behind its calls only until it has given an answer.
            content, thinking = (message["content"], _thinking(message)) if at > answered else ("", "")
            if content and thinking:  # The template has one place for both, which is a message of analysis.
                content, thinking = "", f"{thinking}{END}{ASSISTANT}{CHANNEL}commentary{MESSAGE}{content}"
            first, *others = message["tool_calls"]
            waiting = [[_assistant(content, thinking, first)], *([_assistant("", "", c)] for c in others)]
            ids = [call.get("id") for call in message["tool_calls"]]
            groups += waiting
    return [message for group in groups for message in group]


def _is_answer(message: TextMessage) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _thinking(message: TextMessage) -> str:
    return next((text for key in _THINKING_KEYS if isinstance(text := message.get(key), str) and text), "")


def _assistant(content: str, thinking: str, *calls: Mapping[str, Any]) -> TextMessage:
    """Return an assistant's message. The template tests for keys, so those without a value are left out."""
    optional = {"thinking": thinking, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content, **{k: v for k, v in optional.items() if v}}


def _fit_tool(tool: Any) -> Any:
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    parameters: Any = function.get("parameters")
    with contextlib.suppress(TypeError, ValueError):  # A schema may be given as JSON text.
        parameters = json.loads(parameters)
    description = _as_text(function.get("description") or "")
    fitted = {**function, "description": description, "parameters": _fit_schema(parameters)}
    return {**tool, "function": fitted}


def _fit_schema(schema: Any, depth: int = 0) -> Any:
    """Copy a schema, so that what the template joins to a text is text, and what it searches is a list."""
    if not isinstance(schema, Mapping):
        return schema
    schema = {key: value for key, value in schema.items() if key != "required" or isinstance(value, list)}
    if schema.get("description"):
        schema["description"] = _as_text(schema["description"])
    if depth == 1 and "default" in schema and (schema.get("enum") or schema.get("oneOf")):
        schema["default"] = _as_text(schema["default"])
    if isinstance(properties := schema.get("properties"), Mapping):
        schema["properties"] = {name: _fit_schema(each, depth + 1) for name, each in properties.items()}
    if isinstance(schema.get("oneOf"), list):
        schema["oneOf"] = [_fit_schema(each, depth + 1) for each in schema["oneOf"]]
    if "items" in schema:
        schema["items"] = _fit_schema(schema["items"], depth + 1)
    return schema


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
