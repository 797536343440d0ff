"""A checkpoint's tokenizer and chat template."""

from __future__ import annotations

import copy
import functools
import importlib.util
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import pydantic_core

from specjax.checkpoint.harmony import fit_chat, is_harmony
from specjax.checkpoint.messages import Message, TextMessage, as_text, render_all, warn_if_tools_are_hidden
from specjax.checkpoint.source import Checkpoint, read_json
from specjax.checkpoint.tekken import TEKKEN, load_tekken_tokenizer
from specjax.checkpoint.tiktoken import VOCABULARY, load_kimi_tokenizer
from specjax.checkpoint.tokenizer_class import open_tokenizer
from specjax.errors import CheckpointError, InputError

_SENTENCEPIECE = "tokenizer.model"
# The files that can hold a vocabulary, in order of preference, and what builds a tokenizer from their folder.
_READERS: dict[str, Callable[[Path], Any]] = {
    "tokenizer.json": open_tokenizer,
    TEKKEN: load_tekken_tokenizer,
    "vocab.json": open_tokenizer,
    _SENTENCEPIECE: open_tokenizer,
    VOCABULARY: lambda folder: load_kimi_tokenizer(folder, read_json(folder / "tokenizer_config.json")),
}
# The optional packages without which transformers cannot read some of those files.
_PACKAGES = {_SENTENCEPIECE: "sentencepiece", TEKKEN: "mistral_common"}


class Tokenizer:
    """A transformers tokenizer, behind the few operations that specjax needs, with readable errors."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.eos_token_id: int | None = inner.eos_token_id
        self.default_options: Mapping[str, Any] = {}  # The chat template's variables, unless a call has them.
        self._template_advice = "Give it plain text instead of messages."

    @property
    def has_chat_template(self) -> bool:
        return bool(self._inner.chat_template)

    @property
    def chat_template(self) -> str:
        return str(self._inner.chat_template or "")

    def use_chat_template(self, source: str) -> None:
        self._inner.chat_template = source

    def copy_inner(self) -> Any:
        """Return a copy of the transformers tokenizer. Even a call with padding changes such a tokenizer."""
        return copy.deepcopy(self._inner)

    @functools.cached_property
    def longest_token(self) -> int:
        """The characters in the longest token, which shows a text to be too long without encoding it."""
        return max(map(len, self._inner.get_vocab()))

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        """The ids of the control tokens, by their text.

        As in llguidance, these are the special tokens and the added tokens that look like tags.
        """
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
        """Load a checkpoint's tokenizer, or return None if it has none."""
        folder = checkpoint.folder
        if (file := next((name for name in _READERS if (folder / name).exists()), None)) is None:
            return None
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Else it warns if torch is absent.
        try:
            inner = _READERS[file](folder)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            package, cause = _PACKAGES.get(file), f"{error}. Download its files again."
            if package and not importlib.util.find_spec(package):
                cause = (
                    f"it has no tokenizer.json, and its {file} does not load without the package {package}. "
                    f"Run `pip install {package}`, or give a tokenizer (--tokenizer) that has tokenizer.json."
                )
            raise CheckpointError(f"Cannot read the tokenizer of {checkpoint.name}: {cause}") from error
        # A multimodal release may keep its template only in the file of its image processor.
        if not inner.chat_template and (path := folder / "chat_template.json").exists():
            inner.chat_template = read_json(path).get("chat_template")
        tokenizer = cls(inner)
        if file == TEKKEN:
            tokenizer._template_advice = "Install mistral-common, which makes one, or give --chat-template."
        return tokenizer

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

    def describe(self) -> dict[str, Any]:
        """Return the settings as in tokenizer_config.json, without the paths of this machine's files."""
        inner = self._inner
        settings = {
            name: value for name, value in inner.init_kwargs.items() if not name.endswith(("_file", "_path"))
        }
        settings |= {"tokenizer_class": type(inner).__name__, "chat_template": inner.chat_template}
        return pydantic_core.to_jsonable_python(settings, fallback=str, inf_nan_mode="null")

    def to_json(self) -> str:
        """The tokenizer in the format of tokenizer.json, with padding and truncation turned off."""
        self.encode("a")  # transformers fitted them off in its first call.
        return self._inner.backend_tokenizer.to_str()

    def render_chat(
        self, messages: Sequence[Message], options: Mapping[str, Any], template: str | None = None
    ) -> str:
        """Apply the model's chat template, or the Jinja source `template`. `options` are its variables."""
        if not template and not self.has_chat_template:
            raise InputError(f"This model has no chat template. {self._template_advice}")
        conversation = [as_text(message) for message in messages]
        if not any(message["content"] or message.get("tool_calls") for message in conversation):
            raise InputError("The prompt is empty. Give at least one message with some text.")
        options = {**self.default_options, **options}
        for name in options.keys() & self._reserved_options:
            raise InputError(
                f"chat_template_kwargs cannot set {name}, which is no variable of the template. Remove it.",
                "chat_template_kwargs",
            )
        starts_reply = not options.get("continue_final_message")
        options = {"add_generation_prompt": starts_reply, **options, "tokenize": False}
        whose = "The given" if template else "The model's"
        if is_harmony(source := template or self._inner.chat_template):
            conversation, options, template = fit_chat(conversation, options, source)

        def render(fitted: list[TextMessage]) -> str:
            try:  # The template runs in Jinja's sandbox.
                return self._inner.apply_chat_template(fitted, chat_template=template, **options)
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                raise InputError(f"{whose} chat template refused these messages: {error}") from error

        if options.get("tools"):
            warn_if_tools_are_hidden(template or self.chat_template)
        return render_all(conversation, template or self.chat_template, render)

    @functools.cached_property
    def _reserved_options(self) -> set[str]:
        """The arguments of `apply_chat_template` that a request may not set.

        One of them, `chat_template`, would let a request bring its own template to run.
        """
        names = inspect.signature(self._inner.apply_chat_template).parameters.keys()
        return names - {"add_generation_prompt", "continue_final_message", "documents", "tokenize", "tools"}
