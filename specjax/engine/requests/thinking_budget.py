"""`thinking_token_budget`: counting the tokens of a reply's thinking, and ending it when they are spent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from specjax.checkpoint import Tokenizer
from specjax.checkpoint.harmony import CHANNEL, END, MESSAGE, START
from specjax.replies.harmony.headers import FINAL, Header
from specjax.replies.harmony.parser import HarmonyConfig
from specjax.replies.parser import ParserConfig
from specjax.replies.thinking import Start, Thinking

_MAX_HEADER = 256  # The characters of a Harmony header that are kept.


class ThinkingBudget(Protocol):
    """What is left of one reply's budget. It is immutable, so that it can be tried on drafts."""

    @property
    def left(self) -> int:
        """The tokens that the reply may still think for."""

    @property
    def forced_token(self) -> int | None:
        """The next of the tokens that end the thinking if the budget is spent, and otherwise None."""

    def after(self, token: int) -> ThinkingBudget | None:
        """Return the budget after one more token, or None once the reply is past its thinking."""


def start_budget(
    tokenizer: Tokenizer, config: ParserConfig, prompt: list[int], budget: int
) -> ThinkingBudget | None:
    """Return the budget before the first token, or None if the reply has no thinking.

    As in vLLM, thinking in the prompt counts against it.
    """
    if isinstance(config, HarmonyConfig):
        return _HarmonyBudget.start(tokenizer, config, budget) if config.has_reasoning else None
    markers = config.thinking
    return _MarkerBudget.start(tokenizer, markers, config.start, prompt, budget) if markers else None


@dataclass(frozen=True)
class _MarkerBudget:
    """The budget of thinking that stands between two markers.

    As for the reply parser, thinking is only what the reply begins with. A later marker is ordinary text.
    """

    tokenizer: Tokenizer
    markers: Thinking
    closing: Sequence[int]  # The tokens of the marker that ends the thinking.
    is_open: bool  # This is False until the reply has written the marker that begins the thinking.
    left: int
    tail: str = ""  # The end of the reply's text, which may be the start of a marker.

    @classmethod
    def start(
        cls, tokenizer: Tokenizer, markers: Thinking, start: Start, prompt: list[int], budget: int
    ) -> ThinkingBudget:
        opening, closing = (tokenizer.encode(marker, False) for marker in (markers.open, markers.close))
        if start == "open":
            ends = range(len(prompt), len(opening) - 1, -1)
            opened = next((end for end in ends if prompt[end - len(opening) : end] == opening), len(prompt))
            budget -= len(prompt) - opened
        return cls(tokenizer, markers, closing, start == "open", budget)

    def after(self, token: int) -> ThinkingBudget | None:
        text, markers = self.tail + self.tokenizer.decode([token]), self.markers
        if markers.close in text:
            return None
        if self.is_open:
            return replace(self, left=self.left - 1, tail=text[-len(markers.close) :])
        text = text.lstrip()
        if text.startswith(markers.open):
            return replace(self, is_open=True, tail=text.removeprefix(markers.open))
        return replace(self, tail=text) if markers.open.startswith(text) else None

    @property
    def forced_token(self) -> int | None:
        if not self.is_open or self.left > 0:
            return None
        counts = range(len(self.closing))
        return self.closing[
            max(n for n in counts if self.tail.endswith(self.tokenizer.decode([*self.closing[:n]])))
        ]


@dataclass(frozen=True)
class _HarmonyBudget:
    """The budget that the messages of analysis at the start of a Harmony reply share.

    When it is spent, the message is ended and the answer's header is forced. A model that has tools first
    gets to choose its next message itself, and is sent to the answer only if that is more analysis.
    """

    tokenizer: Tokenizer
    left: int
    header: str | None  # The text of the current header so far, or None within a message of analysis.
    may_call: bool
    closing: Sequence[int] = ()  # The tokens that remain to be forced.

    @classmethod
    def start(cls, tokenizer: Tokenizer, config: HarmonyConfig, budget: int) -> ThinkingBudget:
        header, written = config.opening
        first = cls(tokenizer, budget, header.rpartition(MESSAGE)[2], bool(config.schemas))
        return first._thinking(budget - written) if MESSAGE in header and _is_analysis(header) else first

    @property
    def forced_token(self) -> int | None:
        return self.closing[0] if self.closing else None

    def after(self, token: int) -> ThinkingBudget | None:
        text = self.tokenizer.decode([token])
        if self.header is None and text not in (END, START, CHANNEL):
            return self._thinking(self.left - 1)
        if text == MESSAGE:
            return self._thinking(self.left) if _is_analysis(self.header or "") else None
        header = "" if text in (END, START) else ((self.header or "") + text)[-_MAX_HEADER:]
        closing = self.closing[1:] if token == self.forced_token else ()
        return replace(self, header=header, closing=closing, may_call=self.may_call and not self.closing)

    def _thinking(self, left: int) -> ThinkingBudget:
        """Return the budget within a message of analysis, with `left` tokens to go."""
        closing = self.tokenizer.encode(END if self.may_call else END + FINAL, False) if left <= 0 else ()
        return replace(self, left=left, header=None, closing=closing)


def _is_analysis(header: str) -> bool:
    """Whether a header begins thinking. A message to a tool is never cut short, whatever its channel."""
    return Header.read(header) == Header("analysis", [])
