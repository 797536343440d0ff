"""Walking a sample's grammar along its next block: a mask for each row, and the drafts that it allows."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from specjax.decoding.state import Guidance, Layout
from specjax.decoding.steering import FORCED
from specjax.engine.request import Sample


class GrammarFailed(Exception):
    """The grammar's engine reached one of its limits on this text."""


class Guide:
    _length: int  # Of the text that the matcher has consumed.

    def __init__(self, layout: Layout, sample: Sample) -> None:
        self._layout, self._sample, self._looks_ahead = layout, sample, True
        self._restart()

    def walk(self, drafts: list[int], grades: list[int], most: int) -> Guidance:
        """Up to `most` drafts: tokens that the grammar forces, and the drafter's while they fit in."""
        sample, matcher = self._sample, self._matcher
        matcher.consume_tokens(sample.tokens[self._length :])
        self._length = len(sample.tokens)
        most = min(most, sample.request.max_length - self._length - 1) * self._looks_ahead
        tokens, marks, _, _, allowed = cast(Any, Guidance.blank(self._layout))
        count = intact = 0
        while True:
            allowed[count] = np.frombuffer(matcher.compute_bitmask(), np.uint32, allowed.shape[1])
            if count == most or matcher.is_stopped():
                break
            own = intact == count < len(drafts)
            if forced := matcher.compute_ff_tokens():
                token, marks[count] = forced[0], FORCED
            elif own:
                token, marks[count] = drafts[count], grades[count]
            else:
                break
            tokens[count] = token
            if token in sample.request.stop_ids or not allowed[count, token // 32] >> token % 32 & 1:
                break
            matcher.consume_token(token)
            intact += own and token == drafts[count]
            count += 1

        if count:
            matcher.rollback(count)
        if not matcher.is_error():
            return cast(Any, Guidance)(tokens, marks, np.int32(count), np.int32(intact), allowed)
        if not count:
            raise GrammarFailed(matcher.get_error().partition("\n")[0])
        # A few grammars cannot go back, and a draft may reach a limit that the text never would.
        self._looks_ahead = False
        self._restart()
        return self.walk([], [], 0)

    def _restart(self) -> None:
        request = self._sample.request
        assert request.matcher is not None
        self._matcher, self._length = request.matcher.deep_copy(), len(request.prompt)
