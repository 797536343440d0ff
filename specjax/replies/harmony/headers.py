"""Reading the header of a Harmony message, and finding the header under which a prompt ends."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from specjax.checkpoint import Tokenizer
from specjax.checkpoint.harmony import ASSISTANT, CALL, CHANNEL, END, MESSAGE, RETURN, START

FINAL = f"{ASSISTANT}{CHANNEL}final{MESSAGE}"
NAMESPACE = "functions."

_CHANNELS = re.compile("analysis|commentary|final")
_RECIPIENTS = re.compile(r"to=\s*([\w.:-]+)")
_BARE_RECIPIENTS = re.compile(r"(functions\.[\w.:-]+)")
_OTHER_ROLE = re.compile(r"(user|system|developer)\Z|(?!assistant)[\w.:-]+ to=assistant")


class Header(NamedTuple):
    """What a header says of its message."""

    channel: str  # This is empty if the header names none of the three channels.
    recipients: list[str]

    @classmethod
    def read(cls, text: str) -> Header:
        """Read the text between START and MESSAGE.

        The model repeats, swaps and garbles a header's parts, so they are looked for anywhere in it.
        """
        if _OTHER_ROLE.match(text):  # A message that the model makes up for another role is no answer.
            return cls("analysis", [])
        pattern = _RECIPIENTS if "to=" in text else _BARE_RECIPIENTS
        channels = _CHANNELS.findall(pattern.sub(" ", text))
        recipients = [name for name in pattern.findall(text) if name != "assistant"]
        return cls(channels[-1] if channels else "", recipients)

    @property
    def is_reasoning(self) -> bool:
        """Whether the body is reasoning. That includes what the model sends to a built-in tool from there."""
        return self.channel == "analysis" and not any(name.startswith(NAMESPACE) for name in self.recipients)

    def tool(self, names: Collection[str]) -> str | None:
        """Return the one of `names` that the message calls, with or without the namespace."""
        spellings = (name for given in self.recipients for name in (given.removeprefix(NAMESPACE), given))
        return next((name for name in spellings if name in names), None)


class Opening(NamedTuple):
    """What a prompt holds of the reply's first message."""

    header: str = ASSISTANT  # The text from START on, and through MESSAGE if the body has begun.
    body_tokens: int = 0

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: Sequence[int]) -> Opening:
        """Read a prompt's end. A reply to a prompt that is not in Harmony begins as the body of an answer."""
        start, message = tokenizer.controls[START], tokenizer.controls[MESSAGE]
        bounds = {tokenizer.controls[marker] for marker in (START, END, CALL, RETURN)}
        at = next((at for at in reversed(range(len(prompt))) if prompt[at] in bounds), None)
        if at is None or prompt[at] != start:
            return cls("" if at == len(prompt) - 1 else FINAL)
        turn = list(prompt[at:])
        length = turn.index(message) + 1 if message in turn else len(turn)
        header = tokenizer.decode(turn[:length])
        return (
            cls(header, len(turn) - length) if ASSISTANT.startswith(header[: len(ASSISTANT)]) else cls(FINAL)
        )
