"""The tools of the Responses API, each of which the model is shown as a function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from specjax_serving.http_api.agents.translation import BOUNDED, function_tool, required
from specjax_serving.http_api.replies import Json

TOOL_SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.


class CustomFormat(BaseModel):
    type: str
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(BaseModel):
    """A tool, or a namespace of tools. Its `type` decides which of the other fields it has."""

    model_config = ConfigDict(extra="allow")  # A reply repeats the tools as they were given.

    type: str
    name: Annotated[str, Field(max_length=128)] | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    execution: str | None = None
    tools: Annotated[list[ResponsesTool], BOUNDED] | None = None


class Function(NamedTuple):
    """A tool that the model may call."""

    type: str  # One of "function", "custom" and "tool_search".
    namespace: str | None
    name: str
    declared: Json  # The entry of a chat's `tools`.

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


def full_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model calls a tool."""
    return f"{namespace}__{name}" if namespace else name


def functions_of(
    tools: Sequence[ResponsesTool], field: str, path: str = "", namespace: str | None = None
) -> Iterator[Function]:
    """Yield the tools that the client runs. `path` leads to them from the request's `field`.

    As in vLLM, OpenAI's own tools are left out, because Codex offers `web_search` with every request.
    """
    for index, tool in enumerate(tools):
        description, parameters, at = tool.description, tool.parameters, f"{path}[{index}]"
        if tool.type in ("function", "custom", "namespace"):
            name = required(tool.name, field, f"{at}.name")
        elif tool.type == TOOL_SEARCH and tool.execution == "client":
            name, parameters = TOOL_SEARCH, parameters or _one_string("query")
        else:
            continue
        if tool.type == "namespace":
            yield from functions_of(tool.tools or [], field, f"{at}.tools", name)
            continue
        if tool.type == "custom":
            parameters = _one_string(CUSTOM_INPUT)
            if tool.format and tool.format.definition:
                rule = f"The input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
                description = f"{description}\n\n{rule}" if description else rule
        declared = function_tool(full_name(namespace, name), description, parameters, tool.strict)
        yield Function(tool.type, namespace, name, declared)


def _one_string(name: str) -> Json:
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
