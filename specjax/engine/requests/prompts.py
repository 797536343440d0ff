"""The forms that a prompt may take, and their token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specjax.checkpoint import Tokenizer
from specjax.errors import InputError
from specjax.replies.tools import Chat, Tools


class Encoded(NamedTuple):
    text: str | None
    token_ids: Sequence[int]


def is_conversation(value: Any) -> bool:
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        return False
    return isinstance(value[0], Mapping) and not {"prompt", "prompt_token_ids"} & set(value[0])


def is_batch(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes) and not is_conversation(value)


def encode_prompt(
    tokenizer: Tokenizer | None,
    prompt: Any,
    template_options: Mapping[str, Any] | None = None,
    *,
    as_chat: bool = False,
    tools: Tools | None = None,
) -> Encoded:
    """Messages go through the chat template. So does text with `as_chat`, if there is a template."""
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
