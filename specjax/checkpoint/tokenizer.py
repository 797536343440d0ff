"""A checkpoint's tokenizer and chat template."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from specjax.checkpoint.source import Checkpoint, read_json
from specjax.checkpoint.tiktoken import VOCABULARY, load_kimi_tokenizer
from specjax.checkpoint.tokenizer_class import open_tokenizer
from specjax.errors import CheckpointError, InputError

Message = Mapping[str, Any]


class Tokenizer:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.eos_token_id: int | None = inner.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self._inner.chat_template)

    @property
    def chat_template(self) -> str:
        return str(self._inner.chat_template or "")

    def use_chat_template(self, source: str) -> None:
        self._inner.chat_template = source

    @functools.cached_property
    def longest_token(self) -> int:
        """In characters. It tells that a text is too long for the context, without encoding it."""
        return max(map(len, self._inner.get_vocab()))

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        """The tokens that are no ordinary text, as llguidance counts them: special ones, and added tags."""
        added = self._inner.backend_tokenizer.get_added_tokens_decoder()
        return {
            token.content: id
            for id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }

    @functools.cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self.controls.values())

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Tokenizer | None:
        """None if the checkpoint has no tokenizer."""
        folder = checkpoint.folder
        usual = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
        if not usual and not (folder / VOCABULARY).exists():
            return None
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It warns that torch is absent.
        try:
            if not usual:
                return cls(load_kimi_tokenizer(folder, read_json(folder / "tokenizer_config.json")))
            return cls(open_tokenizer(folder))
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise CheckpointError(
                f"Cannot read the tokenizer of {checkpoint.name}: {error}. Download its files again."
            ) from error

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The prompt is not valid Unicode at character {error.start}. Save it as UTF-8."
            ) from None
        return self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._inner.backend_tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def to_json(self) -> str:
        """As a tokenizer.json, without the padding and truncation that one may ask for."""
        self.encode("a")  # transformers turns them off in its first call.
        return self._inner.backend_tokenizer.to_str()

    def render_chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        if not self.has_chat_template:
            raise InputError("This model has no chat template. Give it plain text instead of messages.")
        conversation = [_as_text(message) for message in messages]
        if not any(message["content"] or message.get("tool_calls") for message in conversation):
            raise InputError("The prompt is empty. Give at least one message with some text.")
        for name in options.keys() & self._reserved_options:
            raise InputError(
                f"chat_template_kwargs cannot set {name}, which is no variable of the template. Remove it.",
                "chat_template_kwargs",
            )
        try:  # The template runs in Jinja's sandbox.
            opens_turn = not options.get("continue_final_message")
            options = {"add_generation_prompt": opens_turn, **options, "tokenize": False}
            return self._inner.apply_chat_template(conversation, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refused these messages: {error}") from error

    @functools.cached_property
    def _reserved_options(self) -> set[str]:
        """transformers' own arguments. One of them would let a request bring a template to run."""
        names = inspect.signature(self._inner.apply_chat_template).parameters.keys()
        return names - {"add_generation_prompt", "continue_final_message", "documents", "tokenize", "tools"}


def _as_text(message: Message) -> dict[str, Any]:
    if (
        not isinstance(message, Mapping)
        or not isinstance(message.get("role"), str)
        or not ("content" in message or message.get("tool_calls"))
    ):
        raise InputError(f'A message looks like {{"role": "user", "content": "..."}}, not {message!r:.80}.')
    content = message.get("content") or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(
            f"specjax takes only text in messages, without images or audio, not {content!r:.80}."
        )
    turn = {**message, "content": content}
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [
            _as_call(call) for call in (calls if isinstance(calls, list | tuple) else [None])
        ]
    if isinstance(thought := turn.get("reasoning") or turn.get("reasoning_content"), str):
        turn |= {"reasoning": thought, "reasoning_content": thought}  # Templates differ.
    return turn


def _as_call(call: Any) -> dict[str, Any]:
    """Clients hold a call's arguments as JSON text, and templates want an object."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            'A message\'s tool_calls look like [{"id": "1", "function": {"name": "f", "arguments": "{}"}}].'
        )
    arguments = function.get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise InputError(
            f"The arguments of a message's tool call must be a JSON object, not {arguments!r:.80}."
        )
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}
