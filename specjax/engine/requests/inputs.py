"""Checking a request against the loaded model before it runs. Any thread may do this."""

from __future__ import annotations

import operator
import random
from collections.abc import Callable, Iterable

from specjax.config import SamplingParams
from specjax.engine.requests.request import Request, Sample
from specjax.engine.startup.loading import LoadedModel
from specjax.errors import InputError, PromptTooLong
from specjax.outputs import Delta
from specjax.replies.reply_formats import ReplyFormats
from specjax.replies.tools import Tools


class InputProcessor:
    """Turns token ids and sampling parameters into a `Request` that the engine can run safely."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded, self.layout = loaded, loaded.layout
        self._seeds = random.Random(loaded.config.seed)
        self.reply_formats: ReplyFormats | None = None
        if loaded.tokenizer:
            self.reply_formats = ReplyFormats(
                loaded.config, loaded.tokenizer, self.layout.vocab_size, loaded.eos_token_ids
            )

    def prepare(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        on_delta: Callable[[Delta], None] | None = None,
        tools: Tools | None = None,
        may_think: bool = True,
        *,
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> Request:
        """Check and build a request, without starting it.

        The checks must happen here, because the device would silently clamp a bad token id or length.
        """
        tokens, max_len = self.token_ids("prompt", prompt), self.layout.max_len
        self.check_length(len(tokens))
        if params.stop and self.loaded.tokenizer is None:
            raise InputError(
                "Stop strings need a tokenizer, and this model has none. Use stop_token_ids.", "stop"
            )
        self.token_ids("logit_bias", params.logit_bias)
        stop_ids = frozenset(self.token_ids("stop_token_ids", params.stop_token_ids))
        if (tools or params.structured_outputs) and not self.reply_formats:
            name = "tools" if tools else "structured_outputs"
            raise InputError(f"{name} needs a tokenizer, and this model has none. Remove it.", name)
        matcher, parser_config = (
            self.reply_formats.plan(tokens, params, tools, may_think) if self.reply_formats else (None, None)
        )
        if matcher and params.min_tokens:
            raise InputError(
                "min_tokens cannot hold with a grammar, which decides where the reply ends. Remove it.",
                "min_tokens",
            )
        if not params.ignore_eos or matcher:
            stop_ids |= self.loaded.eos_token_ids
        max_length = min(len(tokens) + (params.max_tokens or max_len), max_len)
        cap = params.max_speculative_tokens
        max_drafts = self.layout.max_drafts if cap is None else min(cap, self.layout.max_drafts)
        request = Request(tokens, params, max_length, max_drafts, stop_ids, self.loaded.tokenizer, on_delta)
        request.matcher, request.parser_config = matcher, parser_config
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        request.samples = [Sample(request, index, seed, self.layout.max_drafts) for index in range(params.n)]
        return request

    def check_length(self, length: int) -> None:
        """Refuse a prompt that is empty, or that leaves no room for output."""
        if not length:
            raise InputError("The prompt is empty. Give at least one token.", "prompt")
        if length >= (max_len := self.layout.max_len):
            raise PromptTooLong.of(f"{length} tokens", max_len)

    def token_ids(self, field: str, values: Iterable[int]) -> list[int]:
        """Return `values` as a list of ids in the vocabulary, or raise an error that names `field`."""
        name = "The prompt" if field == "prompt" else field
        try:
            tokens = [operator.index(value) for value in values]
        except TypeError:
            raise InputError(f"{name} must be a flat list of whole numbers, as token ids.", field) from None
        vocab = self.layout.vocab_size
        if (bad := next((token for token in tokens if not 0 <= token < vocab), None)) is not None:
            raise InputError(
                f"{name} has the token id {bad}, but this model's ids run from 0 to {vocab - 1}.", field
            )
        return tokens
