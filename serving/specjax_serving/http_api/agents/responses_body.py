"""The body of `/v1/responses`. The server keeps no conversations, so a request holds all of its own."""

from __future__ import annotations

import functools
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from specjax.config import MAX_LOGPROBS
from specjax_serving.errors import Invalid
from specjax_serving.http_api.agents.responses_tools import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    Function,
    ResponsesTool,
    full_name,
    functions_of,
)
from specjax_serving.http_api.agents.translation import (
    BOUNDED,
    Translated,
    add_to_assistant,
    not_text,
    required,
    text_or_list,
    tool_call,
    tool_result,
)
from specjax_serving.http_api.replies import Json
from specjax_serving.model import Model

_SEND_ALL = 'Send the whole conversation in input, with "store": false.'
# The fields that need a server that keeps responses, each with what to do instead.
_NEED_A_STORE = {
    "previous_response_id": _SEND_ALL,
    "conversation": _SEND_ALL,
    "background": "Wait for the reply, or stream it.",
}


class Part(BaseModel):
    """A part of a message, of reasoning or of a tool's output."""

    type: str
    text: str | None = None
    refusal: str | None = None

    @property
    def as_text(self) -> str | None:
        """The part's text, or None if it is an image or the like."""
        return self.refusal if self.text is None else self.text


_Parts = Annotated[list[Part], BOUNDED, text_or_list(Part, lambda text: {"type": "input_text", "text": text})]
_Tools = Annotated[list[ResponsesTool], BOUNDED]


class Item(BaseModel):
    """An item of the conversation. Its `type` decides which of the other fields it has."""

    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    status: str | None = None
    content: _Parts | None = None
    summary: _Parts | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: Any = None
    input: str | None = None
    output: _Parts | None = None
    tools: _Tools | None = None

    @property
    def kind(self) -> str:
        """The item's type, which messages and references may leave out."""
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def add_to(self, messages: list[Json], path: str) -> None:
        """Add the item to the messages of a chat. `path` leads to it from the request's `input`."""

        def given(name: str) -> str:
            return required(getattr(self, name), "input", f"{path}.{name}")

        match self.kind:
            case "message" if given("role") == "assistant":
                add_to_assistant(messages, content=self._text(path))
            case "message":
                messages.append({"role": self.role, "content": self._text(path)})
            case "reasoning":  # Any encrypted_content is another provider's, and cannot be read.
                texts = [part.text or "" for part in self.content or self.summary or []]
                add_to_assistant(messages, reasoning="\n".join(texts))
            case "function_call" | "custom_tool_call":
                name = full_name(self.namespace, given("name"))
                arguments = self.arguments if self.input is None else {CUSTOM_INPUT: self.input}
                add_to_assistant(messages, call=tool_call(given("call_id"), name, arguments))
            case "function_call_output" | "custom_tool_call_output":
                parts = [(part.type, part.as_text) for part in self.output or []]
                messages.append(tool_result(given("call_id"), parts))
            case "tool_search_call":
                add_to_assistant(messages, call=tool_call(self.call_id or "", TOOL_SEARCH, self.arguments))
            case "tool_search_output":  # The tools that it found join the others, so their names are enough.
                found = [tool.full_name for tool in functions_of(self.tools or [], "input", f"{path}.tools")]
                text = f"Tools found: {', '.join(found) or 'none'}."
                messages.append(tool_result(self.call_id or "", [("text", text)]))
            case "additional_tools":
                pass
            case "item_reference":
                raise Invalid(
                    f"input{path} is an item_reference, but specjax keeps no items. {_SEND_ALL}", "input"
                )
            case _:
                raise Invalid(
                    f"input{path} has the type {self.kind!r:.40}, which specjax does not support. Remove it.",
                    "input",
                )

    def _text(self, path: str) -> str:
        if self.content is None:
            raise Invalid(f"input{path}.content is missing.", "input")
        texts = []
        for index, part in enumerate(self.content):
            if part.as_text is None:
                raise not_text(part.type, "input", f"{path}.content[{index}]")
            texts.append(part.as_text)
        return "\n".join(texts)


class ResponsesToolChoice(BaseModel):
    """One tool that must be called, or the tools to choose from."""

    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: _Tools | None = None


class Reasoning(BaseModel):
    effort: str | None = None


class TextFormat(BaseModel):
    model_config = ConfigDict(extra="allow")  # A reply repeats the format as it was given.

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(None, alias="schema")


class TextConfig(BaseModel):
    format: TextFormat | None = None


class Responses(Translated):
    """The body of `/v1/responses`."""

    refused: ClassVar[dict[str, list[Any]]] = Translated.refused | {
        "enable_response_messages": [False],
        "previous_input_messages": [[]],
        "prompt": [],
    }

    input: Annotated[
        list[Item],
        BOUNDED,
        Field(min_length=1),
        text_or_list(Item, lambda text: {"role": "user", "content": text}),
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: _Tools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig(format=TextFormat.model_validate({"type": "text"}))
    include: Annotated[list[str], BOUNDED] = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = Field(default_factory=dict)

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Self:
        for name, advice in _NEED_A_STORE.items():
            if fields.get(name):
                raise Invalid(f"specjax keeps no responses, so it does not support {name}. {advice}", name)
        return super().read(fields)

    @functools.cached_property
    def functions(self) -> dict[str, Function]:
        """The tools of the request and of its items, by the names that the model calls. The latest counts."""
        found = list(functions_of(self.tools, "tools"))
        if len({function.full_name for function in found}) < len(found):
            raise Invalid("tools has two tools of the same name. Rename one.", "tools")
        for index, item in enumerate(self.input):
            found += functions_of(item.tools or [], "input", f"[{index}].tools")
        return {function.full_name: function for function in found}

    def _chat_fields(self, model: Model) -> Json:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            item.add_to(messages, f"[{index}]")
        last, scored = self.input[-1], "message.output_text.logprobs" in self.include
        is_prefill = last.role == "assistant" and last.status in ("in_progress", "incomplete")
        room = model.max_len - (self.max_output_tokens or 1)
        return {
            "messages": messages,
            "continue_final_message": is_prefill or None,
            "max_tokens": self.max_output_tokens,
            "truncate_prompt_tokens": None if self.truncation == "disabled" else room if room > 0 else -1,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self._response_format(),
            "logprobs": scored,
            "top_logprobs": self.top_logprobs if scored else None,
            "parallel_tool_calls": self.parallel_tool_calls,
            **self._tool_fields(),
        }

    def _response_format(self) -> Json | None:
        if (format := self.text.format) is None:
            return None
        if format.type == "json_schema" and format.json_schema is None:
            raise Invalid("text.format.schema is missing.", "text.format")
        return {"type": format.type, "json_schema": {"schema": format.json_schema}}

    def _tool_fields(self) -> Json:
        tools, choice = self.functions, self.tool_choice
        if isinstance(choice, str):
            chosen: Any = choice
        elif choice.type == "allowed_tools":
            allowed = {tool.full_name for tool in functions_of(choice.tools or [], "tool_choice", ".tools")}
            chosen = choice.mode or "auto"
            tools = {name: tool for name, tool in tools.items() if {name, tool.name} & allowed}
        else:
            name = full_name(choice.namespace, required(choice.name, "tool_choice", ".name"))
            # A tool in a namespace may be chosen by its own name, if no other tool has that.
            alike = [tool.full_name for tool in tools.values() if tool.name == name]
            chosen = {"type": "function", "function": {"name": alike[0] if len(alike) == 1 else name}}
        return {"tools": [tool.declared for tool in tools.values()], "tool_choice": chosen}
