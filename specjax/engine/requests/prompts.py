"""Turning a prompt into token ids, whether it is given as text, as messages or as ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

from specjax.checkpoint import Tokenizer
from specjax.errors import InputError
from specjax.inputs import plain
from specjax.replies.tools import Chat, Tools

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "prompt_embeds"}


class Encoded(NamedTuple):
    """A prompt's token ids, and the text that they encode if that is known."""

    text: str | None
    token_ids: Sequence[int]


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of chat messages."""
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        return False
    return isinstance(value[0], Mapping) and not _PROMPT_KEYS & set(value[0])


def _is_token_ids(value: Any) -> bool:
    """Whether a value is a list of numbers. The engine checks that they are token ids."""
    return isinstance(value, list | tuple | range) and bool(value) and isinstance(value[0], Number)


def is_batch(value: Any) -> bool:
    """Whether a value is a list of prompts, and not a single prompt."""
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        return False
    return not is_conversation(value) and not _is_token_ids(value)


def encode_prompt(
    tokenizer: Tokenizer | None,
    prompt: Any,
    template_options: Mapping[str, Any] | None = None,
    *,
    as_chat: bool = False,
    tools: Tools | None = None,
    template: str | None = None,
    add_special_tokens: bool | None = None,
) -> Encoded:
    """Turn one prompt into token ids.

    Messages go through the chat template, which is the Jinja source `template` or else the model's own. With
    `as_chat`, text does too, as a user's message, provided that there is a template. Unless
    `add_special_tokens` says otherwise, the tokenizer adds its special tokens only to raw text.
    """
    if _is_token_ids(prompt := plain(prompt)):
        return Encoded(None, prompt)
    if isinstance(prompt, Mapping) and prompt.get("multi_modal_data"):
        raise InputError("specjax takes only text, without images or audio. Remove multi_modal_data.")
    if isinstance(prompt, Mapping) and prompt.get("prompt_embeds") is not None:
        raise InputError("specjax does not support prompt_embeds. Give text or token ids.", "prompt_embeds")
    if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
        return Encoded(prompt.get("prompt"), prompt["prompt_token_ids"])
    if isinstance(prompt, Chat):
        prompt, tools = prompt.messages, Tools.parse(prompt.tools)
    if isinstance(prompt, Mapping) and "prompt" in prompt:
        prompt = prompt["prompt"]
    if not isinstance(prompt, str) and not is_conversation(prompt):
        raise InputError(
            f'A prompt is text, a list of messages or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}.'
        )
    if not prompt:
        raise InputError("The prompt is empty. Give some text.")
    if tokenizer is None:
        raise InputError('This model has no tokenizer. Give the prompt as {"prompt_token_ids": [...]}.')
    if isinstance(prompt, str):
        if not (as_chat and (template or tokenizer.has_chat_template)):
            return Encoded(prompt, tokenizer.encode(prompt, add_special_tokens is not False))
        prompt = [{"role": "user", "content": prompt}]
    declared = {"tools": tools.declared} if tools else {}
    text = tokenizer.render_chat(prompt, {**(template_options or {}), **declared}, template)
    return Encoded(text, tokenizer.encode(text, bool(add_special_tokens)))
