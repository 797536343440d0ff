"""What the bodies of Messages and Responses share. Each becomes the body of a chat completion."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from specjax.checkpoint.messages import as_arguments
from specjax.errors import InputError
from specjax_serving.errors import Invalid
from specjax_serving.http_api import bodies
from specjax_serving.http_api.replies import Json
from specjax_serving.model import Model
from specjax_serving.settings import MAX_MESSAGES

BOUNDED = Field(max_length=MAX_MESSAGES, fail_fast=True)


def text_or_list(item: Any, wrap: Callable[[str], Json]) -> BeforeValidator:
    """Return the validator of a list of `item` that may be given as a string, which `wrap` converts."""
    return BeforeValidator(
        lambda value: [wrap(value)] if isinstance(value, str) else value,
        json_schema_input_type=str | list[item],
    )


class Translated(bodies.Body):
    """A body that is translated to `bodies.Chat`, which then applies the usual limits and checks.

    The fields that are declared here, and the sampling fields, are passed on as they are.
    """

    # A reply has one sample, and no place for logprobs in the form of a chat's.
    refused: ClassVar[dict[str, list[Any]]] = bodies.Chat.refused | {
        "n": [1],
        "logprobs": [False],
        "prompt_logprobs": [],
    }

    stream: bool = False
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    include_reasoning: bool = True
    chat_template_kwargs: Annotated[Json, Field(default_factory=dict)]

    @model_validator(mode="wrap")
    @classmethod
    def _locate_mistake(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        """Report a mistake with its whole path, since an agent's conversation has hundreds of parts."""
        try:
            return validate(fields)
        except ValidationError as error:
            # Where a field has two forms, the one that the value came closest to has the longest path. In a
            # path, pydantic names a form by its type, which is no step in the client's JSON.
            problems = error.errors()
            alike = [each for each in problems if each["loc"][0] == problems[0]["loc"][0]]
            problem = max(alike, key=lambda each: len(each["loc"]))
            field, *steps = (step for step in problem["loc"] if re.fullmatch("[a-z0-9_]+", str(step)))
            path = f"{field}" + "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps)
            if problem["type"] == "missing":
                raise InputError(f"{path} is missing.", str(field)) from None
            reason = problem["msg"].replace("Input should", "it should")
            given = reprlib.repr(problem["input"])
            raise InputError(f"{path}={given} is not valid: {reason}.", str(field)) from None

    def to_chat(self, model: Model) -> bodies.Chat:
        """Translate the body. The time that this takes grows with the conversation."""
        shared = {name: getattr(self, name) for name in Translated.model_fields} | (self.model_extra or {})
        own = {name: value for name, value in self._chat_fields(model).items() if value is not None}
        # An agent asks for as much output as its maker's models give, whatever the context is.
        if "max_tokens" in own:
            own["max_tokens"] = min(own["max_tokens"], model.max_len)
        if not own["tools"] and own["tool_choice"] in ("auto", "none"):
            del own["tool_choice"]  # With it, the request would wait in line with those that have grammars.
        for message in own["messages"]:
            if "reasoning" in message:
                message["reasoning"] = "".join(message["reasoning"])
        return bodies.Chat.read(shared | own)

    def _chat_fields(self, model: Model) -> Json:
        """Return the fields of a chat completion for what this API spells in its own way."""
        raise NotImplementedError


def add_to_assistant(
    messages: list[Json], content: str = "", reasoning: str = "", call: Json | None = None
) -> None:
    """Add a part to the assistant's message at the end of `messages`, which is begun if there is none."""
    if not (content or reasoning or call):
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    message = messages[-1]
    if content:
        message["content"].append({"type": "text", "text": content})
    if reasoning:
        message.setdefault("reasoning", []).append(reasoning)  # `Translated.to_chat` joins the parts.
    if call:
        message.setdefault("tool_calls", []).append(call)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Return an entry of a chat's `tools`."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def tool_call(id: str, name: str, arguments: Any) -> Json:
    """Return an entry of a message's `tool_calls`."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": as_arguments(arguments)}}


def tool_result(id: str, parts: Sequence[tuple[str, str | None]]) -> Json:
    """Return the message for a tool's result, from the type and the text of each of its parts.

    An agent may read an image by itself, and cannot take that back. So a part without text is not refused,
    and the model is told of it.
    """
    texts = [f"[{kind} left out: only text can be read]" if text is None else text for kind, text in parts]
    return {"role": "tool", "tool_call_id": id, "content": "\n".join(texts)}


def required(value: str | None, field: str, path: str) -> str:
    """Return a value that one type of item must have. `path` leads to it from the request's `field`."""
    if value is None:
        raise Invalid(f"{field}{path} is missing.", field)
    return value


def not_text(kind: str, field: str, path: str = "") -> Invalid:
    """Return the error for a part of a message that is an image, a file or the like."""
    return Invalid(f"specjax takes only text, and {field}{path} has the type {kind!r:.40}. Remove it.", field)
