"""Turning an output's tokens into text as they arrive, in whole characters and up to a stop string.

The `DecodeStream` of the tokenizers library is not used, because its cost is quadratic over a run of tokens
that yield no text, and the engine's thread would pay that for any request. With tokenizers 0.23 and SmolLM2's
tokenizer, 4,000 stray bytes took 2.2 s of CPU time against 0.09 s here, and 4,000 skipped special tokens took
0.7 s against 0.04 s. It also cannot flush an unfinished character at the end of an output.
"""

from __future__ import annotations

from collections import deque

from specjax.checkpoint import Tokenizer
from specjax.config import SamplingParams

_PARTIAL = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # The prompt's last tokens, which can decide whether the output starts with a space.
_MAX_PENDING = 64  # The most tokens to keep while they yield no text. This bounds the cost of each decode.


class Detokenizer:
    """The text of one output, which grows token by token.

    The text has two consumers: `release` feeds the caller's stream, and `read_marked` feeds the parser of
    thinking and tool calls. Neither is given an ending that could still turn out to start a stop string.
    """

    def __init__(self, tokenizer: Tokenizer | None, params: SamplingParams, prompt: list[int]) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = params.stop  # Each reading of that field builds a new tuple.
        self.text = ""
        self._released = 0  # How much of `text` `release` has returned.
        self._spans: list[tuple[int, int]] = []  # The unreleased ranges of `text` that were accepted drafts.
        self._marks: deque[tuple[int, str]] = deque()  # The position and text of each unread marker.
        self._read = 0  # How much of `text` `read_marked` has returned.
        # A token's text depends on the tokens before it, so it is decoded in a window. The window holds some
        # tokens whose text is known, followed by `_undecoded` tokens whose text is not yet in `text`.
        self._window, self._undecoded = prompt[-_CONTEXT:], 0
        if self._decode(self._window).endswith(_PARTIAL):
            self._window = []

    def add(self, token: int, drafted: bool, may_stop: bool) -> str | None:
        """Append a token. If it completes a stop string, end the text there and return that string.

        `drafted` says that the token is an accepted draft. Without `may_stop`, stop strings are ignored.
        """
        self._window.append(token)
        self._undecoded += 1
        start = len(self.text)
        self._advance(final=False)
        if drafted:
            joins = self._spans and self._spans[-1][1] == start
            self._spans.append((self._spans.pop()[0] if joins else start, len(self.text)))
        if not may_stop:
            return None
        found = [(self.text.find(stop, max(start - len(stop) + 1, 0)), stop) for stop in self._stops]
        matches = [(at + len(stop), at, stop) for at, stop in found if at >= 0]
        if not matches:
            return None
        end, at, stop = min(matches)
        self.text, self._undecoded = self.text[: end if self._params.include_stop_str_in_output else at], 0
        return stop

    def release(self, final: bool) -> tuple[str, list[tuple[int, int]]]:
        """Return the new text that no stop string can cut, and its ranges that were accepted drafts."""
        if final:
            self._advance(final=True)
        start, end = self._released, len(self.text) - (0 if final else self._held_back(self._released))
        clipped = ((max(a, start) - start, min(b, end) - start) for a, b in self._spans)
        spans = [(a, b) for a, b in clipped if a < b]
        self._released, self._spans = end, [span for span in self._spans if span[1] > end]
        return self.text[start:end], spans

    def mark(self, marker: str) -> None:
        """Note a marker here: a special token, such as the end of thinking, that decoding leaves out."""
        self._marks.append((len(self.text), marker))

    def read_marked(self, final: bool) -> str:
        """Return the unread text that no stop string can cut, with the markers put back into it."""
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
        """Add the undecoded tokens' text to `text`, unless more tokens may complete its last character."""
        if not self._undecoded:
            return
        known, whole = self._decode(self._window[: -self._undecoded]), self._decode(self._window)
        if whole.endswith(_PARTIAL) and not final and self._undecoded < _MAX_PENDING:
            return
        self.text += whole[len(known) :]
        # The new tokens become the context for the next ones, unless they yielded no text.
        if len(whole) > len(known) or not self._tokenizer:
            self._window = self._window[-self._undecoded :]
        elif len(self._window) > _MAX_PENDING:
            del self._window[-self._undecoded :]
        self._undecoded = 0

    def _held_back(self, since: int) -> int:
        """The length of the longest ending that could still grow into a stop string."""
        waiting = self.text[since:]
        for start in range(len(waiting)):
            if any(stop.startswith(waiting[start:]) for stop in self._stops):
                return len(waiting) - start
        return 0
