"""What agents send becomes the right chat, and any deltas become well-formed events. No server runs."""

import dataclasses
import json
import random
from types import SimpleNamespace

import anthropic
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from specjax import Completion, Delta, SamplingParams, SpeculationStats, ToolCall, ToolCallDelta
from specjax.checkpoint.messages import as_text
from specjax_serving.http_api import wire
from specjax_serving.http_api.agents.messages_body import Messages
from specjax_serving.http_api.agents.messages_reply import MessagesReply
from specjax_serving.http_api.agents.responses_body import Responses
from specjax_serving.http_api.agents.responses_reply import ResponsesReply
from specjax_serving.settings import ServerConfig

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FORMATS = SimpleNamespace(
    options_for=lambda effort: {"reasoning_effort": effort, "enable_thinking": True}, reasoning_parser="qwen3"
)
MODEL = SimpleNamespace(
    names=["tiny"],
    max_len=1000,
    engine=SimpleNamespace(inputs=SimpleNamespace(reply_formats=FORMATS)),
    loaded=SimpleNamespace(layout=SimpleNamespace(max_drafts=0)),
    tokenizer=SimpleNamespace(encode=lambda text, special: text.split()),
)
GENERATION = SimpleNamespace(
    params=SamplingParams(),
    prompt_tokens=20,
    cached_tokens=16,
    output_tokens=9,
    request_of=lambda index: None,
)


def summary(chat):
    """Each message as the template gets it: its role, its text, and any reasoning and calls."""
    return [
        (
            message["role"],
            message["content"],
            *filter(None, [message.get("reasoning"), message.get("tool_call_id")]),
            *((call["id"], *call["function"].values()) for call in message.get("tool_calls", [])),
        )
        for message in map(as_text, chat.messages)
    ]


def text(words, kind="text"):
    return {"type": kind, "text": words, "cache_control": {"type": "ephemeral"}}


def test_a_request_in_the_manner_of_claude_code():
    def tool(name):
        return {"name": name, "input_schema": SCHEMA, "defer_loading": True}

    image = {"type": "image", "source": {"type": "base64", "data": "AA=="}}
    turn = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        text("Looking."),
        {"type": "tool_use", "id": "1", "name": "Read", "input": {"path": "a"}},
        {"type": "tool_use", "id": "2", "name": "Read", "input": '{"path": "cut'},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [text("A cat:"), image]},
        {"type": "tool_result", "tool_use_id": "2", "is_error": True},
        text("Go on."),
    ]
    changes = [
        text("Hurry."),
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("Edit")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Bash"}},
    ]
    turns = {"assistant": turn, "user": results, "system": changes}
    body = {
        "system": [text("x-anthropic-billing-header: cch=1f3a;"), text("Be brief."), text("\nBe kind.")],
        "messages": [*HI, *({"role": role, "content": content} for role, content in turns.items())],
        "tools": [tool("Read"), tool("Bash")],
        "max_tokens": 32_000,
        "metadata": {"user_id": "1"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    }
    chat = Messages.read(body).to_chat(MODEL)
    assert summary(chat) == [
        ("system", "Be brief.\nBe kind."),
        ("user", "Hi"),
        ("assistant", "Looking.", "Hm.", ("1", "Read", {"path": "a"}), ("2", "Read", {})),
        ("tool", "A cat:\n[image left out: only text can be read]", "1"),
        ("tool", "", "2"),
        ("user", "Go on."),
        ("system", "Hurry."),
    ]
    assert chat.parse_tools().schemas == {"Read": SCHEMA, "Edit": SCHEMA}
    assert (chat.max_tokens, chat.continue_final_message) == (1000, None)


def test_a_request_in_the_manner_of_codex():
    def function(name):
        return {"type": "function", "name": name, "parameters": SCHEMA, "strict": False}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [function("late")]},
        {"type": "message", "role": "developer", "content": [text("Rules.", "input_text")]},
        *HI,
        {
            "type": "reasoning",
            "summary": [],
            "content": [text("Hm.", "reasoning_text")],
            "encrypted_content": "x",
        },
        {"type": "message", "role": "assistant", "content": [text("Looking.", "output_text")]},
        {
            "type": "function_call",
            "call_id": "1",
            "namespace": "files",
            "name": "read",
            "arguments": '{"a": "\\ud800"}',
        },
        {"type": "function_call", "call_id": "2", "name": "shell", "arguments": '{"path": "cut'},
        {"type": "custom_tool_call", "call_id": "3", "name": "patch", "input": "+a"},
        {"type": "tool_search_call", "call_id": "4", "arguments": {"query": "q"}},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_image", "image_url": "data:,"}],
        },
        {"type": "custom_tool_call_output", "call_id": "3", "output": "Done."},
        {"type": "tool_search_output", "call_id": "4", "tools": [function("found")]},
    ]
    body = {
        "instructions": "Be brief.",
        "input": items,
        "tools": [
            function("shell"),
            {"type": "web_search"},
            {"type": "custom", "name": "patch", "format": grammar},
            {"type": "namespace", "name": "files", "tools": [function("read")]},
            {"type": "tool_search", "execution": "client"},
        ],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "previous_response_id": None,
    }
    chat = Responses.read(body).to_chat(MODEL)
    calls = [
        ("1", "files__read", {"a": "?"}),
        ("2", "shell", {}),
        ("3", "patch", {"input": "+a"}),
        ("4", "tool_search", {"query": "q"}),
    ]
    assert summary(chat) == [
        ("system", "Be brief."),
        ("developer", "Rules."),
        ("user", "Hi"),
        ("assistant", "Looking.", "Hm.", *calls),
        ("tool", "[input_image left out: only text can be read]", "1"),
        ("tool", "Done.", "3"),
        ("tool", "Tools found: found.", "4"),
    ]
    tools = chat.parse_tools()
    assert list(tools.schemas) == ["shell", "patch", "files__read", "tool_search", "late", "found"]
    assert "start: /.+/" in tools.declared[1]["function"]["description"]
    assert (chat.reasoning_effort, chat.max_tokens, chat.truncate_prompt_tokens) == ("low", None, None)
    for choice, names in (
        ({"type": "function", "name": "read"}, ["files__read"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [function("late")]}, ["late"]),
    ):
        tools = Responses.read(body | {"tool_choice": choice}).to_chat(MODEL).parse_tools()
        assert tools.forced and list(tools.schemas) == names
    cut = Responses.read(body | {"truncation": "auto", "max_output_tokens": 100}).to_chat(MODEL)
    assert cut.truncate_prompt_tokens == 900


@pytest.mark.parametrize(
    ("thinking", "effort", "options", "budget"),
    [
        (None, None, {}, None),
        ({"type": "disabled"}, "none", {}, None),
        ({"type": "adaptive"}, None, {"enable_thinking": True}, None),
        ({"type": "enabled", "budget_tokens": 31_999}, None, {"enable_thinking": True}, 31_999),
    ],
)
def test_thinking_is_switched_and_limited(thinking, effort, options, budget):
    query = (
        Messages.read({"messages": HI, "max_tokens": 9, "thinking": thinking}).to_chat(MODEL).to_query(MODEL)
    )
    assert (query.prompts[0].reasoning_effort, query.prompts[0].template_options) == (effort, options)
    assert query.sampling.get("thinking_token_budget") == budget


@pytest.mark.parametrize("kind", [Messages, Responses])
def test_vllms_extra_fields_reach_the_query(kind):
    sampling = {"max_tokens": 9, "min_tokens": 2, "top_k": 3, "bad_words": ["a"], "thinking_token_budget": 4}
    body = {"messages": HI, "input": "Hi", "cache_salt": "s", "priority": -1, **sampling}
    query = kind.read(body).to_chat(MODEL).to_query(MODEL)
    assert (query.cache_salt, query.priority, query.sampling) == ("s", -1, sampling)


def scripted_deltas(rng):
    """A reply's deltas, cut and joined at random. Its calls may break, and the last may be cut off."""

    def pieces(whole):
        cuts = sorted(rng.sample(range(len(whole) + 1), min(3, len(whole))))
        return [whole[a:b] for a, b in zip([0, *cuts], [*cuts, len(whole)], strict=True)]

    steps = [("reasoning", piece) for piece in pieces("Let me see.") * rng.randrange(2)]
    for index in range(rng.randrange(4)):
        steps += [("content", piece) for piece in pieces("Next: ") * rng.randrange(2)]
        id, name, is_whole = f"call_{index}", rng.choice(["write", "patch"]), rng.random() < 0.7
        arguments = json.dumps({"input": f'{index} "é😀"\n'}, ensure_ascii=rng.random() < 0.5)
        written = arguments if is_whole else arguments[: rng.choice([0, 12, -1])]
        for at, piece in enumerate(pieces(written)):
            steps.append(("tool_call_deltas", [ToolCallDelta(index, id, None if at else name, piece)]))
        steps.append(
            ("tool_calls", [ToolCall(index, id, name, arguments)]) if is_whole else ("content", "<raw>")
        )

    def joined(part):
        fields = {"reasoning": "", "content": "", "tool_calls": [], "tool_call_deltas": []}
        for name, value in part:
            fields[name] += value
        return Delta(0, "", [], None, [], None, **fields)

    whole, reason = joined(steps), rng.choice(["stop", "stop", "length"])
    parsed = whole.reasoning, whole.content, whole.tool_calls
    done = Completion(0, "", [], reason, None, None, SpeculationStats(), *parsed)
    *deltas, last = map(joined, pieces(steps) if rng.random() < 0.5 else [*([step] for step in steps), []])
    return [*deltas, dataclasses.replace(last, completion=done)], dataclasses.replace(whole, completion=done)


def stream_and_whole(new_reply, seed):
    """The events for random deltas as they go over the wire, the unstreamed reply, and the completion."""
    (deltas, whole), reply = scripted_deltas(random.Random(seed)), new_reply()
    events = [
        event for delta in deltas for event in json.loads(wire.to_json(reply.chunks(GENERATION, delta)))
    ]
    return events, new_reply().whole(GENERATION, [whole]), whole.completion


def is_json(given):
    try:
        json.loads(given)
    except ValueError:
        return False
    return True


def test_the_events_of_messages_join_to_the_whole_reply():
    chat = Messages.read({"messages": HI, "max_tokens": 9}).to_chat(MODEL)
    check, broken = pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python, 0
    for seed in range(300):
        events, whole, done = stream_and_whole(lambda: MessagesReply(MODEL, chat, "1"), seed)
        start, *middle, end, stop = check(events)
        assert (start.type, end.type, stop.type) == ("message_start", "message_delta", "message_stop")
        blocks, is_open = [], False
        for event in middle:
            assert is_open != (event.type == "content_block_start")
            is_open = event.type != "content_block_stop"
            if event.type == "content_block_start":
                blocks.append([event.content_block, ""])
            elif is_open and event.delta.type != "signature_delta":
                [piece] = event.delta.model_dump(exclude={"type"}, exclude_none=True).values()
                blocks[-1][1] += piece
            assert event.index == len(blocks) - 1
        assert not is_open and blocks
        for kind, right in (("thinking", done.reasoning), ("text", done.content)):
            assert "".join(joined for block, joined in blocks if block.type == kind) == right
            assert "".join(block.get(kind, "") for block in whole["content"]) == right
        # Clients take a call without any input as one with an empty object.
        shown = [
            (block.id, block.name, joined or "{}") for block, joined in blocks if block.type == "tool_use"
        ]
        right = [(call.id, call.name, call.arguments) for call in done.tool_calls]
        assert [call for call in shown if is_json(call[2])] == right
        made = [(block["id"], block["input"]) for block in whole["content"] if block["type"] == "tool_use"]
        assert made == [(id, json.loads(arguments)) for id, _, arguments in right]
        assert (end.delta.stop_reason == "tool_use") == (
            done.finish_reason == "stop" and shown == right != []
        )
        assert shown != right or end.delta.stop_reason == whole["stop_reason"]
        broken += shown != right
    assert broken > 30


def test_the_events_of_responses_join_to_the_whole_reply():
    write = {"type": "function", "name": "write", "parameters": SCHEMA, "strict": False}
    body = Responses.read({"input": "Hi", "tools": [write, {"type": "custom", "name": "patch"}]})
    service, chat = SimpleNamespace(model=MODEL, config=ServerConfig()), body.to_chat(MODEL)
    check, broken = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python, 0
    for seed in range(300):
        events, whole, done = stream_and_whole(lambda: ResponsesReply(service, body, chat, "1"), seed)
        assert [event.sequence_number for event in check(events)] == list(range(len(events)))
        created, _, *middle, last = events
        status = "completed" if done.finish_reason == "stop" else "incomplete"
        assert (created["response"]["output"], last["type"]) == ([], f"response.{status}")
        items, current, joined = [], None, ""
        for event in middle:
            assert event["output_index"] == len(items)
            assert (current is None) == (event["type"] == "response.output_item.added")
            if current is None:
                current, joined = event["item"]["id"], ""
            elif item := event.get("item"):
                final = (
                    item["content"][0]["text"]
                    if "content" in item
                    else item.get("arguments", item.get("input"))
                )
                is_broken = "call_id" in item and item["status"] == "incomplete"
                assert item["id"] == current and (not is_json(final) if is_broken else final == joined)
                assert not (is_broken and item.get("input"))
                items, current, broken = [*items, item], None, broken + is_broken
            else:
                assert event["item_id"] == current
                joined += event.get("delta", "")
        assert items == last["response"]["output"] and len({item["id"] for item in items}) == len(items)
        right = [
            (call.id, call.arguments if call.name == "write" else json.loads(call.arguments)["input"])
            for call in done.tool_calls
        ]
        for output in (items, whole["output"]):
            for kind, words in (("reasoning", done.reasoning), ("message", done.content)):
                assert "".join(item["content"][0]["text"] for item in output if item["type"] == kind) == words
            calls = [item for item in output if "call_id" in item and item["status"] == "completed"]
            assert [(item["call_id"], item.get("arguments", item.get("input"))) for item in calls] == right
    assert broken > 30


def test_a_call_is_sent_piece_by_piece_under_the_name_that_the_client_gave():
    files = {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}
    body = Responses.read({"input": "Hi", "tools": [files, {"type": "tool_search", "execution": "client"}]})
    reply = ResponsesReply(
        SimpleNamespace(model=MODEL, config=ServerConfig()), body, body.to_chat(MODEL), "1"
    )

    def last_event(piece, calls=()):
        return reply.chunks(GENERATION, Delta(0, "", [], None, [], None, "", "", list(calls), [piece]))[-1]

    item = last_event(ToolCallDelta(0, "a", "files__patch", '{"inp'))["item"]
    assert (item["type"], item["namespace"], item["name"]) == ("custom_tool_call", "files", "patch")
    assert last_event(ToolCallDelta(0, "a", None, 'ut": "one'))["delta"] == "one"
    assert last_event(ToolCallDelta(0, "a", None, "\\ntwo"))["delta"] == "\ntwo"
    search = 1, "b", "tool_search", '{"query": "q"}'
    item = last_event(ToolCallDelta(*search), [ToolCall(*search)])["item"]
    assert (item["type"], item["call_id"], item["arguments"]) == ("tool_search_call", "b", {"query": "q"})
