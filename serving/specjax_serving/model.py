"""The model as clients see it: its names, its defaults, and the way from an order to engine requests."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import pydantic_core

from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.config import EngineConfig, SamplingParams
from specjax.engine import Engine, Request, model_spec
from specjax.engine.requests.prompts import Encoded
from specjax.engine.startup.loading import sampling_defaults
from specjax.errors import InputError
from specjax.outputs import Delta
from specjax.replies.tools import Tools
from specjax_serving import settings
from specjax_serving.errors import Invalid, NotFound, log
from specjax_serving.settings import ServerConfig

_MAX_ENTRIES = {"stop": 4, "stop_token_ids": 128, "logit_bias": settings.MAX_LOGIT_BIASES}


@dataclass(frozen=True)
class Prompt:
    """One of text, messages and ids, with the name of the field that it came in."""

    field: str
    text: str | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    ids: Sequence[int] | None = None
    template_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None  # By default, text gets them and a rendered chat does not.
    keep_last: int | None = None  # Tokens; -1 is as many as fit.


@dataclass(frozen=True)
class Query:
    """A client's request, in no protocol's terms."""

    prompts: Sequence[Prompt]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # What the client set.
    model: str | None = None
    stream: bool = False
    use_defaults: bool = True  # A gateway applies the model's defaults itself.
    rank: int | None = None  # The replica, if the client chooses.
    tools: Callable[[], Tools | None] | None = None  # It checks them.
    may_think: bool = True  # Before its grammar starts.
    constraint_field: str = "structured_outputs"  # As the client calls it.
    stream_interval: int = 1  # The tokens that a streamed piece waits for, but for a sample's first and last.


def parse_json(text: str | bytes, name: str, field: str | None = None) -> dict[str, Any]:
    try:  # The parser stops at 200 levels.
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise Invalid(f"{name} is not valid JSON: {error}.", field) from None
    if not isinstance(value, dict):
        raise Invalid(f"{name} must be a JSON object.", field)
    return value


class Model:
    """Building one loads the weights and compiles every bucket."""

    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        self._config, self.names = config, config.served_model_name or [engine_config.model]
        template = config.chat_template and _read_template(config.chat_template)
        chosen, override = _chosen_defaults(config), _override(config.override_generation_config)
        replicas = model_spec(engine_config).load()
        self.loaded = loaded = replicas[0]
        self.max_len = loaded.layout.max_len
        self.defaults = (loaded.sampling_defaults if chosen is None else chosen) | override
        # As in vLLM, max_new_tokens is a cap where the operator set it, and else only a default.
        self._max_tokens: int | None = ((chosen or {}) | override).get("max_tokens")
        if loaded.tokenizer:
            if template:
                loaded.tokenizer.use_chat_template(template)
            self._max_characters = loaded.tokenizer.longest_token * self.max_len
            # The first call may change the tokenizer's settings, so it is made before threads share it.
            loaded.tokenizer.encode("a")
        log.info("Compiling for %s.", loaded.layout.ops.description)
        self.engines = [Engine(replica) for replica in replicas]
        self.engine = self.engines[0]  # It prepares the requests of all.
        for engine in self.engines:
            engine.warm_up()
        if dialect := self.engine.inputs.dialect:
            parsers = dialect.reasoning_parser, dialect.tool_call_parser
            log.info("Reasoning parser: %s. Tool call parser: %s.", *parsers)
            with suppress(InputError):  # A request with a grammar will be told.
                dialect.compiler.vocabulary()

    @property
    def tokenizer(self) -> Tokenizer:
        if self.loaded.tokenizer is None:
            raise Invalid("This model has no tokenizer, so it takes and gives only token ids.")
        return self.loaded.tokenizer

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            raise NotFound(f"The model {name[:200]!r} does not exist here. Use {self.names[0]!r}.", "model")

    def sampling_params(self, query: Query) -> SamplingParams:
        """Quick, whatever the order's size."""
        for name, limit in _MAX_ENTRIES.items():
            value = query.sampling.get(name)
            if isinstance(value, Sized) and not isinstance(value, str) and len(value) > limit:
                raise Invalid(f"{name} has {len(value)} entries, and the limit is {limit}.", name)
        values = {"max_tokens": None, **(self.defaults if query.use_defaults else {}), **query.sampling}
        params = SamplingParams.of(**values)
        if self._max_tokens and (params.max_tokens or self.max_len) > self._max_tokens:
            params = SamplingParams.of(**values | {"max_tokens": self._max_tokens})
        if any(len(stop) > settings.MAX_STOP_LENGTH for stop in params.stop):
            raise Invalid(f"A stop string may have at most {settings.MAX_STOP_LENGTH} characters.", "stop")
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
        try:
            text, ids = self._encode(prompt, tools)
        except InputError as error:
            raise Invalid(str(error), error.field or prompt.field) from None
        if prompt.keep_last is None:
            return Encoded(text, ids)
        if prompt.keep_last < 1 and prompt.keep_last != -1:
            raise Invalid("truncate_prompt_tokens must be positive, or -1.", "truncate_prompt_tokens")
        return Encoded(text, ids[-(self.max_len - 1 if prompt.keep_last == -1 else prompt.keep_last) :])

    def prepare(
        self, query: Query, params: SamplingParams, listener: Callable[[int], Callable[[Delta], None]]
    ) -> list[Request]:
        """A request for each prompt. `listener` makes the callback for a prompt's index."""
        requests, scores, tools = [], 0, query.tools() if query.tools else None
        for index, prompt in enumerate(query.prompts):
            text, ids = self.encode(prompt, tools)
            try:
                self.engine.inputs.check_length(len(ids))  # Before each of millions of ids is looked at.
                request = self.engine.prepare(ids, params, listener(index), tools, query.may_think)
            except InputError as error:
                where = f"{prompt.field}[{index}]: " if len(query.prompts) > 1 else ""
                names = {"prompt": prompt.field, "structured_outputs": query.constraint_field}
                message = str(error).replace("structured_outputs", query.constraint_field, 1)
                raise Invalid(where + message, names.get(error.field or "", error.field)) from None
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
            dialect, effort = self.engine.inputs.dialect, prompt.reasoning_effort
            implied = dialect.options_for(effort) if dialect and effort else {}
            options = {**self._config.default_chat_template_kwargs, **implied, **prompt.template_options}
            declared = {"tools": tools.declared} if tools else {}
            text = self.tokenizer.render_chat(prompt.messages, options | declared)
        if not text:
            return Encoded(text, [])
        if self.loaded.tokenizer and len(text) > self._max_characters:
            raise InputError(
                f"The prompt has {len(text)} characters, far more than a context of {self.max_len} tokens "
                "holds. Shorten it."
            )
        special = prompt.messages is None if prompt.add_special_tokens is None else prompt.add_special_tokens
        return Encoded(text, self.tokenizer.encode(text, special))


def _read_template(given: str) -> str:
    """A file, or the template itself."""
    if "{" not in given or os.path.isfile(given):  # noqa: PTH113  Path raises on a name that is too long.
        try:
            given = Path(given).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read --chat-template: {error}. Give a Jinja file in UTF-8.") from None
    try:
        list(jinja2.Environment().lex(given))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"--chat-template is not valid Jinja at line {error.lineno}: {error}.") from None
    return given


def _chosen_defaults(config: ServerConfig) -> dict[str, Any] | None:
    """None leaves them to the model."""
    if config.generation_config in ("auto", "vllm"):
        return None if config.generation_config == "auto" else {}
    folder = Path(config.generation_config).expanduser()
    if not (folder / "generation_config.json").is_file():
        raise InputError(
            f"--generation-config takes auto, vllm or a folder with a generation_config.json, not {folder}."
        )
    return sampling_defaults(Checkpoint.open(str(folder)).generation_config, str(folder))


def _override(given: dict[str, Any]) -> dict[str, Any]:
    values = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in given.items()}
    try:
        checked = SamplingParams.of(**{"max_tokens": None, **values})
    except InputError as error:
        raise InputError(f"--override-generation-config: {error}") from None
    return checked.model_dump(include=set(values))
