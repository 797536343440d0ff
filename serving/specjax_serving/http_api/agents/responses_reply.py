"""The reply of `/v1/responses`, whole and as events."""

from __future__ import annotations

import itertools
import time
import uuid
from contextlib import suppress

import pydantic_core

from specjax.checkpoint.messages import as_arguments
from specjax.outputs import Completion, Delta
from specjax_serving.errors import Failure
from specjax_serving.generation import Generation
from specjax_serving.http_api import bodies, wire
from specjax_serving.http_api.agents.blocks import Block, BlockReply
from specjax_serving.http_api.agents.responses_body import Responses
from specjax_serving.http_api.agents.responses_tools import CUSTOM_INPUT, TOOL_SEARCH
from specjax_serving.http_api.replies import ChatReply, Json
from specjax_serving.service import Service

# For each kind of item: its type, the prefix of its id, the name of the events with its text, and the field
# that has all of the text at the end. A search for tools has no such events.
_ITEMS = {
    "reasoning": ("reasoning", "rs", "reasoning_text", "text"),
    "text": ("message", "msg", "output_text", "text"),
    "function": ("function_call", "fc", "function_call_arguments", "arguments"),
    "custom": ("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
    TOOL_SEARCH: ("tool_search_call", "tsc", "", "arguments"),
}
# The fields of a request that its reply repeats.
_REPEATED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"),
    *("tool_choice", "tools", "top_logprobs", "truncation"),
}


class ResponsesReply(BlockReply):
    def __init__(self, service: Service, body: Responses, chat: bodies.Chat, request_id: str) -> None:
        super().__init__(service.model, chat)
        self._body, self._as_chat = body, ChatReply(service, chat, request_id)
        self._response: Json = {
            "id": f"resp_{request_id.removeprefix('resp_')}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model_name,
            "status": "in_progress",
            "store": False,
            "background": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._numbers, self._item_suffix = itertools.count(), uuid.uuid4().hex
        self._output: list[Json] = []  # The items that have closed.
        # The logprobs that no text has taken yet, and those of the open item.
        self._new_logprobs: list[Json] = []
        self._logprobs: list[Json] = []
        self._custom_input = ""  # What has been sent of the input of an open call of a custom tool.

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        if self._chat.logprobs or delta.completion:
            as_chat = self._as_chat.whole(generation, [delta])
            self._new_logprobs += (as_chat["choices"][0]["logprobs"] or {}).get("content", [])
            if delta.completion and "metrics" in as_chat:
                self._response["metrics"] = as_chat["metrics"]
        return self._numbered(super().chunks(generation, delta))

    def failed(self, failure: Failure) -> list[Json]:
        """Return both `error`, for which the openai SDK raises, and `response.failed`, which Codex reads."""
        events = [] if self.begun else self._start(None)
        code = "server_error" if failure.http_status >= 500 else "invalid_prompt"
        error = wire.RESPONSES.error(failure)["error"] | {"code": code}
        brief = {"code": code, "message": error["message"]}
        self._response |= {"status": "failed", "error": brief}
        events.append({"type": "error", **brief, "param": error["param"], "error": error})
        return self._numbered([*events, {"type": "response.failed", "response": self._snapshot()}])

    def _start(self, generation: Generation | None) -> list[Json]:
        given = self._body.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
        self._response |= dict.fromkeys(sorted(_REPEATED)) | given
        if generation:
            self._response |= {"temperature": generation.params.temperature, "top_p": generation.params.top_p}
        return [
            {"type": f"response.{step}", "response": self._snapshot()} for step in ("created", "in_progress")
        ]

    def _open(self, block: Block) -> list[Json]:
        self._logprobs, self._custom_input = [], ""
        item = self._item(block, "in_progress")
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            events.append(self._event(block, "content_part.added", part=self._part(block)))
        return events

    def _extend(self, block: Block, text: str) -> list[Json]:
        kind, extra = self._kind(block), {}
        if kind == "text":
            extra["logprobs"], self._new_logprobs = self._new_logprobs, []
            self._logprobs += extra["logprobs"]
        elif kind == "custom":
            text = _input_so_far(block.text)[len(self._custom_input) :]
            self._custom_input += text
        name = _ITEMS[kind][2]
        return [self._event(block, f"{name}.delta", delta=text, **extra)] if name and text else []

    def _close(self, block: Block, incomplete: bool) -> list[Json]:
        _, _, name, field = _ITEMS[self._kind(block)]
        if block.kind == "text":
            self._logprobs, self._new_logprobs = self._logprobs + self._new_logprobs, []
        item = self._item(block, "incomplete" if incomplete else "completed")
        self._output.append(item)
        if block.kind == "call":
            events = (
                [self._event(block, f"{name}.done", name=item["name"], **{field: item[field]})]
                if name
                else []
            )
        else:
            extra = {"logprobs": self._logprobs} if block.kind == "text" else {}
            events = [
                self._event(block, f"{name}.done", text=block.text, **extra),
                self._event(block, "content_part.done", part=self._part(block)),
            ]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _finish(self, generation: Generation, done: Completion) -> list[Json]:
        prompt, output = generation.prompt_tokens, generation.output_tokens
        # The parser works on text, so the reasoning is tokenized again to count it.
        reasoning = len(self._model.tokenizer.encode(done.reasoning, False)) if done.reasoning else 0
        self._response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, output)},
            "total_tokens": prompt + output,
        }
        if done.finish_reason == "stop":
            self._response["status"] = "completed"
        else:
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return [{"type": f"response.{self._response['status']}", "response": self._snapshot()}]

    def _result(self, generation: Generation, done: Completion) -> Json:
        return self._snapshot()

    def _snapshot(self) -> Json:
        return self._response | {"output": list(self._output)}

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _kind(self, block: Block) -> str:
        return self._body.functions[block.name].type if block.kind == "call" else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_ITEMS[self._kind(block)][1]}_{self._item_suffix}{block.index}"

    def _event(self, block: Block, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{name}", **place, **part, **fields}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {
            "type": "output_text",
            "text": block.text,
            "annotations": [],
            "logprobs": list(self._logprobs),
        }

    def _item(self, block: Block, status: str) -> Json:
        kind = self._kind(block)
        item: Json = {"type": _ITEMS[kind][0], "id": self._item_id(block), "status": status}
        if block.kind != "call":
            content = [] if status == "in_progress" else [self._part(block)]
            own: Json = {"role": "assistant"} if kind == "text" else {"summary": []}
            return item | own | {"content": content}
        if kind == TOOL_SEARCH:
            return item | {"call_id": block.id, "execution": "client", "arguments": as_arguments(block.text)}
        function = self._body.functions[block.name]
        item |= {"call_id": block.id, "name": function.name}
        if function.namespace:
            item["namespace"] = function.namespace
        if kind == "function":
            return item | {"arguments": block.text}
        # Half of a custom tool's input would look whole to a client, so a broken call ends with none.
        given = as_arguments(block.text).get(CUSTOM_INPUT)
        is_text = isinstance(given, str)
        return item | {"input": given if is_text else block.text if status == "completed" else ""}


def _input_so_far(arguments: str) -> str:
    """Return the input of a custom tool, as far as the unfinished arguments of its function have it."""
    with suppress(ValueError):
        given = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
        if isinstance(given, dict) and isinstance(text := given.get(CUSTOM_INPUT), str):
            return text
    return ""
