"""Turning tokens into text as they come, in whole characters, up to a stop string."""

from __future__ import annotations

from collections import deque

from specjax.checkpoint import Tokenizer
from specjax.config import SamplingParams

_PARTIAL = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # Tokens before the new one that may decide its leading space.
_PATIENCE = 64  # Tokens that may yield no text. Past that, each new one would cost more to decode.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer | None, params: SamplingParams, prompt: list[int]) -> None:
        self._tokenizer, self._params = tokenizer, params
        self.text = ""
        self._released = 0
        self._spans: list[tuple[int, int]] = []  # Drafted ranges of `text` that are not released yet.
        self._marks: deque[tuple[int, str]] = deque()  # Markers that decoding left out of `text`, and where.
        self._read = 0
        # `_window` is tokens whose text is known, then `_undecoded` tokens whose text is not.
        self._window, self._undecoded = prompt[-_CONTEXT:], 0
        if self._decode(self._window).endswith(_PARTIAL):
            self._window = []

    def add(self, token: int, drafted: bool, may_stop: bool) -> str | None:
        """Return the stop string that `token` completes, if any; the text then ends there."""
        self._window.append(token)
        self._undecoded += 1
        start = len(self.text)
        self._advance(final=False)
        if drafted:
            joins = self._spans and self._spans[-1][1] == start
            self._spans.append((self._spans.pop()[0] if joins else start, len(self.text)))
        if not may_stop:
            return None
        found = [(self.text.find(stop, max(start - len(stop) + 1, 0)), stop) for stop in self._params.stop]
        matches = [(at + len(stop), at, stop) for at, stop in found if at >= 0]
        if not matches:
            return None
        end, at, stop = min(matches)
        self.text, self._undecoded = self.text[: end if self._params.include_stop_str_in_output else at], 0
        return stop

    def release(self, final: bool) -> tuple[str, list[tuple[int, int]]]:
        """The text that is new and can no longer be cut, and its drafted ranges."""
        if final:
            self._advance(final=True)
        start, end = self._released, len(self.text) - (0 if final else self._held_back(self._released))
        spans = [
            (max(a, start) - start, min(b, end) - start)
            for a, b in self._spans
            if max(a, start) < min(b, end)
        ]
        self._released, self._spans = end, [span for span in self._spans if span[1] > end]
        return self.text[start:end], spans

    def mark(self, marker: str) -> None:
        self._marks.append((len(self.text), marker))

    def read_marked(self, final: bool) -> str:
        """For a second reader: the text that is new to it and can no longer be cut, with its markers."""
        end = len(self.text) - (0 if final else self._held_back(self._read))
        pieces: list[str] = []
        while self._marks and self._marks[0][0] <= end:
            at, marker = self._marks.popleft()
            pieces += self.text[self._read : at], marker
            self._read = at
        pieces.append(self.text[self._read : end])
        self._read = end
        return "".join(pieces)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._params.skip_special_tokens) if self._tokenizer else ""

    def _advance(self, final: bool) -> None:
        if not self._undecoded:
            return
        known, whole = self._decode(self._window[: -self._undecoded]), self._decode(self._window)
        if whole.endswith(_PARTIAL) and not final and self._undecoded < _PATIENCE:
            return
        self.text += whole[len(known) :]
        # The new tokens are the next context, unless they left no text to stand behind.
        if len(whole) > len(known) or not self._tokenizer:
            self._window = self._window[-self._undecoded :]
        elif len(self._window) > _PATIENCE:
            del self._window[-self._undecoded :]
        self._undecoded = 0

    def _held_back(self, since: int) -> int:
        """The length of the longest ending that could still grow into a stop string."""
        waiting = self.text[since:]
        for start in range(len(waiting)):
            if any(stop.startswith(waiting[start:]) for stop in self._params.stop):
                return len(waiting) - start
        return 0
