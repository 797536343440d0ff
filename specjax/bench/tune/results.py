"""What a sweep finds. `--json` prints these fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from specjax.bench.measure import Speed, Spread

NumDrafts = int | Literal["auto"]


@dataclass(frozen=True)
class Point:
    """One method, with one N, at one concurrency."""

    method: str
    num_speculative_tokens: NumDrafts
    speed: Speed
    speedup: Spread
    mean_accepted_length: float
    per_position_acceptance_rate: list[float]
    identical_outputs: int


@dataclass(frozen=True)
class RoundTime:
    """The mean of the rounds that had no prompt to read. Plain decoding has no method, and an N of 0."""

    method: str | None
    num_speculative_tokens: NumDrafts
    verify_ms: float
    draft_ms: float
    host_ms: float
    tokens_per_request: float

    @property
    def total_ms(self) -> float:
        return self.verify_ms + self.draft_ms + self.host_ms


@dataclass(frozen=True)
class Piece:
    """Without the rejected ones, a reply's pieces join to its text."""

    kind: Literal["accepted", "rejected", "target"]
    text: str


@dataclass(frozen=True)
class Reply:
    method: str
    num_speculative_tokens: NumDrafts
    prompt: str
    pieces: list[Piece]


@dataclass(frozen=True)
class Stage:
    """All that was measured at one concurrency."""

    concurrency: int
    requests: int
    distinct_prompts: int
    plain: Speed
    points: list[Point]
    rounds: list[RoundTime]

    def of(self, method: str) -> dict[NumDrafts, Point]:
        return {point.num_speculative_tokens: point for point in self.points if point.method == method}


def label(method: str | None, num_drafts: NumDrafts) -> str:
    if method is None:
        return "Plain decoding"
    return f"{method}, automatic N" if num_drafts == "auto" else f"{method}, N = {num_drafts}"
