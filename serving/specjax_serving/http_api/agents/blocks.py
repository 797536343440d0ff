"""Cutting a reply into blocks of reasoning, text and tool calls, which both APIs send one after another."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from specjax.outputs import Completion, Delta, ToolCallDelta
from specjax_serving.errors import Failure
from specjax_serving.generation import Generation, join_pieces
from specjax_serving.http_api import bodies
from specjax_serving.http_api.replies import Json
from specjax_serving.model import Model


@dataclass
class Block:
    """A stretch of a reply. The `text` of a call is its arguments, and only a call has an id and a name."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str = ""
    name: str = ""
    text: str = ""
    broken: bool = False  # Whether this is a call that was cut off or garbled. The client must not run it.


class BlockReply(ABC):
    """Builds the reply to a request. A subclass gives the events with which a block opens, grows and closes.

    A reply that is not streamed goes through the same steps, and its events are thrown away.
    """

    def __init__(self, model: Model, chat: bodies.Chat) -> None:
        self._model, self._chat, self._model_name = model, chat, chat.model or model.names[0]
        self.begun = False
        self._blocks: list[Block] = []
        self._current: Block | None = None
        self._whole_calls: set[str] = set()

    def whole(self, generation: Generation, deltas: Sequence[Delta]) -> Json:
        """Return the reply to a request that is not streamed. It has no trace of a broken call."""
        [delta] = deltas
        assert delta.completion is not None
        calls = [ToolCallDelta(call.index, call.id, call.name, call.arguments) for call in delta.tool_calls]
        self.chunks(generation, dataclasses.replace(delta, tool_call_deltas=calls))
        return self._result(generation, delta.completion)

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        """Return the events to stream for a delta."""
        events = [] if self.begun else self._start(generation)
        self.begun = True
        self._whole_calls.update(call.id for call in delta.tool_calls)
        calls = join_pieces(delta.tool_call_deltas)
        # A delta does not say in which order its parts were written. The rest of the open call came first.
        if calls and calls[0].name is None:
            events += self._add(calls.pop(0).arguments)
        events += self._add_text("reasoning", delta.reasoning if self._chat.include_reasoning else "")
        events += self._add_text("text", delta.content)
        for call in calls:
            may_go_on = call is calls[-1] and not delta.completion
            if may_go_on or call.id in self._whole_calls:  # A call that has broken already is never shown.
                events += self._begin(Block("call", len(self._blocks), call.id, call.name or ""))
                events += self._add(call.arguments)
        if done := delta.completion:
            if not self._blocks:  # Many clients read the first block without looking whether there is one.
                events += self._begin(Block("text", 0))
            events += self._end(cut_off=done.finish_reason != "stop") + self._finish(generation, done)
        elif self._current and self._current.id in self._whole_calls:
            events += self._end()  # The client may run the call while the model writes the next.
        return events

    @abstractmethod
    def failed(self, failure: Failure) -> list[Json]:
        """Return the events that end the stream after a failure."""

    def _add_text(self, kind: Literal["reasoning", "text"], text: str) -> list[Json]:
        if not text:
            return []
        is_open = self._current and self._current.kind == kind
        return ([] if is_open else self._begin(Block(kind, len(self._blocks)))) + self._add(text)

    def _begin(self, block: Block) -> list[Json]:
        events = self._end()
        self._blocks.append(block)
        self._current = block
        return events + self._open(block)

    def _add(self, text: str) -> list[Json]:
        if not (text and self._current):
            return []
        self._current.text += text
        return self._extend(self._current, text)

    def _end(self, cut_off: bool = False) -> list[Json]:
        if (block := self._current) is None:
            return []
        self._current, block.broken = None, block.kind == "call" and block.id not in self._whole_calls
        return self._close(block, block.broken if block.kind == "call" else cut_off)

    @abstractmethod
    def _start(self, generation: Generation) -> list[Json]:
        """Return the events before the first block."""

    @abstractmethod
    def _open(self, block: Block) -> list[Json]:
        """Return the events that begin a block."""

    @abstractmethod
    def _extend(self, block: Block, text: str) -> list[Json]:
        """Return the events for `text`, which has just been added to a block."""

    @abstractmethod
    def _close(self, block: Block, incomplete: bool) -> list[Json]:
        """Return the events that end a block."""

    @abstractmethod
    def _finish(self, generation: Generation, done: Completion) -> list[Json]:
        """Return the events after the last block."""

    @abstractmethod
    def _result(self, generation: Generation, done: Completion) -> Json:
        """Return the whole reply, once every block has closed."""
