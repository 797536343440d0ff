"""Walking a sample's grammar along its next block: a mask for each row, and the drafts that it allows."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llguidance import LLMatcher

from specjax.decoding.budget import FORCED
from specjax.decoding.state import Guidance, Layout
from specjax.engine.requests.request import Sample
from specjax.errors import GrammarError

Result = TypeVar("Result")

# Every request waits for every grammar. These are seconds of the CPU; a JSON schema's mask takes about 1 ms.
_LOOK_AHEAD_SECONDS = 0.02  # After which a walk takes no further draft.
_ROUND_SECONDS, _SAMPLE_SECONDS = (
    0.05,
    0.005,
)  # The allowance of a request, or of each sample if that is more.
_MOST_DEBT = 1.0


class Guide:
    def __init__(self, layout: Layout, sample: Sample) -> None:
        self._layout, self._sample, self._looks_ahead = layout, sample, True
        self._matcher: LLMatcher | None = None
        self._length = 0  # Of the text that the matcher has consumed.
        self._seconds = 0.0  # In this walk.

    def walk(self, drafts: list[int], grades: list[int], most: int) -> Guidance:
        """Up to `most` drafts: tokens that the grammar forces, and the drafter's while they fit in."""
        request, self._seconds = self._sample.request, 0.0
        block = self._walk(drafts, grades, most)
        allowance = max(_ROUND_SECONDS / len(request.samples), _SAMPLE_SECONDS)
        request.grammar_debt = max(request.grammar_debt + self._seconds - allowance, 0)
        if request.grammar_debt > _MOST_DEBT:
            raise GrammarError(
                f"The request's grammar takes over {1e3 * allowance:.0f} ms a token, which holds up every "
                "other request. Make it less ambiguous, and match runs of text with one terminal."
            )
        return block

    def _walk(self, drafts: list[int], grades: list[int], most: int) -> Guidance:
        sample, request = self._sample, self._sample.request
        if self._matcher is None:
            assert request.matcher is not None
            self._matcher, self._length = request.matcher.deep_copy(), len(request.prompt)
        matcher = self._matcher
        self._timed(matcher.consume_tokens, sample.tokens[self._length :])
        self._length = len(sample.tokens)
        most = min(most, request.max_length - self._length - 1) * self._looks_ahead
        tokens, marks, _, _, allowed = cast(Any, Guidance.blank(self._layout))
        count = intact = 0
        while True:
            allowed[count] = np.frombuffer(self._timed(matcher.compute_bitmask), np.uint32, allowed.shape[1])
            if count == most or matcher.is_stopped() or self._seconds > _LOOK_AHEAD_SECONDS:
                break
            own = intact == count < len(drafts)
            if forced := self._timed(matcher.compute_ff_tokens):
                token, marks[count] = forced[0], FORCED
            elif own:
                token, marks[count] = drafts[count], grades[count]
            else:
                break
            tokens[count] = token
            if token in request.stop_ids or not allowed[count, token // 32] >> token % 32 & 1:
                break
            self._timed(matcher.consume_token, token)
            intact += own and token == drafts[count]
            count += 1

        if count:
            matcher.rollback(count)
        if not matcher.is_error():
            return cast(Any, Guidance)(tokens, marks, np.int32(count), np.int32(intact), allowed)
        if not most:
            reason = matcher.get_error().partition("\n")[0]
            raise GrammarError(
                f"The request's grammar reached a dead end or a limit ({reason}). Simplify it."
            )
        # A few grammars cannot go back, and a draft may reach a limit that the text never would.
        self._looks_ahead, self._matcher = False, None
        return self._walk([], [], 0)

    def _timed(self, call: Callable[..., Result], *args: Any) -> Result:
        start = time.thread_time()
        result = call(*args)
        self._seconds += time.thread_time() - start
        return result
