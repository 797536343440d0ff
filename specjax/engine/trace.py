"""What an engine tells its tracer of each round."""

from __future__ import annotations

from typing import NamedTuple

from specjax.engine.request import Sample


class Block(NamedTuple):
    sample: Sample
    drafts: list[int]  # Those that were verified.
    accepted: int
    tokens: list[int]  # What the round added.


class RoundTrace(NamedTuple):
    verify_seconds: float  # With the lookup, and with the drafter's taking in of the pass.
    draft_seconds: float
    host_seconds: float
    prompt_rows: int
    blocks: list[Block]
