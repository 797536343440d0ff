"""Applying a request's grammar to the next block of one of its samples.

A block is the sample's last token and the drafts after it, and the target scores one row for each. The
grammar is walked along the block. That gives a mask of the allowed tokens for each row, and cuts the drafts
at the first one that the grammar forbids. Where the grammar allows only one text, that text becomes the
drafts.
"""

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

# Grammars run on the engine's thread, so a slow one delays every request. These limits are in seconds of CPU
# time. For scale, one mask of a JSON schema takes about 1 ms.
_LOOK_AHEAD_SECONDS = 0.02  # A walk that has taken this long adds no further draft.
_ROUND_SECONDS = 0.05  # The allowance of a request in each round, which its samples share.
_SAMPLE_SECONDS = 0.005  # The least allowance of one sample in each round.
_MAX_OVERRUN_SECONDS = 1.0  # A request fails once it has fallen this far behind its allowance.


class Guide:
    """The state of one sample's grammar, which is kept in step with the sample's tokens."""

    def __init__(self, layout: Layout, sample: Sample) -> None:
        self._layout, self._sample, self._looks_ahead = layout, sample, True
        self._matcher: LLMatcher | None = None
        self._length = 0  # How many of the sample's tokens the matcher is past, counting the prompt.
        self._seconds = 0.0  # The CPU time that the current walk has taken.

    def walk(self, drafts: list[int], grades: list[int], max_drafts: int) -> Guidance:
        """Build the next block, with up to `max_drafts` drafts and a mask for each row.

        A draft is a token that the grammar forces, or else the drafter's next one, for as long as the grammar
        allows the drafter's tokens. `grades` has a grade for each of `drafts`, which says how likely it is to
        be accepted.
        """
        request, self._seconds = self._sample.request, 0.0
        block = self._walk(drafts, grades, max_drafts)
        allowance = max(_ROUND_SECONDS / len(request.samples), _SAMPLE_SECONDS)
        request.grammar_overrun = max(request.grammar_overrun + self._seconds - allowance, 0)
        if request.grammar_overrun > _MAX_OVERRUN_SECONDS:
            raise GrammarError(
                f"The request's grammar takes over {1e3 * allowance:.0f} ms a token, which holds up every "
                "other request. Make it less ambiguous, and match runs of text with one terminal."
            )
        return block

    def _walk(self, drafts: list[int], grades: list[int], max_drafts: int) -> Guidance:
        sample, request = self._sample, self._sample.request
        if self._matcher is None:
            assert request.matcher is not None
            self._matcher, self._length = request.matcher.deep_copy(), len(request.prompt)
        matcher = self._matcher
        self._timed(matcher.consume_tokens, sample.tokens[self._length :])
        self._length = len(sample.tokens)
        max_drafts = min(max_drafts, request.max_length - self._length - 1) * self._looks_ahead
        tokens, new_grades, _, _, allowed = cast(Any, Guidance.blank(self._layout))
        count = intact = 0
        while True:
            allowed[count] = np.frombuffer(self._timed(matcher.compute_bitmask), np.uint32, allowed.shape[1])
            if count == max_drafts or matcher.is_stopped() or self._seconds > _LOOK_AHEAD_SECONDS:
                break
            follows_drafter = intact == count < len(drafts)
            if forced := self._timed(matcher.compute_ff_tokens):
                token, new_grades[count] = forced[0], FORCED
            elif follows_drafter:
                token, new_grades[count] = drafts[count], grades[count]
            else:
                break
            tokens[count] = token
            if token in request.stop_ids or not allowed[count, token // 32] >> token % 32 & 1:
                break
            self._timed(matcher.consume_token, token)
            intact += follows_drafter and token == drafts[count]
            count += 1

        if count:
            matcher.rollback(count)
        if not matcher.is_error():
            return cast(Any, Guidance)(tokens, new_grades, np.int32(count), np.int32(intact), allowed)
        if not max_drafts:
            reason = matcher.get_error().partition("\n")[0]
            raise GrammarError(
                f"The request's grammar reached a dead end or a limit ({reason}). Simplify it."
            )
        # A few grammars cannot roll back, and a draft may reach a limit that the real text never would. So
        # the matcher starts over, and this sample goes on without drafts.
        self._looks_ahead, self._matcher = False, None
        return self._walk([], [], 0)

    def _timed(self, call: Callable[..., Result], *args: Any) -> Result:
        start = time.thread_time()
        result = call(*args)
        self._seconds += time.thread_time() - start
        return result
