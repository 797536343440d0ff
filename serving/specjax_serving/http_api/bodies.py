"""The bodies of HTTP requests, and their conversion to queries.

Unknown fields are ignored. A field that vLLM knows and specjax cannot honour is refused by name.
"""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from specjax.config import MAX_LOGPROBS, SamplingParams
from specjax.config.base import as_input_error
from specjax.config.structured import GUIDED_FIELDS, KINDS, guided_field_error
from specjax.replies.tools import Tools
from specjax_serving.errors import Invalid, invalid, unsupported
from specjax_serving.model import Model, Prompt, Query
from specjax_serving.settings import MAX_MESSAGES, MAX_SAMPLES

# vLLM's fields that specjax cannot honour. Seven others are ignored, since they change no reply in vLLM
# either: the labels user and session_id; length_penalty, media_io_kwargs, mm_processor_kwargs and
# return_mm_kwargs, which tune features that are refused; and spaces_between_special_tokens, which removes
# spaces that the tokenizers of the supported families do not add.
_UNSUPPORTED = """
    audio chat_template documents ec_transfer_params functions kv_transfer_params logits_processors
    logprob_token_ids lora_request prompt_embeds repetition_detection return_token_offsets
    return_weight_versions routed_experts_prompt_start structural_tag suffix use_beam_search vllm_xargs
    watermarking web_search_options
"""
# The fields that are refused, each with the values that are allowed because they ask for nothing.
_REFUSED: dict[str, list[Any]] = {
    **{name: [False, "", [], {}] for name in [*_UNSUPPORTED.split(), *GUIDED_FIELDS]},
    "best_of": [1],
    "function_call": ["none", "auto"],
    "guided_json": [],
    "mm_payload": ["tensors", False, "", [], {}],
    "modalities": [["text"]],
}
# For these fields, an empty value of any type means the same as null.
_UNSET_IF_EMPTY = "allowed_token_ids", "bad_words", "cache_salt", "priority"
_Messages = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
_Count = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(BaseModel):
    """The base of every request body. Sampling fields that a subclass does not declare are kept as extras."""

    model_config = ConfigDict(extra="allow")
    refused: ClassVar[dict[str, list[Any]]] = _REFUSED

    model: str | None = None

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Self:
        """Validate a parsed JSON object. A field that is null gets its default."""
        known = fields.keys() & {*cls.model_fields, *cls.refused, *SamplingParams.model_fields}
        given = {name: fields[name] for name in sorted(known) if fields[name] is not None}
        for name in [name for name in _UNSET_IF_EMPTY if not given.get(name, True)]:
            del given[name]
        for name, harmless in cls.refused.items():
            if name in given and given[name] not in harmless:
                raise invalid(guided_field_error(name)) if name in GUIDED_FIELDS else unsupported(name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise as_input_error(error) from None


class ChatFields(Body):
    """The fields that control how messages are rendered, shared by chat completions and `/tokenize`."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True

    def parse_tools(self) -> Tools | None:
        return Tools.parse(self.tools, self.tool_choice, self.parallel_tool_calls)

    def conversation(self, messages: list[dict[str, Any]]) -> Prompt:
        """Return the messages as a `Prompt` with this body's template options. Only text is allowed."""
        for message in messages:
            content = message.get("content")
            for part in content if isinstance(content, list) else []:
                if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
                    raise Invalid(f"specjax takes only text in messages, not {kind!r:.40}.", "messages")
        named = {"add_generation_prompt", "continue_final_message"}
        return Prompt(
            "messages",
            messages=messages,
            template_options=self.model_dump(include=named, exclude_none=True) | self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_special_tokens=self.add_special_tokens,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationFields(Body):
    """The fields that chat completions and text completions share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stream_interval: Annotated[int, Field(ge=1)] = 1
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    response_format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})

    def _query(self, model: Model, prompts: list[Prompt], **own: Any) -> Query:
        """Build the query. `own` has the sampling fields that the route spells in its own way."""
        sampling = {k: v for k, v in (self.model_extra or {}).items() if k in SamplingParams.model_fields}
        sampling.pop("detokenize", None)  # As in vLLM, only the library has this field.
        sampling |= {name: value for name, value in own.items() if value is not None}
        if (limit := sampling.get("max_tokens", 0)) > model.max_len:
            raise Invalid(
                f"max_tokens={limit} exceeds the model's context of {model.max_len}. Lower it.", "max_tokens"
            )
        query = Query(
            prompts,
            sampling,
            self.model,
            self.stream,
            stream_interval=self.stream_interval,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
        if (constraint := self._format_constraint()) is None:
            return query
        # Beside response_format, structured_outputs may still hold options, such as those for whitespace.
        options = sampling.get("structured_outputs") or {}
        if not isinstance(options, dict) or any(options.get(name) for name in constraint):
            raise Invalid("response_format and structured_outputs are both set. Keep one.", "response_format")
        sampling["structured_outputs"] = options | constraint
        return dataclasses.replace(query, constraint_field="response_format")

    def _format_constraint(self) -> dict[str, Any] | None:
        """Convert `response_format` to fields of `structured_outputs`, or to None if it is plain text."""
        kind, details = self.response_format.get("type"), self.response_format.get("json_schema")
        if kind == "text":
            return None
        schema = details.get("schema") if isinstance(details, dict) else None
        if kind == "json_object" or (kind == "json_schema" and isinstance(schema, dict)):
            given = {"json_object": True} if kind == "json_object" else {"json": schema}
            return dict.fromkeys(KINDS) | given
        raise Invalid(
            'response_format is {"type": "text"}, {"type": "json_object"} or '
            '{"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}.',
            "response_format",
        )


class Chat(GenerationFields, ChatFields):
    """The body of `/v1/chat/completions`."""

    refused: ClassVar[dict[str, list[Any]]] = _REFUSED | {"echo": [False]}

    messages: _Messages
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Count = 0
    include_reasoning: bool = True
    return_prompt_text: bool = False

    def to_query(self, model: Model) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise Invalid('top_logprobs needs "logprobs": true.', "top_logprobs")
        query = self._query(
            model,
            [self.conversation(self.messages)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return dataclasses.replace(query, tools=self.parse_tools) if self.tools or self.tool_choice else query


class Text(GenerationFields):
    """The body of `/v1/completions`."""

    refused: ClassVar[dict[str, list[Any]]] = _REFUSED | {
        "tools": [False, "", [], {}],
        "tool_choice": ["none", "auto"],
    }

    prompt: Any
    max_tokens: int | None = None
    echo: bool = False
    logprobs: _Count | None = None
    prompt_logprobs: _Count | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"

    @property
    def only_echoes(self) -> bool:
        """Whether the request only scores its prompt, as evaluation harnesses do.

        The engine still generates one token for such a request, and the reply leaves that token out.
        """
        return self.echo and self.max_tokens == 0

    @property
    def prompts(self) -> list[Any]:
        """The request's prompts, each of which is text or a list of token ids."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]

    def to_query(self, model: Model) -> Query:
        if len(self.prompts) > MAX_SAMPLES:
            raise Invalid(f"prompt may list at most {MAX_SAMPLES} prompts. Split the request.", "prompt")
        if not all(isinstance(prompt, str | list) for prompt in self.prompts):
            raise Invalid("prompt must be text, token ids, or a list of either.", "prompt")
        prompts = [
            Prompt(
                "prompt",
                text=prompt if isinstance(prompt, str) else None,
                ids=prompt if isinstance(prompt, list) else None,
                add_special_tokens=self.add_special_tokens,
                truncate_to=self.truncate_prompt_tokens,
                truncation_side=self.truncation_side,
            )
            for prompt in self.prompts
        ]
        scored = [self.prompt_logprobs, self.logprobs if self.echo else None]
        limit = min(16, model.max_len) if self.max_tokens is None else self.max_tokens + self.only_echoes
        return self._query(
            model,
            prompts,
            max_tokens=limit,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in scored if count is not None), default=None),
        )


class Tokenize(ChatFields):
    """The body of `/tokenize`."""

    prompt: str | None = None
    messages: _Messages | None = None
    return_token_strs: bool = False

    def to_prompt(self) -> Prompt:
        if self.messages is not None:
            return self.conversation(self.messages)
        if self.prompt is None:
            raise Invalid("prompt is missing. Give it, or messages.", "prompt")
        return Prompt("prompt", text=self.prompt, add_special_tokens=self.add_special_tokens)


class Detokenize(Body):
    """The body of `/detokenize`."""

    tokens: list[Any]
