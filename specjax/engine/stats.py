"""An engine's running counts, and a warning for a drafter that is almost never right."""

from __future__ import annotations

import bisect
import logging
from dataclasses import dataclass, field

from specjax.outputs import SpeculationStats

log = logging.getLogger("specjax")

# Acceptance is also counted by the length of the context, as drafters lose it beyond the lengths that they
# were trained on. These are the shortest lengths of each range.
CONTEXT_RANGES = (0, *(2**power for power in range(9, 19)))


@dataclass
class Totals:
    """What an engine has done since it started. The engine's thread counts, and any thread may read."""

    verified_per_pos: list[int]
    accepted_per_pos: list[int]
    prompt_tokens: int = 0
    cached_tokens: int = 0  # The prompt tokens that the prefix cache supplied.
    drafts_by_context: list[int] = field(default_factory=lambda: [0] * len(CONTEXT_RANGES))
    accepted_by_context: list[int] = field(default_factory=lambda: [0] * len(CONTEXT_RANGES))

    @classmethod
    def zero(cls, max_drafts: int) -> Totals:
        return cls([0] * max_drafts, [0] * max_drafts)

    @property
    def speculation(self) -> SpeculationStats:
        verified = self.verified_per_pos
        return SpeculationStats(max(verified, default=0), sum(verified), tuple(self.accepted_per_pos))

    def count_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached

    def count_draft(self, verified: int, accepted: int, context: int) -> None:
        index = bisect.bisect(CONTEXT_RANGES, context) - 1
        self.drafts_by_context[index] += verified > 0
        self.accepted_by_context[index] += accepted
        for position in range(verified):
            self.verified_per_pos[position] += 1
            self.accepted_per_pos[position] += position < accepted


# After 32 drafts, fewer than 2 hits are too few, and likewise after 100. Under automatic N a useless drafter
# would seldom get to 100.
_FLOORS = {32: 2, 100: 3}


class AcceptanceWatch:
    """Warns, at most once, if hardly any of an engine's first drafts are accepted.

    The text stays exact with a wrong drafter, so nothing else would show the mistake.
    """

    def __init__(self, drafter: str) -> None:
        self._drafter, self._drafts, self._hits, self._has_spoken = drafter, 0, 0, False

    @property
    def undecided(self) -> bool:
        """Whether a few more drafts would tell a broken drafter from one that does not pay just now."""
        drafts, hits = min(_FLOORS.items())
        return 0 < self._drafts < drafts and self._hits < hits

    def count(self, hit: bool) -> None:
        self._drafts += 1
        self._hits += hit
        if self._hits < _FLOORS.get(self._drafts, 0) and not self._has_spoken:
            self._has_spoken = True
            log.warning(
                "Only %d of the first %d drafts of %s had a token accepted, so drafting gains nothing. "
                "Check that the drafter was made for this very target and revision (not its base or a "
                "fine-tune), that prompts use the chat template and thinking mode of its training, and that "
                "its config has the right layer ids and mask token.",
                self._hits,
                self._drafts,
                self._drafter,
            )
