"""How models mark their thinking, under vLLM's parser names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from specjax.checkpoint import Tokenizer
from specjax.replies.grammar import Grammar

Start = Literal["open", "closed", "undecided"]  # Where the prompt leaves the thinking.


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    hints: tuple[str, ...]  # A chat template that holds them all uses this format.
    label: str = ""  # It follows `open`, and is no part of the thought.
    gap: str = ""  # The line feeds between `close` and the answer.

    def start(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> Start:
        """Only the last turn counts, so a marker that a user quotes does not."""
        own = {tokenizer.controls.get(self.open), tokenizer.controls.get(self.close)}
        first = len(prompt)
        while first and (prompt[first - 1] in own or prompt[first - 1] not in tokenizer.control_ids):
            first -= 1
        turn = tokenizer.decode(list(prompt[first:]))
        opened, closed = turn.rfind(self.open), turn.rfind(self.close)
        return "undecided" if opened == closed else "open" if opened > closed else "closed"

    def rule(self, grammar: Grammar, start: Start) -> str:
        """What may come before the answer."""
        if start == "closed":
            return ""
        rest = f"{grammar.until(self.close)} {grammar.text(self.gap)}"
        if start == "open":
            return rest
        return f"({grammar.text(self.open)} {rest} | {grammar.text(self.close + self.gap)})?"


_QWEN = Thinking("<think>", "</think>", ("<think>",), gap="\n\n")
_KIMI = Thinking("<think>", "</think>", ("<think>", "<|im_assistant|>"))

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The variables with which templates turn thinking off and on, besides the usual `enable_thinking`.
SWITCHES = {"thinking": (False, True), "thinking_mode": ("disabled", "enabled")}

THINKING = {  # A model is given the first whose signs it has.
    "gemma4": Thinking("<|channel>", "<channel|>", ("<channel|>",), label="thought\n"),
    "minimax_m3": Thinking("<mm:think>", "</mm:think>", ("<mm:think>",)),
    "kimi_k2": _KIMI,
    "qwen3": _QWEN,
    "minimax_m2": _QWEN,
    "deepseek_r1": _QWEN,
    "deepseek_v3": _KIMI,
}
