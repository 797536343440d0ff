"""Parsing a reply into reasoning, content and tool calls while it is being generated.

The reasoning, the content and the calls are the same however the text is split.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from specjax.outputs import ToolCall, ToolCallDelta
from specjax.replies.call_stream import CallStream
from specjax.replies.formats.base import Call, CallFormat, Unfinished, dump
from specjax.replies.formats.unmarked import UnmarkedFormat
from specjax.replies.grammar import Json
from specjax.replies.thinking import Start, Thinking


@dataclass(frozen=True)
class ParserConfig:
    """The settings with which one request's replies are parsed. `ReplyFormats.plan` chooses them."""

    thinking: Thinking | None = None
    start: Start = "closed"
    format: CallFormat | None = None
    schemas: Mapping[str, Json] = field(default_factory=dict)
    one_call: bool = False  # Whether the reply ends after its first call.
    # Whether the answer is either all calls or all content. That is so when the content has a grammar of its
    # own, within which a marker is ordinary text.
    calls_or_content: bool = False
    # The text of each marker that the detokeniser skips as a special token, by token id.
    markers: Mapping[int, str] = field(default_factory=dict)

    def new_parser(self) -> ReplyParser:
        """Return a parser for one reply."""
        return ReplyParser(self)


@dataclass
class ParsedReply:
    """A reply, or a stretch of one, sorted into reasoning, content and tool calls."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    """A state machine that parses one reply. `whole` has everything that it has parsed so far.

    Each state is a method. It consumes what it can of the unparsed `_text`, and returns True if parsing can
    go on, or False if it must wait for more text. A reply with thinking and calls passes through
    `_undecided`, `_label`, `_thought`, `_gap`, `_answer`, `_content`, `_streamed`, `_call` and `_after_call`.

    A call counts only once it is whole, because a call that is garbled or cut off becomes content. Until then
    its arguments are given out in pieces, as far as their meaning is clear.
    """

    def __init__(self, parser_config: ParserConfig) -> None:
        self.whole, self._new = ParsedReply(), ParsedReply()
        self.parser_config, self._format = parser_config, parser_config.format
        self._thinking = parser_config.thinking or Thinking("", "", ())
        self._text, self._final, self._complete = "", False, False
        # Where in `_text` the current call's body starts, and where to resume the search for its end.
        self._call_at = self._searched = 0
        self._stream: CallStream | None = None
        self._pieces: list[ToolCallDelta] = []  # The pieces of the current call that have been given out.
        self._ids: set[str] = set()  # The ids of all calls that were begun, even those that then broke.
        first = {"undecided": self._undecided, "open": self._thought, "closed": self._answer}
        self._state: Callable[[], bool] = first[parser_config.start]

    @property
    def should_stop(self) -> bool:
        """Whether the reply should stop, because it has made the one call that it is allowed."""
        return self.parser_config.one_call and bool(self.whole.tool_calls)

    def feed(self, text: str) -> None:
        """Add text to the reply, and parse as far as possible."""
        self._text += text
        while self._state():
            pass

    def finish(self, complete: bool) -> None:
        """Parse whatever was held back. `complete` is True if the reply stopped, and was not cut off."""
        self._final, self._complete = True, complete
        self.feed("")

    def release(self) -> ParsedReply:
        """Return what has been parsed since the last call of this method."""
        new, self._new = self._new, ParsedReply()
        return new

    def _undecided(self) -> bool:
        """Find out whether the reply begins with thinking."""
        text = self._text.lstrip()
        for marker, state in (self._thinking.open, self._label), (self._thinking.close, self._gap):
            if text.startswith(marker):
                return self._go(state, text.removeprefix(marker))
        waits = self._may_become(text, self._thinking.open) or self._may_become(text, self._thinking.close)
        return not waits and self._go(self._answer, self._text)

    def _label(self) -> bool:
        """Skip the label that follows the thinking's opening marker."""
        label = self._thinking.label
        rest = self._text.removeprefix(label)
        return not self._may_become(self._text, label) and self._go(self._thought, rest)

    def _thought(self) -> bool:
        """Emit reasoning up to the closing marker.

        Some models go from thinking straight to tool calls. A call inside the thinking counts as a call only
        if no answer follows it, so the text is held back from there until that is known.
        """
        close, opening = self._thinking.close, self._format.opening if self._format else ""
        if (end := self._text.find(close)) >= 0:
            thought, answer = self._text[:end], self._text[end + len(close) :]
            if self._ends_with_call(thought) and not answer.strip() and (self._complete or not self._final):
                self._emit("reasoning", at := thought.find(opening))
                return self._final and self._go(self._content, thought[at:])
            self._emit("reasoning", end)
            return self._go(self._gap, self._text.removeprefix(close))
        if opening and (at := self._text.find(opening)) >= 0 and (self._complete or not self._final):
            self._emit("reasoning", at)
            return self._final and self._go(self._content, self._text)
        self._emit("reasoning", self._settled(close, opening))
        return False

    def _ends_with_call(self, thought: str) -> bool:
        format = self._format
        ends = format and (tuple(filter(None, (format.close, format.section[1]))) or format.punctuation)
        return bool(format and ends and format.opening in thought and thought.rstrip().endswith(ends))

    def _gap(self) -> bool:
        """Skip the line feeds between the thinking and the answer."""
        gap = self._thinking.gap
        rest = self._text[: len(gap)].lstrip("\n") + self._text[len(gap) :]
        return not self._may_become(self._text, gap) and self._go(self._answer, rest)

    def _answer(self) -> bool:
        """Look at the answer's beginning, which may rule out calls, or be a call without a marker."""
        if self._format and self.parser_config.calls_or_content:
            openings = self._format.opening, self._format.gap + self._format.opening
            if any(self._may_become(self._text, opening) for opening in openings):
                return False
            if not self._text.startswith(openings):
                self._format = None
        elif isinstance(self._format, UnmarkedFormat):
            if not (text := self._text.lstrip()) and not self._final:
                return False
            if text.startswith(self._format.bracket):
                return self._begin_call(self._text, 0)
        return self._go(self._content, self._text)

    def _content(self) -> bool:
        """Emit content up to the next call."""
        if not self._format:
            self._emit("content", len(self._text))
            return False
        marker, section = self._format.open, self._format.section[0]
        at = self._text.find(marker)
        before = self._text[: at if at >= 0 else self._settled(marker, section)]
        if at >= 0 or not self._final:
            # Whitespace and a section marker just before a call belong to the call.
            before = before.rstrip().removesuffix(section).rstrip()
        self._emit("content", len(before))
        return at >= 0 and self._begin_call(self._text, at - len(before) + len(marker))

    def _begin_call(self, text: str, body_at: int) -> bool:
        """Start to follow a call whose body is at `body_at` in `text`."""
        assert self._format is not None
        self._stream = CallStream(self._format, self.parser_config.schemas, text, body_at)
        self._call_at, self._pieces = body_at, []
        return self._go(self._streamed, "")

    def _streamed(self) -> bool:
        """Give out the pieces of the current call, up to the first place where it may end."""
        assert self._stream is not None
        stream, call = self._stream, self._stream.call
        stream.feed(self._text)
        if stream.ended or self._final:
            self._searched = stream.cursor.position
            is_unmarked = isinstance(self._format, UnmarkedFormat)
            return self._go(self._unmarked_call if is_unmarked else self._call, stream.cursor.text)
        if arguments := call.release():
            self._add_piece(call.name, call.id, arguments)
        self._text = ""
        return False

    def _unmarked_call(self) -> bool:
        """Parse a call that has no closing marker. If it is garbled or is no call, treat it as content."""
        assert self._format is not None and self._stream is not None
        end = self._searched if self._stream.ended else len(self._text)
        if self._stream.ended or self._complete:
            with suppress(ValueError, RecursionError):
                self._add_call(self._format, self._text[self._call_at : end])
                return self._go(self._after_call, self._text[end:])
        self._emit("content", end)
        return self._go(self._content, self._text)

    def _call(self) -> bool:
        """Parse the current call once it has ended. If it is garbled, treat its opening as content."""
        assert self._format is not None
        close = self._format.close
        end = self._text.find(close, self._searched)
        if end < 0 and not self._final:
            self._searched = max(self._searched, len(self._text) - len(close))
            return False
        # Each ending is a position where the call's body may end, and the position where the text then
        # resumes. The closing marker is tried first. It may be missing, so the start of the next call and the
        # end of the section are candidates too.
        stop = len(self._text) if end < 0 else end
        markers = filter(None, (self._format.open, self._format.section[1]))
        found = [at for marker in markers if (at := self._text.find(marker, self._call_at, stop)) >= 0]
        endings = [(len(self._text[:at].removesuffix(self._format.between)), at) for at in sorted(found)[:1]]
        if end >= 0:
            endings.insert(0, (end, end + len(close)))
        elif self._complete and self._format.may_end_reply(
            self._text[self._call_at :], self.parser_config.schemas
        ):
            endings.insert(0, (stop, stop))
        for at, after in endings:
            try:
                self._add_call(self._format, self._text[self._call_at : at])
                return self._go(self._after_call, self._text[after:])
            except (ValueError, RecursionError) as error:
                # If this closing marker is inside a string, look for the next one.
                if isinstance(error, Unfinished) and at == end:
                    self._searched = after
                    return True
        self._emit("content", self._call_at)
        return self._go(self._content, self._text)

    def _after_call(self) -> bool:
        """Skip the whitespace, the punctuation and the section's closing marker that follow a call."""
        assert self._format is not None
        text, end, marker = self._text.lstrip(), self._format.section[1], self._format.open
        for skipped in filter(None, (end, *self._format.punctuation)):
            if text.startswith(skipped):
                return self._go(self._after_call, text.removeprefix(skipped))
        if not text or self.should_stop or self._may_become(text, end):
            return False
        rest = self._text if self.whole.content else text
        if isinstance(self._format, UnmarkedFormat) and not marker.startswith(text[: len(marker)]):
            return self._begin_call(rest, 0)
        return self._go(self._content, rest)

    def _add_call(self, format: CallFormat, body: str) -> None:
        """Parse a call's body and record the call. This raises ValueError if it is not a valid call."""
        self._record(format.read(body, self.parser_config.schemas))

    def _record(self, parsed: Call) -> None:
        """Record a call, and give out its last piece. This raises ValueError if it is not a valid call."""
        name, arguments, given = parsed
        if (
            not isinstance(name, str)
            or name not in self.parser_config.schemas
            or not isinstance(arguments, dict)
        ):
            raise ValueError
        text, sent = dump(arguments), "".join(piece.arguments for piece in self._pieces)
        if self._pieces and not (name == self._pieces[0].name and text.startswith(sent)):
            # The model has contradicted itself, as by repeating a key with another value. Pieces cannot be
            # taken back, so they are left unfinished, and the call is sent anew.
            self._pieces, sent = [], ""
        self._add_piece(name, given, text[len(sent) :])
        call = ToolCall(len(self.whole.tool_calls), self._pieces[0].id, name, text)
        self.whole.tool_calls.append(call)
        self._new.tool_calls.append(call)

    def _add_piece(self, name: str, id: str | None, arguments: str) -> None:
        """Give out more of the current call. Its first piece fixes its id, which is `id` if that is free."""
        if self._pieces:
            piece = ToolCallDelta(self._pieces[0].index, self._pieces[0].id, None, arguments)
        else:
            if id is None or id in self._ids:
                id = f"call_{uuid.uuid4().hex[:24]}"
            piece = ToolCallDelta(len(self._ids), id, name, arguments)
            self._ids.add(id)
        self._pieces.append(piece)
        self._new.tool_call_deltas.append(piece)

    def _go(self, state: Callable[[], bool], text: str) -> bool:
        """Change to `state`, with `text` left to parse."""
        self._state, self._text = state, text
        return True

    def _emit(self, part: str, length: int) -> None:
        """Move the first `length` characters of `_text` to `part`, which is "reasoning" or "content"."""
        for parts in (self.whole, self._new):
            setattr(parts, part, getattr(parts, part) + self._text[:length])
        self._text = self._text[length:]

    def _may_become(self, text: str, marker: str) -> bool:
        """Whether `text` is an incomplete `marker` that more text could still complete."""
        return not self._final and len(text) < len(marker) and marker.startswith(text)

    def _settled(self, *markers: str) -> int:
        """Return the length of `_text` without any ending that could still grow into one of the markers."""
        text = self._text
        for at in range(max(len(text) - max(map(len, markers)), 0), len(text)):
            if any(self._may_become(text[at:], marker) for marker in markers):
                return at
        return len(text)
