"""The way from a prompt, as a program gives it to `LLM`, to a request for the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from specjax.config import SamplingParams
from specjax.engine.engine import Engine
from specjax.engine.requests.prompts import encode_prompt
from specjax.engine.requests.request import Request
from specjax.inputs import Tokenization, truncate
from specjax.outputs import Delta
from specjax.replies.tools import Tools


@dataclass(frozen=True)
class CallOptions:
    """The arguments that hold for all the prompts of one call."""

    tools: Tools | None = None
    template_options: Mapping[str, Any] | None = None
    template: str | None = None  # Jinja source that stands in for the model's chat template.
    tokenization: Tokenization = field(default_factory=Tokenization)
    as_chat: bool = False  # Whether text is a user's message.

    def prepare(
        self,
        engine: Engine,
        prompt: Any,
        params: SamplingParams,
        priority: int | None,
        on_delta: Callable[[Delta], None] | None = None,
    ) -> Request:
        """Tokenize and check one prompt, and return its request without starting it."""
        text, ids = encode_prompt(
            engine.loaded.tokenizer,
            prompt,
            self.template_options,
            as_chat=self.as_chat,
            tools=self.tools,
            template=self.template,
            add_special_tokens=self.tokenization.add_special_tokens,
        )
        count, side = self.tokenization.truncate_prompt_tokens, self.tokenization.truncation_side
        ids = truncate(engine.inputs.token_ids("prompt", ids), count, side, engine.layout.max_len)
        salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
        request = engine.prepare(ids, params, on_delta, self.tools, cache_salt=salt, priority=priority or 0)
        request.prompt_text = text
        return request
