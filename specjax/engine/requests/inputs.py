"""Checking a request against the loaded model before it runs. Any thread may do this."""

from __future__ import annotations

import hashlib
import operator
import random
from collections.abc import Callable, Iterable
from numbers import Integral

from specjax.config import SamplingParams
from specjax.engine.requests.banned import BannedTokens, encode_bad_words
from specjax.engine.requests.request import Request, Sample
from specjax.engine.requests.thinking_budget import start_budget
from specjax.engine.startup.loading import LoadedModel
from specjax.errors import InputError, PromptTooLong
from specjax.outputs import Delta
from specjax.replies.reply_formats import ReplyFormats
from specjax.replies.tools import Tools

_MAX_SALT_LENGTH = 1024


class InputProcessor:
    """Turns token ids and sampling parameters into a `Request` that the engine can run safely."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded, self.layout = loaded, loaded.layout
        self._seeds = random.Random(loaded.config.seed)
        self.reply_formats: ReplyFormats | None = None
        self.eos_ids = loaded.eos_token_ids
        if loaded.tokenizer:
            self.reply_formats = ReplyFormats(
                loaded.config, loaded.tokenizer, self.layout.vocab_size, loaded.eos_token_ids
            )
            self.eos_ids = self.reply_formats.eos_ids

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
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > (most := self.loaded.config.max_logprobs):
                raise InputError(f"{name} may be at most {most}. Lower it, or raise max_logprobs.", name)
        self.token_ids("logit_bias", params.logit_bias)
        stop_ids = frozenset(self.token_ids("stop_token_ids", params.stop_token_ids))
        if tools and not params.detokenize:
            raise InputError(
                "Tool calls are read from the text, so tools need detokenize=True.", "detokenize"
            )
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
            stop_ids |= self.eos_ids
        max_length = min(len(tokens) + (params.max_tokens or max_len), max_len)
        cap = params.max_speculative_tokens
        max_drafts = self.layout.max_drafts if cap is None else min(cap, self.layout.max_drafts)
        tokenizer = self.loaded.tokenizer
        request = Request(
            tokens,
            params,
            max_length,
            max_drafts,
            stop_ids,
            tokenizer if params.detokenize else None,
            on_delta,
            matcher=matcher,
            parser_config=parser_config if params.detokenize else None,
            banned=self._banned_tokens(params, stop_ids),
            salt=_digest_salt(cache_salt),
            priority=self._checked_priority(priority),
        )
        if (budget := params.thinking_token_budget) is not None and tokenizer and parser_config:
            request.thinking_budget = start_budget(tokenizer, parser_config, tokens, budget)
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

    def _banned_tokens(self, params: SamplingParams, stop_ids: frozenset[int]) -> BannedTokens | None:
        allowed, tokenizer, words = params.allowed_token_ids, self.loaded.tokenizer, []
        if allowed is None and not params.bad_words:
            return None
        if allowed is not None:
            allowed = self.token_ids("allowed_token_ids", allowed)
        if params.bad_words:
            if tokenizer is None:
                raise InputError("bad_words needs a tokenizer, and this model has none.", "bad_words")
            # A tokenizer may have added tokens for which the model has no logits.
            vocab_size = self.layout.vocab_size
            words = [word for word in encode_bad_words(tokenizer, params.bad_words) if max(word) < vocab_size]
        banned = BannedTokens(self.layout.vocab_size, allowed, words)
        at_first = banned.always.copy()
        at_first[list(stop_ids) if params.min_tokens else []] = True
        if at_first.all():
            raise InputError(
                "allowed_token_ids leaves no token to begin with, as bad_words or min_tokens bans each "
                "of them. Allow more tokens.",
                "allowed_token_ids",
            )
        return banned

    def _checked_priority(self, priority: int) -> int:
        if not isinstance(priority, Integral) or not -(2**63) <= int(priority) < 2**63:
            raise InputError(f"priority must be a 64-bit whole number, not {priority!r:.40}.", "priority")
        if priority and self.loaded.config.scheduling_policy != "priority":
            raise InputError(
                'priority needs scheduling_policy="priority" (--scheduling-policy priority). Set that, or '
                "leave priority at 0.",
                "priority",
            )
        return int(priority)


def _digest_salt(salt: str | None) -> bytes:
    """Hash a cache salt. The hash function is not that of the pages, so no salt can pose as a prefix."""
    if not isinstance(salt, str | None) or len(salt or "") > _MAX_SALT_LENGTH:
        raise InputError(f"cache_salt must be text of at most {_MAX_SALT_LENGTH} characters.", "cache_salt")
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest() if salt else b""
