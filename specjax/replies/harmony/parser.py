"""Parsing a Harmony reply into reasoning, content and tool calls while it is being generated."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field

from specjax.checkpoint.harmony import CALL, CONSTRAIN, END, MARKERS, MESSAGE, RETURN, START
from specjax.replies.formats.base import Call, PartialCall, Unfinished, read_json
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.values import JSON
from specjax.replies.harmony.headers import Header, Opening
from specjax.replies.parser import ParserConfig, ReplyParser

_MARKER = re.compile("|".join(map(re.escape, MARKERS)))
# The beginning of a text that is surely a header. It tells where a body begins if MESSAGE is missing.
_HEADER = re.compile(
    r"(assistant)?(\s*(to=[\w.:-]*|<\|channel\|>(analysis|commentary|final|functions\.[\w.:-]*)?"
    r"|<\|constrain\|>[a-z]*|json\b))*\s*"
)
_WORDS = ("assistant", "analysis", "commentary", "final", "json", "to=", *MARKERS)


@dataclass(frozen=True)
class HarmonyConfig(ParserConfig):
    """The settings with which one request's Harmony replies are parsed."""

    opening: Opening = field(default_factory=Opening)
    has_reasoning: bool = True  # If this is False, the analysis is content too.

    def new_parser(self) -> ReplyParser:
        return HarmonyParser(self)


class HarmonyParser(ReplyParser):
    """Parses one reply, message by message. No header reaches the reasoning or the content.

    The methods that read are generators over a `Cursor`, which wait whenever they need more text. The reply's
    last token is not part of its text, so `finish` adds RETURN in its place.
    """

    def __init__(self, parser_config: HarmonyConfig) -> None:
        super().__init__(parser_config)
        self._has_reasoning = parser_config.has_reasoning
        self._cursor, self._length = Cursor("", 0), 0
        self._is_new_message = True
        self._steps = self._messages()
        self.feed(parser_config.opening.header)

    def feed(self, text: str) -> None:
        self._length += len(text)
        self._cursor.add(text + RETURN * self._final)
        next(self._steps, None)

    @property
    def _at_end(self) -> bool:
        """Whether the cursor is at the RETURN that `finish` has added."""
        return self._final and self._cursor.position == self._length

    def _messages(self) -> Steps[None]:
        cursor = self._cursor
        while not self.should_stop:
            pieces: list[str] = []
            marker = yield from cursor.until((MESSAGE, START, END, CALL, RETURN), pieces.append)
            text, self._is_new_message = "".join(pieces), True
            if marker != MESSAGE:
                self._recover(text, is_last=marker in (CALL, RETURN))
            yield from cursor.take(marker)
            if marker == MESSAGE:
                header = Header.read(text)
                if not (name := header.tool(self.parser_config.schemas)):
                    has_grammar = self.parser_config.calls_or_content and header.channel == "final"
                    yield from self._body(header.is_reasoning, is_verbatim=has_grammar)
                elif not (yield from self._arguments(name)):
                    yield from self._body(is_reasoning=False, is_verbatim=False)

    def _body(self, is_reasoning: bool, is_verbatim: bool) -> Steps[None]:
        """Emit a message's text up to its end, or up to the next header if its end is missing.

        A body that `is_verbatim` lasts to the end of the reply, and a marker in it is ordinary text.
        """
        while True:
            marker = yield from self._cursor.until(MARKERS, lambda text: self._write(is_reasoning, text))
            if is_verbatim and not self._at_end:
                self._write(is_reasoning, marker)
            elif marker not in (MESSAGE, CONSTRAIN):
                return
            yield from self._cursor.take(marker)

    def _arguments(self, name: str) -> Steps[bool]:
        """Stream a call's body, and record the call. If it is not valid, go back and return False."""
        cursor, start = self._cursor, self._cursor.position
        body, call, self._pieces = Cursor("", 0), PartialCall(self.parser_config.schemas), []
        steps = _stream(body, call)

        def follow(text: str) -> None:
            body.add(text)
            next(steps, None)
            if arguments := call.release():
                self._add_piece(name, None, arguments)

        while True:
            marker = yield from cursor.until(MARKERS, follow)
            try:
                if self._complete or not self._at_end:
                    self._record(_read(name, body.text))
                    return True
            except (ValueError, RecursionError) as error:
                if isinstance(error, Unfinished) and not self._at_end:  # The marker is inside a string.
                    follow((yield from cursor.take(marker)))
                    continue
            cursor.seek(start)
            return False

    def _recover(self, text: str, is_last: bool) -> None:
        """Use the text of a message that has ended without MESSAGE, and so is all header."""
        found = _HEADER.match(text)
        assert found is not None
        header, body = Header.read(found[0]), text[found.end() :]
        is_cut = self._at_end and not self._complete
        if any(word.startswith(body) for word in _WORDS) or (is_cut and len(body.split()) < 2):
            return  # The reply has ended within the header itself.
        if (name := header.tool(self.parser_config.schemas)) and not is_cut:
            with suppress(ValueError, RecursionError):
                self._pieces = []
                return self._record(_read(name, body))
        # Such text is often a false start, after which the model begins again. So it is an answer only if it
        # is the reply's last, or is on the final channel.
        is_aside = not is_last and header.channel != "final"
        self._write(header.is_reasoning or is_aside, _MARKER.sub("", body))

    def _write(self, is_reasoning: bool, text: str) -> None:
        """Emit a body's text. As in vLLM, a line feed separates the messages of one part."""
        part = "reasoning" if is_reasoning and self._has_reasoning else "content"
        self._text = "\n" * (self._is_new_message and bool(getattr(self.whole, part))) + text
        self._is_new_message = False
        self._emit(part, len(self._text))


def _read(name: str, body: str) -> Call:
    return Call(name, read_json(body.strip() or "{}", braces=True))


def _stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    with suppress(ValueError):
        yield from cursor.expect("{")
        yield from JSON.stream(cursor, call)
