"""The model card that is written beside a trained drafter."""

from __future__ import annotations

import shlex
import textwrap

import yaml

from specjax.config import TrainingConfig
from specjax.outputs import SpeculationStats
from specjax.training.answers import Corpus

# Control characters stand for the white space within a word of a command, so that wrapping leaves it alone.
_HIDE_SPACES, _SHOW_SPACES = str.maketrans(" \n\t", "\0\1\2"), str.maketrans("\0\1\2", " \n\t")


def describe(stats: SpeculationStats) -> str:
    rates = " ".join(f"{rate:.2f}" for rate in stats.per_position_acceptance_rate)
    return f"mean accepted length {stats.mean_accepted_length:.2f}, by position {rates}"


def model_card(
    settings: TrainingConfig,
    layout: str | None,
    command: list[str],
    corpus: Corpus,
    held_out: Corpus,
    stats: SpeculationStats,
    parameters: int,
) -> str:
    """The drafter's README.md. `layout` is the publisher's layout that the drafter is in, if any."""

    def code(words: list[str]) -> str:
        """A command as a Markdown code block. The block is indented, not fenced, so no word can end it."""
        line = " ".join(shlex.quote(word).translate(_HIDE_SPACES) for word in words)
        lines = textwrap.wrap(line, 100, break_long_words=False, break_on_hyphens=False)
        return textwrap.indent(" \\\n  ".join(lines).translate(_SHOW_SPACES), "    ")

    tags = ["speculative-decoding", settings.method]
    header = {"base_model": settings.model, "library_name": "specjax", "tags": tags}
    slim = "\n`--slim` left out the tensors that it borrows from its target; `specjax convert` adds them.\n"
    judged = f"greedy answers to {len(held_out)} held-out prompts from the same files"
    if settings.traffic:
        judged = f"{len(held_out)} held-out answers from the same sources, with greedy drafts"
    private = "\nIt has learned from a server's traffic, so its weights may reveal what users wrote.\n"
    in_layout = f"in the {layout} layout, " if layout else ""
    return f"""---
{yaml.safe_dump(header)}---

# A drafter for speculative decoding

Method {settings.method}, {in_layout}with {parameters / 1e6:.1f}M trained parameters.
Its target checks every draft, so the text stays the target's.

{code(["specjax", "generate", settings.model, "PROMPT", "--spec-model", str(settings.out)])}
{slim if settings.slim and layout else ""}
## Training

{settings.steps} steps on {len(corpus)} of the target's answers ({corpus.lengths.sum()} tokens with prompts):

{code(command)}
{private if settings.traffic else ""}
## Acceptance

On {judged}: {describe(stats)}.
Expect less on other kinds of text, or with another chat template.
"""
