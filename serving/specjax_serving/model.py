"""The served model: its names, its sampling defaults, and the conversion of queries to engine requests."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import pydantic_core

from specjax.checkpoint import Tokenizer
from specjax.config import EngineConfig, SamplingParams
from specjax.config.defaults import RequestDefaults
from specjax.config.sampling import MAX_BAD_WORDS, MAX_STOPS
from specjax.engine import Request, model_spec
from specjax.engine.requests.prompts import Encoded
from specjax.errors import InputError, PromptTooLong, locate
from specjax.inputs import truncate
from specjax.learning.starting import start_engines
from specjax.outputs import Delta
from specjax.replies.tools import Tools
from specjax_serving import settings
from specjax_serving.errors import Invalid, NotFound, invalid, log
from specjax_serving.settings import ServerConfig

_MAX_ENTRIES = {
    "stop": MAX_STOPS,
    "stop_token_ids": 128,
    "bad_words": MAX_BAD_WORDS,
    "logit_bias": settings.MAX_LOGIT_BIASES,
}


@dataclass(frozen=True)
class Prompt:
    """A prompt as a client sent it: one of text, messages and token ids.

    `field` is the name of the request's field that held it, for use in error messages.
    """

    field: str
    text: str | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    ids: Sequence[int] | None = None
    template_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None  # None adds special tokens to text, but not to a rendered chat.
    truncate_to: int | None = None  # Keep only so many tokens. -1 keeps as many as fit.
    truncation_side: Literal["left", "right"] = "left"  # The side that truncation cuts off.


@dataclass(frozen=True)
class Query:
    """A client's request for generation, in a form that is the same for every protocol."""

    prompts: Sequence[Prompt]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # Only the fields that the client set.
    model: str | None = None
    stream: bool = False
    use_defaults: bool = True  # False for a gateway, which applies the model's sampling defaults itself.
    rank: int | None = None  # The replica to run on, if the client chooses one.
    # A function that parses the tools. Parsing is too slow for the event loop, so it is left until later.
    tools: Callable[[], Tools | None] | None = None
    may_think: bool = True  # Whether the model may think before the grammar starts to constrain its reply.
    constraint_field: str = "structured_outputs"  # The client's name for the constraint, for errors.
    # The number of tokens that a streamed chunk waits for. A sample's first and last chunks do not wait.
    stream_interval: int = 1
    cache_salt: str | None = None  # Only queries with the same salt share pages or lookups.
    priority: int = 0  # Under the priority scheduling policy, a lower number is served first.


def parse_json(text: str | bytes, name: str, field: str | None = None) -> dict[str, Any]:
    """Parse a JSON object from a client. An error calls the text `name`, and blames `field`."""
    try:  # This parser refuses JSON that is nested more than 200 levels deep.
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise Invalid(f"{name} is not valid JSON: {error}.", field) from None
    if not isinstance(value, dict):
        raise Invalid(f"{name} must be a JSON object.", field)
    return value


class Model:
    """The loaded model and the engine of each replica.

    Creating it loads weights and compiles every bucket.
    """

    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        self._config, self.names = config, config.served_model_name or [engine_config.model]
        given = config.model_dump(include=set(RequestDefaults.model_fields), exclude_unset=True)
        engine_config = engine_config.model_copy(update=given)
        self.engines, self.learner = start_engines(model_spec(engine_config))
        self.engine = self.engines[0]  # The first engine prepares the requests of every replica.
        self.loaded = loaded = self.engine.loaded
        self.max_len, self.defaults = loaded.layout.max_len, loaded.sampling_defaults
        # As in vLLM, max_new_tokens is a cap if the operator set it. The model's own is only a default.
        is_own = engine_config.generation_config == "auto"
        chosen = engine_config.sampling_overrides() if is_own else self.defaults
        self._max_tokens: int | None = chosen.get("max_tokens")
        if loaded.tokenizer:
            self._max_characters = loaded.tokenizer.longest_token * self.max_len
        log.info("Compiling for %s.", loaded.layout.ops.description)
        for engine in self.engines:
            engine.warm_up()
        if reply_formats := self.engine.inputs.reply_formats:
            parsers = reply_formats.reasoning_parser, reply_formats.tool_call_parser
            log.info("Reasoning parser: %s. Tool call parser: %s.", *parsers)
            if config.enable_auto_tool_choice and reply_formats.tool_call_parser == "none":
                log.warning(
                    "--enable-auto-tool-choice has no parser to work with, so requests that leave the choice "
                    "of a tool to the model will be refused. Name the format with --tool-call-parser."
                )
            # Build llguidance's vocabulary before any request comes, since that holds the GIL. If it cannot
            # be built, only the requests that have a grammar get the error.
            with suppress(InputError):
                reply_formats.compiler.vocabulary()

    @property
    def tokenizer(self) -> Tokenizer:
        if self.loaded.tokenizer is None:
            raise Invalid("This model has no tokenizer, so it takes and gives only token ids.")
        return self.loaded.tokenizer

    def check_name(self, name: str | None) -> None:
        """Raise `NotFound` if a request names a model other than this one."""
        if name and name not in self.names:
            raise NotFound(f"The model {name[:200]!r} does not exist here. Use {self.names[0]!r}.", "model")

    def sampling_params(self, query: Query) -> SamplingParams:
        """Apply the defaults to a query's sampling fields, and check them against the server's limits.

        This runs on the event loop. Sizes are checked first, so it is quick however large the query is.
        """
        for name, limit in (_MAX_ENTRIES | {"allowed_token_ids": self.loaded.layout.vocab_size}).items():
            value = query.sampling.get(name)
            if isinstance(value, Sized) and not isinstance(value, str) and len(value) > limit:
                raise Invalid(f"{name} has {len(value)} entries, and the limit is {limit}.", name)
        values = {"max_tokens": None, **(self.defaults if query.use_defaults else {}), **query.sampling}
        params = SamplingParams.of(**values)
        if self._max_tokens and (params.max_tokens or self.max_len) > self._max_tokens:
            params = SamplingParams.of(**values | {"max_tokens": self._max_tokens})
        for name in ("stop", "bad_words"):
            if any(len(text) > settings.MAX_STOP_LENGTH for text in getattr(params, name)):
                raise Invalid(
                    f"Each string of {name} may have at most {settings.MAX_STOP_LENGTH} characters.", name
                )
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._config.max_logprobs:
                raise Invalid(f"{name} may be at most {self._config.max_logprobs} on this server.", name)
        if (samples := len(query.prompts) * params.n) > settings.MAX_SAMPLES:
            raise Invalid(
                f"n={params.n} for each prompt makes {samples} samples, and the limit is "
                f"{settings.MAX_SAMPLES}. Split the request.",
                "n",
            )
        return params

    def encode(self, prompt: Prompt, tools: Tools | None = None) -> Encoded:
        """Tokenize a prompt, and truncate it if the client asked for that."""
        try:
            text, ids = self._encode(prompt, tools)
        except InputError as error:
            raise invalid(error, field=prompt.field if error.field in (None, "prompt") else None) from None
        if (count := prompt.truncate_to) is not None and count < 1 and count != -1:
            raise Invalid("truncate_prompt_tokens must be positive, or -1.", "truncate_prompt_tokens")
        return Encoded(text, truncate(ids, count, prompt.truncation_side, self.max_len))

    def decode(self, field: str, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Check the token ids in a request's `field`, and return their text."""
        if len(token_ids) > self.max_len:
            raise Invalid(f"{field} may hold at most {self.max_len} ids, the model's context.", field)
        return self.tokenizer.decode(self.engine.inputs.token_ids(field, token_ids), skip_special_tokens)

    def prepare(
        self, query: Query, params: SamplingParams, listener: Callable[[int], Callable[[Delta], None]]
    ) -> list[Request]:
        """Tokenize and check a query's prompts, and return an engine request for each.

        `listener` takes a prompt's index, and returns the callback for that prompt's deltas. This can be
        slow, so it runs off the event loop.
        """
        requests, scores, tools = [], 0, query.tools() if query.tools else None
        for index, prompt in enumerate(query.prompts):
            text, ids = self.encode(prompt, tools)
            try:
                # Check the length first, so that millions of ids are not validated one by one.
                self.engine.inputs.check_length(len(ids))
                request = self.engine.prepare(
                    ids,
                    params,
                    listener(index),
                    tools,
                    query.may_think,
                    cache_salt=query.cache_salt,
                    priority=query.priority,
                )
            except InputError as error:
                names = {"prompt": prompt.field, "structured_outputs": query.constraint_field}
                message = locate(error, f"{prompt.field}[{index}]") if len(query.prompts) > 1 else str(error)
                message = message.replace("structured_outputs", query.constraint_field, 1)
                raise invalid(error, message, names.get(error.field or "")) from None
            request.prompt_text = text
            requests.append(request)
            if params.logprobs is not None:
                scores += params.n * (request.max_length - len(ids)) * (params.logprobs + 1)
            if params.prompt_logprobs is not None:
                scores += len(ids) * (params.prompt_logprobs + 1)
        if scores > settings.MAX_SCORES and len(requests) * params.n > 1:
            raise Invalid(
                f"The reply could hold {scores} logprobs, and the limit is {settings.MAX_SCORES}. Lower "
                "max_tokens, n or logprobs.",
                "logprobs",
            )
        return requests

    def _encode(self, prompt: Prompt, tools: Tools | None) -> Encoded:
        if prompt.ids is not None:
            return Encoded(None, prompt.ids)
        text = prompt.text or ""
        if prompt.messages is not None:
            if len(prompt.messages) > settings.MAX_MESSAGES:
                raise InputError(f"A chat may have at most {settings.MAX_MESSAGES} messages.")
            reply_formats, effort = self.engine.inputs.reply_formats, prompt.reasoning_effort
            effort = effort and self._config.reasoning_effort_map.get(effort, effort)
            implied = reply_formats.options_for(effort) if reply_formats and effort else {}
            options = {**implied, **prompt.template_options}
            if tools and tools.choice == "none" and self._config.exclude_tools_when_tool_choice_none:
                tools = None
            declared = {"tools": tools.declared} if tools else {}
            text = self.tokenizer.render_chat(prompt.messages, options | declared)
        if not text:
            return Encoded(text, [])
        if self.loaded.tokenizer and len(text) > self._max_characters:
            raise PromptTooLong.of(f"{len(text)} characters", self.max_len)
        special = prompt.messages is None if prompt.add_special_tokens is None else prompt.add_special_tokens
        return Encoded(text, self.tokenizer.encode(text, special))
