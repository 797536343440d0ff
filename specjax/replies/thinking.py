"""The formats in which models mark their thinking, under the names of vLLM's reasoning parsers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from specjax.checkpoint import Tokenizer
from specjax.replies.grammar import Grammar

# The state in which a prompt leaves the thinking: begun, already ended, or for the model to decide.
Start = Literal["open", "closed", "undecided"]


@dataclass(frozen=True)
class Thinking:
    """A format of thinking: the text between the markers `open` and `close` is the model's reasoning."""

    open: str
    close: str
    hints: tuple[str, ...]  # A chat template that contains all of these texts uses this format.
    label: str = ""  # Text that follows `open`, and is not part of the reasoning.
    gap: str = ""  # The line feeds between `close` and the answer.

    def start(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> Start:
        """Find whether a prompt has opened the thinking, closed it, or done neither.

        Only the text after the last control token, other than the two markers, is searched. That is the
        assistant's turn, so a marker that a user quotes does not count.
        """
        own = {tokenizer.controls.get(self.open), tokenizer.controls.get(self.close)}
        first = len(prompt)
        while first and (prompt[first - 1] in own or prompt[first - 1] not in tokenizer.control_ids):
            first -= 1
        turn = tokenizer.decode(list(prompt[first:]))
        opened, closed = turn.rfind(self.open), turn.rfind(self.close)
        return "undecided" if opened == closed else "open" if opened > closed else "closed"

    def rule(self, grammar: Grammar, start: Start) -> str:
        """Return the grammar fragment for the thinking that may come before the answer."""
        if start == "closed":
            return ""
        rest = f"{grammar.until(self.close)} {grammar.text(self.gap)}"
        if start == "open":
            return rest
        return f"({grammar.text(self.open)} {rest} | {grammar.text(self.close + self.gap)})?"


_QWEN = Thinking("<think>", "</think>", ("<think>",), gap="\n\n")
_KIMI = Thinking("<think>", "</think>", ("<think>", "<|im_assistant|>"))
_GLM = Thinking("<think>", "</think>", ("<think>", "[gMASK]"))

# The values of a request's `reasoning_effort`.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The variables with which templates turn thinking off and on, besides the usual `enable_thinking`.
SWITCHES = {"thinking": (False, True), "thinking_mode": ("disabled", "enabled")}

THINKING = {  # A model gets the first format whose hints are all in its chat template.
    "gemma4": Thinking("<|channel>", "<channel|>", ("<channel|>",), label="thought\n"),
    "minimax_m3": Thinking("<mm:think>", "</mm:think>", ("<mm:think>",)),
    "kimi_k2": _KIMI,
    "glm45": _GLM,
    "glm47": _GLM,
    "mistral": Thinking("[THINK]", "[/THINK]", ("[THINK]",)),
    "deepseek_v3": Thinking("<think>", "</think>", ("<think>", "DSML")),
    "qwen3": _QWEN,
    "minimax_m2": _QWEN,
    "deepseek_r1": _QWEN,
}
