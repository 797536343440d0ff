"""Checking a request's tools and its `tool_choice`, which come in OpenAI's form."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specjax.errors import InputError, suggest
from specjax.replies.grammar import Json, read_schema
from specjax.replies.schemas import close_objects, listed

MAX_TOOLS = 1024

_NAME = re.compile(r"[\w.:-]{1,128}")
_EXAMPLE = '{"type": "function", "function": {"name": "f"}}'


@dataclass(frozen=True)
class Chat:
    """A conversation from a data set that comes with its own tools."""

    messages: list[Json]
    tools: list[Json]


@dataclass(frozen=True)
class Tools:
    """The checked tools of a request, and the rules for calling them."""

    declared: list[Json]  # All the tools, as the chat template expects them.
    schemas: dict[str, Json]  # The schema of the parameters of each tool that may be called, by name.
    choice: str  # One of "auto", "none", "required" and "named".
    parallel: bool  # Whether a reply may have several calls.
    strict: bool  # Whether a grammar must enforce the schemas even if the model is free not to call a tool.

    @property
    def forced(self) -> bool:
        """Whether the reply must be a tool call."""
        return self.choice in ("required", "named")

    def closed_schemas(self) -> dict[str, Json]:
        """Return the schemas as a grammar enforces them, without the properties that they do not list."""
        schemas = copy.deepcopy(self.schemas)
        for schema in schemas.values():
            close_objects(schema)
        return schemas

    @classmethod
    def parse(cls, tools: Any, choice: Any = None, parallel: bool = True) -> Tools | None:
        """Check a request's `tools`, `tool_choice` and `parallel_tool_calls`. Without tools, return None."""
        if not isinstance(tools, Sequence | None) or isinstance(tools, str) or len(tools or ()) > MAX_TOOLS:
            raise InputError(f"tools must be a list of at most {MAX_TOOLS} like {_EXAMPLE}.", "tools")
        declared: list[Json] = []
        schemas: dict[str, Json] = {}
        for index, tool in enumerate(tools or ()):
            function = _function(tool, f"tools[{index}]", "tools")
            if function["name"] in schemas:
                raise InputError(f"tools has {function['name']!r} twice. Rename one.", "tools")
            try:
                schema = read_schema(function.get("parameters") or {"properties": {}})
            except InputError as error:
                raise InputError(f"Cannot use the parameters of tools[{index}]: {error}.", "tools") from None
            kinds, schema["type"] = listed(schema.get("type", "object")), "object"
            if "object" not in kinds:
                raise InputError(f'The parameters of tools[{index}] must have the type "object".', "tools")
            schemas[function["name"]] = schema
            declared.append({"type": "function", "function": function})

        if isinstance(choice, Mapping):
            name = _function(choice, "tool_choice", "tool_choice")["name"]
            if name not in schemas:
                advice = suggest(name, schemas) if schemas else "Give tools."
                raise InputError(
                    f"tool_choice names {name!r}, which is not in tools. {advice}", "tool_choice"
                )
            return cls(declared, {name: schemas[name]}, "named", False, True)
        if choice not in (None, "auto", "none", "required"):
            raise InputError(
                f"tool_choice is auto, none, required or like {_EXAMPLE}, not {choice!r:.60}.", "tool_choice"
            )
        if choice == "required" and not schemas:
            raise InputError("tool_choice is required, but there are no tools. Give some.", "tool_choice")
        strict = any(tool["function"].get("strict") for tool in declared)
        return cls(declared, schemas, choice or "auto", parallel, strict) if schemas else None


def _function(tool: Any, where: str, field: str) -> Json:
    """Return the checked `function` object of a tool or of a named choice, without its null fields."""
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    if not is_function or not isinstance(function := tool.get("function"), Mapping):
        raise InputError(f"{where} must look like {_EXAMPLE}, not {tool!r:.80}.", field)
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise InputError(
            f"{where} needs a name of up to 128 letters, digits and _.:-, not {name!r:.60}.", field
        )
    return {key: value for key, value in function.items() if value is not None}
