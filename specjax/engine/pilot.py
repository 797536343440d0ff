"""Who decides how much each round drafts and verifies. This one does as the settings say."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from specjax.decoding.plan import blank_steering
from specjax.decoding.steering import Steering
from specjax.engine.loading import Parts
from specjax.engine.scheduler import Schedule, Seat
from specjax.engine.timing import Timing


class Outcome(NamedTuple):
    """A round, for one seat that gained tokens."""

    seat: Seat
    tokens: list[int]
    verified: int
    accepted: int
    drafts: list[int]  # With those that were not verified, and padding.
    grades: list[int]  # Both are empty after a plain round.


class Drafting(NamedTuple):
    """A pilot's decision for a round."""

    depths: dict[int, int]  # By slot: the drafts that the drafter may make for the next round.
    looks_up: bool  # Whether a lookup may draft instead.
    steering: Steering | None = None


class Pilot:
    def __init__(self, parts: Parts) -> None:
        self.layout, config = parts.layout, parts.config.speculative_config
        ranges = (config and config.num_speculative_tokens_per_batch_size) or [(1, 1, parts.layout.depth)]
        self._starts, _, self._depths = zip(*ranges, strict=True)

    @property
    def wants_timing(self) -> bool:
        return False

    def allot(self, decoding: list[Seat]) -> int:
        """The rows of the next pass that are kept for drafts."""
        return sum(seat.drafts for seat in decoding)

    def steer(self, schedule: Schedule, load: int) -> Drafting | None:
        """None stands for a plain round. `load` is the requests that have a slot or are about to."""
        self.set_limits(schedule)
        return Drafting(self.most_drafts(schedule), looks_up=True)

    def set_limits(self, schedule: Schedule) -> None:
        depth = self._depths[bisect.bisect(self._starts, len(schedule.turns)) - 1]
        for seat, _, _ in schedule.turns:
            seat.drafts = min(depth, seat.depth)

    def most_drafts(self, schedule: Schedule) -> dict[int, int]:
        return {seat.slot: min(seat.drafts, self.layout.reach) for seat, _, _ in schedule.turns}

    def learn(self, outcomes: list[Outcome]) -> None:
        pass

    def timed(self, timing: Timing) -> None:
        pass

    def rest(self) -> None:
        """The engine has nothing more to do."""


class PlainPilot(Pilot):
    """Stands in for automatic N for some rounds after that has failed. It neither drafts nor verifies."""

    rounds_left = 1000

    def allot(self, decoding: list[Seat]) -> int:
        return 0

    def steer(self, schedule: Schedule, load: int) -> Drafting | None:
        self.rounds_left -= 1
        for seat, _, _ in schedule.turns:
            seat.drafts = 0
        is_plain = not schedule.prompt_rows and all(
            gain == 1 and not seat.guide for seat, _, gain in schedule.turns
        )
        return (
            None if is_plain and self.layout.automatic else Drafting({}, False, blank_steering(self.layout))
        )
