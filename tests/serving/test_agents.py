"""Messages and Responses against a real server, through the SDKs. Chat completions are their oracle."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from random_load import FAILING
from served import named_events, wait_for

HI = [{"role": "user", "content": "Hi"}]
# The tiny template ends its prompt with the speaker, which so opens or closes the thinking.
THINKS, ANSWERS = (
    {"seed": 1, "chat_template_kwargs": {"speaker": marker}} for marker in ("<think>", "</think>")
)
ROUTES = {"messages": {"messages": HI, "max_tokens": 4}, "responses": {"input": "Hi", "max_output_tokens": 4}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Cairo"]
    days: int = pydantic.Field(ge=1, le=30)
    note: str = pydantic.Field(max_length=6)


BOOK = {"name": "book", "description": "Book a trip.", "parameters": Trip.model_json_schema()}


@pytest.fixture
def sdk(server):
    with server.openai() as client:
        yield client


@pytest.fixture
def claude(server):
    with server.anthropic() as client:
        yield client


def chat(sdk, messages, extra=ANSWERS, **options):
    return sdk.chat.completions.create(model="tiny", messages=messages, extra_body=extra, **options)


def message(claude, stream, extra=ANSWERS, **options):
    if not stream:
        return claude.messages.create(model="tiny", extra_body=extra, **options)
    with claude.messages.stream(model="tiny", extra_body=extra, **options) as events:
        return events.get_final_message()


def respond(sdk, stream, extra=ANSWERS, **options):
    """The response, which must be valid by the SDK's types, as must each event."""
    reply = sdk.responses.with_raw_response.create(model="tiny", stream=stream, extra_body=extra, **options)
    text = reply.http_response.read().decode()
    if not stream:
        return Response.model_validate_json(text)
    return pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(named_events(text))[-1].response


@pytest.fixture(scope="module")
def loop(server):
    """The two replies of a tool loop over chat completions."""
    history = [{"role": "system", "content": "Be brief."}, *HI]
    with server.openai() as sdk:
        tools = {"tools": [{"type": "function", "function": BOOK}], "parallel_tool_calls": False}
        first = chat(sdk, history, **tools, tool_choice="required", max_tokens=400)
        [call] = first.choices[0].message.tool_calls
        history += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Booked."}]
        second = chat(sdk, history, **tools, max_tokens=24)
    assert second.choices[0].message.content
    return call.function.arguments, second.choices[0].message.content, [first.usage, second.usage]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_messages_equals_chat(claude, loop, stream):
    arguments, text, usages = loop
    asked = {"system": "Be brief.", "tools": [{"name": "book", "input_schema": BOOK["parameters"]}]}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = message(claude, stream, messages=HI, **asked, tool_choice=choice, max_tokens=64_000)
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "book", json.loads(arguments))

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Booked."}
    asked["messages"] = [
        *HI,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = message(claude, stream, **asked, max_tokens=24)
    assert [block.text for block in second.content] == [text]
    for usage, right in zip((first.usage, second.usage), usages, strict=True):
        assert usage.cache_read_input_tokens == (right.prompt_tokens - 1) // 16 * 16 > 0
        assert usage.input_tokens + usage.cache_read_input_tokens == right.prompt_tokens
        assert usage.output_tokens == right.completion_tokens
    counted = claude.messages.count_tokens(model="tiny", **asked, extra_body=ANSWERS)
    assert counted.input_tokens == usages[1].prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_responses_equals_chat(sdk, loop, stream):
    arguments, text, usages = loop
    asked = {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **BOOK}],
        "parallel_tool_calls": False,
    }
    first = respond(sdk, stream, input="Hi", **asked, tool_choice="required", max_output_tokens=64_000)
    [call] = first.output
    assert (first.status, call.status, call.name, call.arguments) == (
        "completed",
        "completed",
        "book",
        arguments,
    )

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Booked."}
    second = respond(sdk, stream, input=[*HI, call, result], **asked, max_output_tokens=24)
    assert second.output_text == text
    for usage, right in zip((first.usage, second.usage), usages, strict=True):
        assert usage.input_tokens_details.cached_tokens == (right.prompt_tokens - 1) // 16 * 16 > 0
        assert (usage.input_tokens, usage.output_tokens) == (right.prompt_tokens, right.completion_tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_is_a_block_of_its_own(sdk, claude, stream):
    right = chat(sdk, HI, THINKS, max_tokens=20).choices[0].message.reasoning
    reply = message(claude, stream, THINKS, messages=HI, max_tokens=20, thinking={"type": "adaptive"})
    [block] = reply.content
    assert (block.type, block.thinking, reply.stop_reason) == (
        "thinking",
        right,
        "max_tokens",
    ) and block.signature
    reply = respond(sdk, stream, THINKS, input="Hi", max_output_tokens=20)
    [item] = reply.output
    assert (item.type, item.content[0].text, item.status) == ("reasoning", right, "incomplete")
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.usage.output_tokens_details.reasoning_tokens == 20
    hidden = respond(sdk, stream, THINKS | {"include_reasoning": False}, input="Hi", max_output_tokens=20)
    assert [item.type for item in hidden.output] == ["message"] and hidden.output_text == ""


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_sequence_is_reported(claude, stream):
    extra = ANSWERS | {"structured_outputs": {"regex": "one, two"}}
    reply = message(claude, stream, extra, messages=HI, max_tokens=20, stop_sequences=["x", ", "])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one", "stop_sequence", ", ")
    reply = message(claude, stream, extra, messages=HI, max_tokens=20)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one, two", "end_turn", None)


def test_an_unfinished_message_of_the_assistant_is_continued(sdk, claude):
    begun, extra = {"role": "assistant", "content": "Once"}, {"seed": 2}
    right = sdk.completions.create(
        model="tiny", prompt="<turn>user:Hi<turn>assistant:Once", max_tokens=9, seed=2
    )
    [block] = message(claude, False, extra, messages=[*HI, begun], max_tokens=9).content
    reply = respond(sdk, False, extra, input=[*HI, begun | {"status": "incomplete"}], max_output_tokens=9)
    assert block.text == reply.output_text == right.choices[0].text


def test_the_sdks_parse_structured_output(sdk, claude):
    asked = {"model": "tiny", "extra_body": ANSWERS}
    with sdk.responses.stream(input="Hi", text_format=Trip, **asked) as events:
        trip = events.get_final_response().output_parsed
    assert (
        isinstance(trip, Trip)
        and sdk.responses.parse(input="Hi", text_format=Trip, **asked).output_parsed == trip
    )
    schema = openai.pydantic_function_tool(Trip)["function"]["parameters"]
    config = {"format": {"type": "json_schema", "schema": schema}}
    [block] = claude.messages.create(messages=HI, max_tokens=400, output_config=config, **asked).content
    assert Trip.model_validate_json(block.text) == trip


@pytest.mark.parametrize("stream", [False, True])
def test_responses_have_the_logprobs_of_chat(sdk, stream):
    right = chat(sdk, HI, max_tokens=12, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    include = ["message.output_text.logprobs"]
    reply = respond(sdk, stream, input="Hi", max_output_tokens=12, include=include, top_logprobs=2)
    entries = reply.output[0].content[0].logprobs
    assert [(entry.bytes, len(entry.top_logprobs)) for entry in entries] == [
        (entry.bytes, 2) for entry in right
    ]
    assert [entry.logprob for entry in entries] == pytest.approx([entry.logprob for entry in right], abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_text_and_not_a_call_to_run(sdk, claude, stream):
    tool = {"name": "book", "input_schema": BOOK["parameters"]}
    asked = {
        "messages": HI,
        "tools": [tool],
        "tool_choice": {"type": "tool", "name": "book"},
        "max_tokens": 50,
    }
    reply = message(claude, stream, **asked)
    text = "".join(block.text for block in reply.content if block.type == "text")
    assert reply.stop_reason == "max_tokens" and text.startswith('<tool_call>\n{"name": "book"')
    tool = {"type": "function", **BOOK}
    reply = respond(sdk, stream, input="Hi", tools=[tool], tool_choice=tool, max_output_tokens=50)
    assert (reply.status, reply.output_text) == ("incomplete", text)
    assert {item.status for item in reply.output} == {"incomplete"}
    assert respond(sdk, False, input=[*HI, *reply.output, *HI], max_output_tokens=1).usage.output_tokens == 1


def test_a_prompt_that_is_too_long_has_the_words_and_the_code_that_clients_match(sdk, claude):
    long, start = [{"role": "user", "content": "a" * 50_000}], "This model's maximum context length is 50000"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        message(claude, True, messages=long, max_tokens=1)
    assert caught.value.body["error"]["message"].startswith(start)
    assert claude.messages.count_tokens(model="tiny", messages=long).input_tokens == 50_017

    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as caught:
            sdk.responses.create(model="tiny", input=long, stream=stream)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
        assert caught.value.body["message"].startswith(start)


def test_a_failure_in_a_stream_is_an_event_of_its_api(server, sdk, claude):
    extra = ANSWERS | {"structured_outputs": FAILING[1]}
    with pytest.raises(anthropic.APIStatusError, match="dead end") as caught:
        message(claude, True, extra, messages=HI, max_tokens=99)
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "invalid_request_error")
    with pytest.raises(openai.APIError, match="dead end"):
        list(sdk.responses.create(model="tiny", input="Hi", stream=True, extra_body=extra))
    reply = respond(sdk, True, extra, input="Hi")
    assert (reply.status, reply.error.code) == ("failed", "invalid_prompt")


@pytest.mark.parametrize("route", ROUTES)
def test_either_header_carries_the_key(server, route):
    for headers, status in (
        ({"x-api-key": "secret"}, 200),
        ({"x-api-key": "none", "Authorization": "Bearer secret"}, 200),
        ({"x-api-key": "secre"}, 401),
        ({"x-api-key": ""}, 401),
        ({}, 401),
    ):
        assert server.request(f"/v1/{route}?beta=true", ROUTES[route], headers)[0] == status


def test_every_refusal_of_messages_has_anthropics_shape(server):
    def refusal(path, body, headers=None):
        status, _, reply = server.request(path, body, headers)
        assert reply["type"] == "error" and reply["error"].keys() == {"type", "message"}
        return status, reply["error"]["type"]

    body = ROUTES["messages"]
    assert refusal("/v1/messages/count_tokens", body, {}) == (401, "authentication_error")
    assert refusal("/v1/messages", body | {"model": "claude"}) == (404, "not_found_error")
    assert refusal("/v1/messages/batches", body) == (404, "not_found_error")
    assert refusal("/v1/messages", b"{") == (400, "invalid_request_error")
    assert refusal("/v1/messages", b" " * (2**20 + 1)) == (413, "request_too_large")
    wait_for(server.is_idle)
    endless = {
        "model": "tiny",
        "prompt": "Hi",
        "max_tokens": 40_000,
        "n": 40,
        "extra_body": {"ignore_eos": True},
    }
    with server.openai() as sdk, sdk.completions.create(**endless, stream=True):
        assert refusal("/v1/messages", body) == (503, "overloaded_error")
    wait_for(server.is_idle)


def said(role, *blocks):
    return [*HI, {"role": role, "content": list(blocks)}]


@pytest.mark.parametrize(
    ("route", "fields", "says"),
    [
        ("messages", {"max_tokens": None}, "max_tokens is missing"),
        ("messages", {"max_tokens": 0}, "max_tokens=0"),
        ("messages", {"messages": []}, "messages="),
        ("messages", {"messages": HI * 10_001}, "at most 10000"),
        ("messages", {"messages": [{"role": "user", "content": ""}]}, "messages: The prompt is empty"),
        ("messages", {"messages": said("tool")}, "messages[1].role='tool'"),
        ("messages", {"messages": said("user", 5)}, "messages[1].content[0]=5"),
        ("messages", {"messages": said("user", IMAGE)}, "messages[1].content[0] has the type 'image'"),
        ("messages", {"messages": said("user", {"type": "tool_result"})}, "[0].tool_use_id is missing"),
        ("messages", {"messages": said("user", {"type": "tool_use"})}, "the role 'user' cannot have"),
        ("messages", {"system": [IMAGE]}, "system[0] has the type 'image'"),
        ("messages", {"stop_sequences": ["a"] * 65}, "stop_sequences has 65 entries"),
        ("messages", {"stop_sequences": [""]}, "stop_sequences=''"),
        ("messages", {"temperature": 3}, "temperature=3"),
        ("messages", {"n": 2}, "does not support n"),
        ("messages", {"mcp_servers": [{"name": "a"}]}, "does not support mcp_servers"),
        (
            "messages",
            {"tools": [{"type": "web_search_20250305"}]},
            "tools[0] has the type 'web_search_20250305'",
        ),
        ("messages", {"tools": [{"name": "a b"}]}, "tools[0] needs a name"),
        ("messages", {"tool_choice": {"type": "tool"}}, "tool_choice.name is missing"),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens=-2"),
        ("messages", {"output_config": {"effort": "all"}}, "output_config.effort is one of"),
        ("messages", {"output_config": {"format": {"schema": {"type": "x"}}}}, "use output_config.format"),
        ("responses", {"previous_response_id": "resp_1"}, "does not support previous_response_id"),
        ("responses", {"conversation": {"id": "1"}}, "does not support conversation"),
        ("responses", {"background": True}, "does not support background"),
        ("responses", {"prompt": {"id": "1"}}, "does not support prompt"),
        ("responses", {"input": None}, "input is missing"),
        ("responses", {"input": ""}, "input: The prompt is empty"),
        ("responses", {"input": [{"type": "reasoning"}]}, "input=[]"),
        ("responses", {"input": [{"role": "user"}]}, "input[0].content is missing"),
        ("responses", {"input": [{"id": "msg_1"}]}, "input[0] is an item_reference"),
        ("responses", {"input": [{"type": "computer_call"}]}, "input[0] has the type 'computer_call'"),
        ("responses", {"input": said("user", {"type": "input_image"})}, "input[1].content[0] has the type"),
        ("responses", {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id is missing"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens=0"),
        ("responses", {"min_tokens": 5}, "exceeds max_output_tokens=4"),
        ("responses", {"tools": [{"type": "function"}]}, "tools[0].name is missing"),
        ("responses", {"tools": [{"type": "function", "name": "f"}] * 2}, "same name"),
        ("responses", {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice names 'f'"),
        ("responses", {"tool_choice": "any"}, "tool_choice='any' is not valid: it should be 'auto'"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "tool_choice.type='web_search'"),
        ("responses", {"reasoning": {"effort": "all"}}, "reasoning.effort is one of"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format.schema is missing"),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "use text.format",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named_as_the_client_wrote_it(server, route, fields, says):
    status, _, reply = server.request(f"/v1/{route}", ROUTES[route] | {"stream": True} | fields)
    assert status == 400 and says in reply["error"]["message"], reply
    if route == "responses":
        assert reply["error"]["param"].split(".")[0] == next(iter(fields))
