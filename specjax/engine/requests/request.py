"""The host's record of a request and its samples: what each sample has produced, and where it ends."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from llguidance import LLMatcher

from specjax.checkpoint import Tokenizer
from specjax.config import SamplingParams
from specjax.engine.requests.banned import BannedTokens
from specjax.engine.requests.detokenizer import Detokenizer
from specjax.engine.requests.thinking_budget import ThinkingBudget
from specjax.errors import GrammarError
from specjax.outputs import (
    Completion,
    Delta,
    FinishReason,
    Logprob,
    Logprobs,
    RequestOutput,
    SpeculationStats,
)
from specjax.replies.parser import ParsedReply, ParserConfig
from specjax_kernels import TopLogprobs


@dataclass(eq=False)
class Request:
    """A checked prompt with its settings, and one `Sample` for each of the `n` outputs that it asks for."""

    prompt: list[int]
    params: SamplingParams
    max_length: int  # The most tokens of prompt and output together.
    max_drafts: int  # The most drafts in a round, which is at most the engine's limit.
    stop_ids: frozenset[int]
    tokenizer: Tokenizer | None
    on_delta: Callable[[Delta], None] | None
    samples: list[Sample] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    num_cached_tokens: int = 0
    matcher: LLMatcher | None = None  # The grammar in its start state. Each sample works on a copy.
    parser_config: ParserConfig | None = None  # How to find thinking and tool calls, if a reply can have any.
    banned: BannedTokens | None = None
    thinking_budget: ThinkingBudget | None = None  # As it is before the first token.
    salt: bytes = b""  # The digest of `cache_salt`. Only requests with the same one share pages or lookups.
    priority: int = 0  # A request with a lower number is served first.
    prompt_text: str | None = None
    grammar_overrun: float = 0.0  # The seconds that the grammar has taken beyond its allowance.

    @property
    def finished(self) -> bool:
        return all(sample.completion for sample in self.samples)

    def check(self) -> None:
        """Raise the error that ended a sample, if there is one.

        A failed grammar is the caller's mistake and not the engine's, so it only aborts its sample.
        """
        for sample in self.samples:
            if sample.error and not isinstance(sample.error, GrammarError):
                raise sample.error

    def result(self) -> RequestOutput:
        scored = None if self.params.prompt_logprobs is None else self.prompt_logprobs
        outputs = [sample.completion for sample in self.samples if sample.completion]
        return RequestOutput(self.prompt_text, self.prompt, scored, outputs, self.num_cached_tokens)

    def read_logprobs(self, scores: TopLogprobs, first: int, count: int, top: int) -> list[Logprobs]:
        """Convert `count` rows of the device's scores, from row `first`, with `top` alternatives each."""
        positions = []
        arrays = (array[first : first + count].tolist() for array in scores)
        for ids, values, rank in zip(*arrays, strict=True):
            options: Logprobs = {}
            for column, token in enumerate(ids[: top + 1]):
                text = self.tokenizer.decode([token]) if self.tokenizer else None
                options.setdefault(token, Logprob(values[column], column or rank, text))
            positions.append(options)
        return positions


class Sample:
    """One of a request's `n` outputs."""

    def __init__(self, request: Request, index: int, seed: int, max_drafts: int) -> None:
        self.request, self.index = request, index
        self.key = np.random.SeedSequence(seed % 2**64, spawn_key=[index]).generate_state(2)
        self.tokens = list(request.prompt)  # The prompt, then the output.
        self.completion: Completion | None = None
        self.error: Exception | None = None
        self.digests: list[bytes] = []  # The hash of each full page of `tokens`, for the prefix cache.
        self.first_scheduled: float | None = None  # When it first ran, on the clock of `time.monotonic`.
        self.thinking_budget = request.thinking_budget  # It becomes None when the thinking is over.
        self._text = Detokenizer(request.tokenizer, request.params, request.prompt)
        self._parser = request.parser_config and request.parser_config.new_parser()
        self._logprobs: list[Logprobs] | None = None if request.params.logprobs is None else []
        self._drafts, self._draft_tokens, self._accepted = 0, 0, [0] * max_drafts

    @property
    def owes_prompt_logprobs(self) -> bool:
        """Whether this sample has prompt tokens left to score. Only a request's first sample scores them."""
        request = self.request
        asked = self.index == 0 and request.params.prompt_logprobs is not None
        return asked and len(request.prompt_logprobs) < len(request.prompt)

    def needs_masks(self, ahead: int) -> bool:
        """Whether the host has to mask one of the rows from the next token to `ahead` tokens beyond it."""
        request, budget = self.request, self.thinking_budget
        always = request.matcher or (request.banned and request.banned.context)
        return bool(always or (budget and budget.left <= ahead))

    def extend(
        self, tokens: list[int], verified: int, accepted: int, logprobs: list[Logprobs] | None
    ) -> None:
        """Append a round's tokens one by one, as plain decoding would, and drop any after the output ends.

        The round checked `verified` drafts, and the first `accepted` of `tokens` are accepted drafts.
        """
        request, params, start = self.request, self.request.params, len(self.tokens)
        self._drafts += verified > 0
        self._draft_tokens += verified
        for position in range(accepted):
            self._accepted[position] += 1

        reason: FinishReason | None = None
        cause: str | int | None = None
        for position, token in enumerate(tokens):
            self.tokens.append(token)
            self.thinking_budget = self.thinking_budget and self.thinking_budget.after(token)
            drafted = position < accepted
            may_stop = len(self.tokens) - len(request.prompt) > params.min_tokens
            if token in request.stop_ids:
                if params.include_stop_str_in_output:
                    self._text.add(token, drafted, may_stop=False)
                reason, cause = "stop", token if token in params.stop_token_ids else None
            elif (cause := self._text.add(token, drafted, may_stop)) or self._read(token):
                reason = "stop"
            elif len(self.tokens) == request.max_length:
                reason = "length"
            if reason:
                break
        new = self.tokens[start:]
        self._emit(new, None if logprobs is None else logprobs[: len(new)], reason, cause)

    def abort(self, error: Exception | None = None) -> None:
        """End the sample early, and release the text that it has held back."""
        self.error = error
        self._emit([], None if self._logprobs is None else [], "abort", None)

    def fail(self, error: Exception) -> None:
        """Abort the sample without running its detokeniser or its reply parser, as either may have failed."""
        self.error = error
        if self._logprobs is not None:
            del self.tokens[len(self.request.prompt) + len(self._logprobs) :]
        self._complete(self.tokens[len(self.request.prompt) :], "abort", None)
        if self.request.on_delta:
            with suppress(Exception):
                self.request.on_delta(Delta(self.index, "", [], None, [], self.completion))

    def _complete(self, output: list[int], reason: FinishReason, cause: str | int | None) -> None:
        whole = self._parser.whole if self._parser else ParsedReply(content=self._text.text)
        stats = SpeculationStats(self._drafts, self._draft_tokens, tuple(self._accepted))
        self.completion = Completion(
            self.index,
            self._text.text,
            output,
            reason,
            cause,
            self._logprobs,
            stats,
            reasoning=whole.reasoning,
            content=whole.content,
            tool_calls=whole.tool_calls,
            error=str(self.error) if self.error else None,
        )

    def _read(self, token: int) -> bool:
        """Feed a token to the reply parser. Return whether the reply has made its one allowed tool call."""
        if not self._parser:
            return False
        if marker := self._parser.parser_config.markers.get(token):
            self._text.mark(marker)
        self._parser.feed(self._text.read_marked(final=False))
        return self._parser.should_stop

    def _emit(
        self,
        tokens: list[int],
        logprobs: list[Logprobs] | None,
        reason: FinishReason | None,
        cause: str | int | None,
    ) -> None:
        """Send the caller a delta with these tokens, and complete the sample if `reason` is set."""
        if self._logprobs is not None and logprobs:
            self._logprobs += logprobs
        text, spans = self._text.release(final=reason is not None)
        if self._parser and reason:
            self._parser.feed(self._text.read_marked(final=True))
            self._parser.finish(complete=reason == "stop")
        new = self._parser.release() if self._parser else ParsedReply(content=text)
        if reason:
            self._complete(self.tokens[len(self.request.prompt) :], reason, cause)
        if self.request.on_delta:
            self.request.on_delta(
                Delta(self.index, text, tokens, logprobs, spans, self.completion, **vars(new))
            )
