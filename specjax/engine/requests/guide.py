"""Masking the next block of a sample, for its grammar, its bad words and its thinking budget.

A block is the sample's last token and the drafts after it, and the target scores one row for each. These
rules are walked along the block. That gives a mask of the allowed tokens for each row, and cuts the drafts at
the first one that a rule forbids. Where the rules allow only one text, that text becomes the drafts.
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
from specjax.engine.requests.thinking_budget import ThinkingBudget
from specjax.errors import GrammarError

Result = TypeVar("Result")

# Grammars run on the engine's thread, so a slow one delays every request. These limits are in seconds of CPU
# time. For scale, one mask of a JSON schema takes about 1 ms.
_LOOK_AHEAD_SECONDS = 0.02  # A walk that has taken this long adds no further draft.
_ROUND_SECONDS = 0.05  # The allowance of a request in each round, which its samples share.
_SAMPLE_SECONDS = 0.005  # The least allowance of one sample in each round.
_MAX_OVERRUN_SECONDS = 1.0  # A request fails once it has fallen this far behind its allowance.


class Guide:
    """Makes the masks of one sample. It keeps the state of the grammar in step with the sample's tokens."""

    def __init__(self, layout: Layout, sample: Sample) -> None:
        self._layout, self._sample, self._looks_ahead = layout, sample, True
        self._matcher: LLMatcher | None = None
        self._length = 0  # How many of the sample's tokens the matcher is past, counting the prompt.
        self._seconds = 0.0  # The CPU time that the grammar has taken in the current walk.
        # The row of a mask before any rule that depends on the text.
        banned = sample.request.banned
        self._all = _pack(np.ones(layout.vocab_size, bool))
        self._not_banned = _pack(~banned.always) if banned else self._all

    def walk(self, drafts: list[int], grades: list[int], max_drafts: int) -> Guidance:
        """Build the next block, with up to `max_drafts` drafts and a mask for each row.

        A draft is a token that a rule forces, or else the drafter's next one, for as long as the rules allow
        the drafter's tokens. `grades` has a grade for each of `drafts`, which says how likely it is to be
        accepted.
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
        sample, request, matcher = self._sample, self._sample.request, self._catch_up()
        max_drafts = min(max_drafts, request.max_length - len(sample.tokens) - 1) * self._looks_ahead
        tokens, new_grades, _, _, allowed, _ = cast(Any, Guidance.blank(self._layout))
        budget, count, intact = sample.thinking_budget, 0, 0
        while True:
            closer = self._fill_mask(allowed[count], tokens[:count].tolist(), budget)
            if (
                count == max_drafts
                or (matcher and matcher.is_stopped())
                or self._seconds > _LOOK_AHEAD_SECONDS
            ):
                break
            follows_drafter = intact == count < len(drafts)
            if forced := closer or (matcher and self._timed(matcher.compute_ff_tokens)):
                token, new_grades[count] = forced[0], FORCED
            elif follows_drafter:
                token, new_grades[count] = drafts[count], grades[count]
            else:
                break
            tokens[count] = token
            if token in request.stop_ids or not _has(allowed[count], token):
                break
            if matcher:
                self._timed(matcher.consume_token, token)
            budget = budget and budget.after(token)
            intact += follows_drafter and token == drafts[count]
            count += 1

        if matcher and count:
            matcher.rollback(count)
        if not (matcher and matcher.is_error()) and allowed[count].any():
            active = np.bool_(sample.needs_masks(request.max_length))
            return cast(Any, Guidance)(tokens, new_grades, np.int32(count), np.int32(intact), allowed, active)
        if not max_drafts:
            raise GrammarError(self._describe_dead_end())
        # A few grammars cannot roll back, and a draft may reach a limit or a dead end that the real text
        # never would. So the matcher starts over, and this sample goes on without drafts.
        self._looks_ahead, self._matcher = False, None
        return self._walk([], [], 0)

    def _catch_up(self) -> LLMatcher | None:
        """Return the matcher in the state after the sample's tokens, or None if there is no grammar."""
        sample, request = self._sample, self._sample.request
        if request.matcher is None:
            return None
        if self._matcher is None:
            self._matcher, self._length = request.matcher.deep_copy(), len(request.prompt)
        self._timed(self._matcher.consume_tokens, sample.tokens[self._length :])
        self._length = len(sample.tokens)
        return self._matcher

    def _fill_mask(self, mask: np.ndarray, drafts: list[int], budget: ThinkingBudget | None) -> list[int]:
        """Write the mask of the row after `drafts`. Return the token that the budget forces there, if any.

        The end of the thinking and the end of a grammar go before the banned tokens. The grammar goes before
        the budget, so the thinking ends where the grammar first allows that, as after a whole character.
        """
        sample, request, matcher = self._sample, self._sample.request, self._matcher
        mask[:] = (
            np.frombuffer(self._timed(matcher.compute_bitmask), np.uint32, len(mask))
            if matcher
            else self._all
        )
        if budget and (token := budget.forced_token) is not None and _has(mask, token):
            mask[:] = 0
            mask[token // 32] = 1 << token % 32
            return [token]
        if matcher and matcher.is_stopped():
            return []
        mask &= self._not_banned
        generated = len(sample.tokens) - len(request.prompt)
        # For a row that has a mask, the device leaves min_tokens to the mask.
        banned = list(request.stop_ids) if generated + len(drafts) < request.params.min_tokens else []
        if request.banned:
            ending = sample.tokens[len(sample.tokens) - min(generated, request.banned.context) :]
            banned += request.banned.after(ending + drafts)
        ids = np.array(banned, np.uint32)
        np.bitwise_and.at(mask, ids // 32, ~(1 << ids % 32))
        return []

    def _describe_dead_end(self) -> str:
        if self._matcher and self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            return f"The request's grammar reached a dead end or a limit ({reason}). Simplify it."
        return (
            "The reply reached a point where allowed_token_ids or bad_words bans every token that may "
            "follow. Allow more tokens."
        )

    def _timed(self, call: Callable[..., Result], *args: Any) -> Result:
        start = time.thread_time()
        result = call(*args)
        self._seconds += time.thread_time() - start
        return result


def _pack(flags: np.ndarray) -> np.ndarray:
    """Turn a flag for each token into a row of a mask, which has 32 tokens in each word."""
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view(np.uint32)


def _has(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)
