"""`thinking_token_budget`: counting the tokens of a reply's thinking, and ending it when they are spent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from specjax.checkpoint import Tokenizer
from specjax.replies.thinking import Start, Thinking


@dataclass(frozen=True)
class ThinkingBudget:
    """What is left of one reply's budget. It is immutable, so that it can be tried on drafts.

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
        """Return the budget before the first token. As in vLLM, thinking in the prompt counts against it."""
        opening, closing = (tokenizer.encode(marker, False) for marker in (markers.open, markers.close))
        if start == "open":
            ends = range(len(prompt), len(opening) - 1, -1)
            opened = next((end for end in ends if prompt[end - len(opening) : end] == opening), len(prompt))
            budget -= len(prompt) - opened
        return cls(tokenizer, markers, closing, start == "open", budget)

    def after(self, token: int) -> ThinkingBudget | None:
        """Return the budget after one more token, or None once the reply is past its thinking."""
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
        """The next token of the closing marker if the budget is spent, and otherwise None."""
        if not self.is_open or self.left > 0:
            return None
        counts = range(len(self.closing))
        return self.closing[
            max(n for n in counts if self.tail.endswith(self.tokenizer.decode([*self.closing[:n]])))
        ]
