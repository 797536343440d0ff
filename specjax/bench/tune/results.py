"""The measurements that `specjax tune` takes. `--json` prints these fields under their own names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from specjax.bench.measure import Speed, Spread

NumDrafts = int | Literal["auto"]


@dataclass(frozen=True)
class Point:
    """The measurements of one method, with one N, at one concurrency."""

    method: str
    num_speculative_tokens: NumDrafts
    speed: Speed
    speedup: Spread
    mean_accepted_length: float
    per_position_acceptance_rate: list[float]
    identical_outputs: int


@dataclass(frozen=True)
class RoundTime:
    """Where a round's time goes, as the mean over the rounds that had no prompt tokens.

    For plain decoding, `method` is None and N is 0.
    """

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
    """A stretch of a reply: accepted drafts, rejected drafts, or tokens that the target added.

    Without the rejected pieces, a reply's pieces join to its text.
    """

    kind: Literal["accepted", "rejected", "target"]
    text: str


@dataclass(frozen=True)
class Reply:
    """A sample reply for the report, split into pieces that show which drafts were accepted."""

    method: str
    num_speculative_tokens: NumDrafts
    prompt: str
    pieces: list[Piece]


@dataclass(frozen=True)
class Stage:
    """Everything that was measured at one concurrency."""

    concurrency: int
    requests: int
    distinct_prompts: int
    plain: Speed
    points: list[Point]
    rounds: list[RoundTime]

    def of(self, method: str) -> dict[NumDrafts, Point]:
        """Return one method's points, by N."""
        return {point.num_speculative_tokens: point for point in self.points if point.method == method}


def label(method: str | None, num_drafts: NumDrafts) -> str:
    """Return the name under which the report shows a method with a given N."""
    if method is None:
        return "Plain decoding"
    return f"{method}, automatic N" if num_drafts == "auto" else f"{method}, N = {num_drafts}"
