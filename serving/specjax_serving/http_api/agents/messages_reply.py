"""The reply of `/v1/messages`, whole and as events, in Anthropic's form."""

from __future__ import annotations

import uuid

from specjax.checkpoint.messages import as_arguments
from specjax.outputs import Completion
from specjax_serving.errors import Failure
from specjax_serving.generation import Generation
from specjax_serving.http_api import bodies, wire
from specjax_serving.http_api.agents.blocks import Block, BlockReply
from specjax_serving.http_api.replies import Json
from specjax_serving.model import Model

# For each kind of block, the type of its deltas and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, model: Model, chat: bodies.Chat, request_id: str) -> None:
        super().__init__(model, chat)
        self._head = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
        }
        # Some clients drop thinking that has no signature. Nothing checks it when it comes back.
        self._signature = uuid.uuid4().hex

    def failed(self, failure: Failure) -> list[Json]:
        return [wire.MESSAGES.error(failure)]

    def _start(self, generation: Generation) -> list[Json]:
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(generation)}
        return [{"type": "message_start", "message": self._head | rest}]

    def _open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}]

    def _extend(self, block: Block, text: str) -> list[Json]:
        return [_delta(block, *_DELTAS[block.kind], text)]

    def _close(self, block: Block, incomplete: bool) -> list[Json]:
        events = []
        if block.kind == "reasoning":
            events = [_delta(block, "signature_delta", "signature", self._signature)]
        elif block.broken and not block.text:  # Without any input, it would pass for a call that takes none.
            events = self._extend(block, "{")
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _finish(self, generation: Generation, done: Completion) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(done), "usage": _usage(generation)},
            {"type": "message_stop"},
        ]

    def _result(self, generation: Generation, done: Completion) -> Json:
        content = [_content(block, self._signature) for block in self._blocks]
        return self._head | {"content": content, **self._stop(done), "usage": _usage(generation)}

    def _stop(self, done: Completion) -> Json:
        """Return why the reply ended. On `tool_use` clients run every call, so none may be broken."""
        if done.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if done.tool_calls and not any(block.broken for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(done.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": done.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _content(block: Block, signature: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": as_arguments(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}


def _usage(generation: Generation) -> Json:
    """Return the token counts. Anthropic's `input_tokens` leaves out those that were read from the cache."""
    return {
        "input_tokens": generation.prompt_tokens - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.output_tokens,
    }
