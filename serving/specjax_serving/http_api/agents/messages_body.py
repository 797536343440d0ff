"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`, in Anthropic's form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from specjax_serving.errors import Invalid
from specjax_serving.http_api.agents.translation import (
    BOUNDED,
    Translated,
    add_to_assistant,
    function_tool,
    not_text,
    required,
    text_or_list,
    tool_call,
    tool_result,
)
from specjax_serving.http_api.replies import Json
from specjax_serving.model import Model

# Claude Code begins its system prompt with this line. It varies, so it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


class AnthropicTool(BaseModel):
    """A tool that the client runs and describes. Anthropic's own tools come without a schema."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def to_chat(self, field: str, path: str) -> Json:
        if self.type not in (None, "custom"):
            raise Invalid(
                f"{field}{path} has the type {self.type!r:.60}, and specjax has none of Anthropic's own "
                "tools. Remove it, or give a tool with an input_schema.",
                field,
            )
        name = required(self.name, field, f"{path}.name")
        return function_tool(name, self.description, self.input_schema, self.strict)


class ToolChange(BaseModel):
    """The tool that a `tool_addition` or `tool_removal` block names or defines."""

    name: str | None = None
    definition: AnthropicTool | None = None


class TextBlock(BaseModel):
    """A block where only text can be used: in a system prompt, or in a tool's result."""

    type: str
    text: str | None = None
    source: Any = None
    tool_name: str | None = None

    @property
    def as_text(self) -> str | None:
        """The block's text, or None if it is an image or the like."""
        if self.type == "tool_reference":  # The prompt has every tool, so the name is enough.
            return f"The tool {self.tool_name} is available."
        if self.type == "document" and isinstance(self.source, dict) and self.source.get("type") == "text":
            return str(self.source.get("data", ""))
        return (self.text or "") if self.type == "text" else None


_Texts = Annotated[list[TextBlock], BOUNDED, text_or_list(TextBlock, _text_block)]


class ContentBlock(TextBlock):
    """A block of a message. Its `type` decides which of the other fields it has."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: _Texts | None = None
    tool: ToolChange | None = None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], BOUNDED, text_or_list(ContentBlock, _text_block)]


class AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(BaseModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"] = "json_schema"
    json_schema: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokens(Translated):
    """The body of `/v1/messages/count_tokens`, which has the fields that shape the prompt."""

    refused: ClassVar[dict[str, list[Any]]] = Translated.refused | {"container": [], "mcp_servers": [[]]}

    messages: Annotated[list[Message], BOUNDED, Field(min_length=1)]
    system: _Texts = Field(default_factory=list)
    tools: Annotated[list[AnthropicTool], BOUNDED] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()

    def _chat_fields(self, model: Model) -> Json:
        messages, choice = self._chat_messages(), self.tool_choice
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and last["content"] and "tool_calls" not in last
        named = choice.type == "tool" and {"name": required(choice.name, "tool_choice", ".name")}
        return {
            "messages": messages,
            "continue_final_message": True if is_prefill else None,
            "tools": self._chat_tools(),
            "tool_choice": {"type": "function", "function": named} if named else _CHOICES[choice.type],
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            **self._thinking_fields(model),
        }

    def _chat_messages(self) -> list[Json]:
        messages = _system_messages(self.system, "system", "")
        for index, message in enumerate(self.messages):
            if message.role == "system":
                blocks = [block for block in message.content if not block.tool]
                messages += _system_messages(blocks, "messages", f"[{index}].content")
            else:
                _add_message(messages, message, f"[{index}].content")
        return messages

    def _chat_tools(self) -> list[Json]:
        """Return the tools as they stand after the additions and removals in system messages."""
        tools = [tool.to_chat("tools", f"[{index}]") for index, tool in enumerate(self.tools)]
        defined, removed = dict[str, Json](), set[str]()
        for index, message in enumerate(self.messages):
            for block in message.content:
                if not block.tool:
                    continue
                name, path = block.tool.name, f"[{index}].content.tool"
                if definition := block.tool.definition:
                    tool = definition.to_chat("messages", f"{path}.definition")
                    name = tool["function"]["name"]
                    defined[name] = tool
                change = removed.add if block.type == "tool_removal" else removed.discard
                change(required(name, "messages", f"{path}.name"))
        tools = [defined.pop(tool["function"]["name"], tool) for tool in tools] + list(defined.values())
        return [tool for tool in tools if tool["function"]["name"] not in removed]

    def _thinking_fields(self, model: Model) -> Json:
        thinking, effort = self.thinking, self.output_config.effort
        if thinking is None:
            return {"reasoning_effort": effort}
        if thinking.type in ("disabled", "between_tools"):
            return {"reasoning_effort": "none"}
        # Thinking is switched on as any effort would do it, but the template keeps its own default level.
        formats = model.engine.inputs.reply_formats
        switches = formats.options_for("high") if formats else {}
        switches.pop("reasoning_effort", None)
        return {
            "reasoning_effort": effort,
            "chat_template_kwargs": switches | self.chat_template_kwargs,
            "thinking_token_budget": thinking.budget_tokens,
        }


class Messages(CountTokens):
    """The body of `/v1/messages`."""

    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: Annotated[list[str], BOUNDED] | None = None
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.

    def _chat_fields(self, model: Model) -> Json:
        format = self.output_config.format or self.output_format
        return super()._chat_fields(model) | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "response_format": format
            and {"type": "json_schema", "json_schema": {"schema": format.json_schema}},
        }


def _system_messages(blocks: Sequence[TextBlock], field: str, path: str) -> list[Json]:
    """Return the system message that the blocks make, unless it would be empty."""
    texts = []
    for index, block in enumerate(blocks):
        if (text := block.as_text) is None:
            raise not_text(block.type, field, f"{path}[{index}]")
        texts.append(text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text)
    return [{"role": "system", "content": "".join(texts)}] if any(texts) else []


def _add_message(messages: list[Json], message: Message, path: str) -> None:
    """Add a message of the user or the assistant to a chat, in which each tool's result is a message."""
    texts = []
    for index, block in enumerate(message.content):
        at = f"{path}[{index}]"
        match message.role, block.type:
            case "assistant", "thinking" | "redacted_thinking":
                add_to_assistant(messages, reasoning=block.thinking or "")
            case "assistant", "tool_use":
                id, name = (
                    required(getattr(block, key), "messages", f"{at}.{key}") for key in ("id", "name")
                )
                add_to_assistant(messages, call=tool_call(id, name, block.input))
            case "user", "tool_result":
                id = required(block.tool_use_id, "messages", f"{at}.tool_use_id")
                messages.append(tool_result(id, [(part.type, part.as_text) for part in block.content or []]))
            case _, "thinking" | "tool_use" | "tool_result" | "tool_addition" | "tool_removal":
                raise Invalid(
                    f"messages{at} is a {block.type} block, which the role {message.role!r} cannot have. "
                    "Move it to a message of another role.",
                    "messages",
                )
            case _ if (text := block.as_text) is None:
                raise not_text(block.type, "messages", at)
            case "assistant", _:
                add_to_assistant(messages, content=text)
            case _:
                texts.append(text)
    if texts:
        messages.append({"role": "user", "content": "\n".join(texts)})
