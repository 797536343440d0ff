"""How the engine asks for the number of drafts in a round, and the answer when the settings fix it."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from specjax.decoding.budget import DraftBudget
from specjax.engine.scheduler import Schedule, Slot
from specjax.engine.startup.loading import LoadedModel
from specjax.engine.timing import Timing


class Decision(NamedTuple):
    """How much a round drafts for the next one. A slot that is left out of a dict gets no drafts."""

    max_drafts: dict[Slot, int]  # From any source: the drafter, the lookup or a grammar.
    max_drafter_drafts: dict[Slot, int]
    looks_up: bool = False  # Whether the lookup runs, if the engine has one.
    budget: DraftBudget | None = None  # Which of the waiting drafts to verify, with adaptive verification.
    timed: bool = False  # Whether to time the round, for which the host has to wait.

    def is_plain(self, schedule: Schedule) -> bool:
        """Return whether the round only decodes: it has no prompt or grammar, and no drafts in or out."""
        has_work = any(max_gain > 1 or slot.guide for slot, _, max_gain in schedule.entries)
        return not (has_work or schedule.prompt_rows or any(self.max_drafts.values()))


class Outcome(NamedTuple):
    """What a round produced for one slot."""

    slot: Slot
    tokens: list[int]
    verified: int
    accepted: int
    drafts: list[int]  # This includes the drafts that were not verified, and padding.
    grades: list[int]  # One for each entry of `drafts`. Both lists are empty after a plain round.


class DraftLength:
    """Drafts and verifies as many tokens as the settings say. Subclasses choose for themselves."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.layout, config = loaded.layout, loaded.config.speculative_config
        ranges = (config and config.num_speculative_tokens_per_batch_size) or [(1, 1, self.layout.max_drafts)]
        self._batch_sizes, _, self._num_drafts = zip(*ranges, strict=True)

    def draft_rows(self) -> int:
        """Return the most rows of the next pass that the scheduler should keep for drafts."""
        return self.layout.max_logit_rows

    def decide(self, schedule: Schedule, load: int) -> Decision:
        """Decide for a scheduled round. `load` counts the requests that have a slot or are about to."""
        most = self._num_drafts[bisect.bisect(self._batch_sizes, len(schedule.entries)) - 1]
        drafts = {slot: min(most, slot.max_drafts) for slot, _, _ in schedule.entries}
        own = {slot: min(count, self.layout.max_drafter_drafts) for slot, count in drafts.items()}
        return Decision(drafts, own, looks_up=True)

    def learn(self, outcomes: list[Outcome]) -> None:
        """Take in what a round accepted."""

    def learn_timing(self, timing: Timing) -> None:
        """Take in how long a round took."""

    def forget_acceptance(self) -> None:
        """Take in that the drafter has new weights."""

    def save(self) -> None:
        """Store what is worth keeping for a later engine. It is called when no request is left."""


class NoDrafts(DraftLength):
    """Takes the place of automatic N for `rounds_left` rounds after an error in it."""

    rounds_left = 1000

    def draft_rows(self) -> int:
        return 0

    def decide(self, schedule: Schedule, load: int) -> Decision:
        self.rounds_left -= 1
        return Decision({}, {})
