"""Turning a prompt into token ids, whether it is given as text, as messages or as ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specjax.checkpoint import Tokenizer
from specjax.errors import InputError
from specjax.replies.tools import Chat, Tools


class Encoded(NamedTuple):
    """A prompt's token ids, and the text that they encode unless the prompt was given as ids."""

    text: str | None
    token_ids: Sequence[int]


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of chat messages."""
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        return False
    return isinstance(value[0], Mapping) and not {"prompt", "prompt_token_ids"} & set(value[0])


def is_batch(value: Any) -> bool:
    """Whether a value is a list of prompts, and not a single prompt."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes) and not is_conversation(value)


def encode_prompt(
    tokenizer: Tokenizer | None,
    prompt: Any,
    template_options: Mapping[str, Any] | None = None,
    *,
    as_chat: bool = False,
    tools: Tools | None = None,
) -> Encoded:
    """Turn one prompt into token ids.

    Messages go through the chat template. With `as_chat`, text does too, as a user's message, provided that
    the model has a template.
    """
    if isinstance(prompt, Mapping) and prompt.get("multi_modal_data"):
        raise InputError("specjax takes only text, without images or audio. Remove multi_modal_data.")
    if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
        return Encoded(None, prompt["prompt_token_ids"])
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
        if not (as_chat and tokenizer.has_chat_template):
            return Encoded(prompt, tokenizer.encode(prompt))
        prompt = [{"role": "user", "content": prompt}]
    declared = {"tools": tools.declared} if tools else {}
    text = tokenizer.render_chat(prompt, {**(template_options or {}), **declared})
    return Encoded(text, tokenizer.encode(text, add_special_tokens=False))
