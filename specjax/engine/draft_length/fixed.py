"""Who decides how much each round drafts and verifies. This one does as the settings say."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from specjax.decoding.budget import DraftBudget
from specjax.decoding.plan import blank_budget
from specjax.engine.scheduler import Schedule, Slot
from specjax.engine.startup.loading import LoadedModel
from specjax.engine.timing import Timing


class Outcome(NamedTuple):
    """A round, for one seat that gained tokens."""

    slot: Slot
    tokens: list[int]
    verified: int
    accepted: int
    drafts: list[int]  # With those that were not verified, and padding.
    grades: list[int]  # Both are empty after a plain round.


class Drafting(NamedTuple):
    """A pilot's decision for a round."""

    depths: dict[int, int]  # By slot: the drafts that the drafter may make for the next round.
    looks_up: bool  # Whether a lookup may draft instead.
    draft_budget: DraftBudget | None = None


class Pilot:
    def __init__(self, loaded: LoadedModel) -> None:
        self.layout, config = loaded.layout, loaded.config.speculative_config
        ranges = (config and config.num_speculative_tokens_per_batch_size) or [
            (1, 1, loaded.layout.max_drafts)
        ]
        self._starts, _, self._depths = zip(*ranges, strict=True)

    @property
    def wants_timing(self) -> bool:
        return False

    def allot(self, decoding: list[Slot]) -> int:
        """The rows of the next pass that are kept for drafts."""
        return sum(slot.drafts for slot in decoding)

    def steer(self, schedule: Schedule, load: int) -> Drafting | None:
        """None stands for a plain round. `load` is the requests that have a slot or are about to."""
        self.set_limits(schedule)
        return Drafting(self.most_drafts(schedule), looks_up=True)

    def set_limits(self, schedule: Schedule) -> None:
        max_drafts = self._depths[bisect.bisect(self._starts, len(schedule.entries)) - 1]
        for slot, _, _ in schedule.entries:
            slot.drafts = min(max_drafts, slot.max_drafts)

    def most_drafts(self, schedule: Schedule) -> dict[int, int]:
        return {
            slot.index: min(slot.drafts, self.layout.max_drafter_drafts) for slot, _, _ in schedule.entries
        }

    def learn(self, outcomes: list[Outcome]) -> None:
        pass

    def timed(self, timing: Timing) -> None:
        pass

    def rest(self) -> None:
        """The engine has nothing more to do."""


class PlainPilot(Pilot):
    """Stands in for automatic N for some rounds after that has failed. It neither drafts nor verifies."""

    rounds_left = 1000

    def allot(self, decoding: list[Slot]) -> int:
        return 0

    def steer(self, schedule: Schedule, load: int) -> Drafting | None:
        self.rounds_left -= 1
        for slot, _, _ in schedule.entries:
            slot.drafts = 0
        is_plain = not schedule.prompt_rows and all(
            max_gain == 1 and not slot.guide for slot, _, max_gain in schedule.entries
        )
        return (
            None
            if is_plain and self.layout.policy.automatic
            else Drafting({}, False, blank_budget(self.layout))
        )
