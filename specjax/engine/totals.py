"""What an engine has done since it started. Its thread counts; any thread may read."""

from __future__ import annotations

from dataclasses import dataclass

from specjax.outputs import SpeculationStats


@dataclass
class Totals:
    verified_per_pos: list[int]
    accepted_per_pos: list[int]
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of the prompt tokens.

    @classmethod
    def zero(cls, depth: int) -> Totals:
        return cls([0] * depth, [0] * depth)

    @property
    def speculation(self) -> SpeculationStats:
        verified = self.verified_per_pos
        return SpeculationStats(max(verified, default=0), sum(verified), tuple(self.accepted_per_pos))

    def count_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached

    def count_draft(self, verified: int, accepted: int) -> None:
        for position in range(verified):
            self.verified_per_pos[position] += 1
            self.accepted_per_pos[position] += position < accepted
