"""Structured outputs, thinking and tool calls, against a real server and in `LLM`."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import grpc
import openai
import pydantic
import pytest
import tiny
from served import Server, wait_for
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto import vllm_engine_pb2_grpc

import specjax
from specjax.checkpoint import Checkpoint, Tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"
HI = [{"role": "user", "content": "Hi"}]
THINKS, ANSWERS = ({"chat_template_kwargs": {"speaker": marker}} for marker in ("<think>", "</think>"))


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Cairo"]
    days: int = pydantic.Field(ge=1, le=30)
    note: str = pydantic.Field(max_length=6)


TOOL = openai.pydantic_function_tool(Trip, name="book")


@pytest.fixture
def sdk(server):
    with server.openai() as client:
        yield client


@pytest.fixture
def asked():
    return {"model": "tiny", "messages": HI, "seed": 1, "max_tokens": 400, "extra_body": ANSWERS}


def test_the_sdks_parse_helper(sdk, asked):
    choices = sdk.chat.completions.parse(**asked, response_format=Trip, n=3).choices
    assert [(type(choice.message.parsed), choice.finish_reason) for choice in choices] == [(Trip, "stop")] * 3
    with sdk.chat.completions.stream(**asked, response_format=Trip) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choices[0].message.parsed


def test_a_tool_loop_of_two_turns(sdk, asked):
    forced = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    first = sdk.chat.completions.parse(**asked, **forced)
    message = first.choices[0].message
    [call] = message.tool_calls
    assert (first.choices[0].finish_reason, message.content, call.function.name) == (
        "tool_calls",
        None,
        "book",
    )
    assert isinstance(call.function.parsed_arguments, Trip)
    with sdk.chat.completions.stream(**asked, **forced) as stream:
        [streamed] = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls"
    assert [made.function.arguments for made in streamed.message.tool_calls] == [call.function.arguments]

    history = [*HI, message, {"role": "tool", "tool_call_id": call.id, "content": "Booked."}]
    second = sdk.chat.completions.create(**asked | {"messages": history, "max_tokens": 8}, tools=[TOOL])
    assert second.choices[0].message.content and not second.choices[0].message.tool_calls
    made = f'<tool_call>\n{{"name": "book", "arguments": {call.function.arguments}}}\n</tool_call>'
    added = f"assistant:{made}tool:Booked."  # The template has no place for a call but the text.
    assert second.usage.prompt_tokens - first.usage.prompt_tokens == 2 + len(added.encode())


def test_a_named_call_stops_and_a_cut_one_is_text(sdk, asked):
    tools = [{"type": "function", "function": {"name": "rest"}}, TOOL]
    asked |= {"tools": tools, "tool_choice": tools[0]}
    [choice] = sdk.chat.completions.create(**asked).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("stop", "{}")
    [choice] = sdk.chat.completions.create(**asked | {"max_tokens": 20}).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content == '<tool_call>\n{"name":'


def test_a_call_streams_in_pieces_and_a_cut_one_may_be_sent_back(sdk, asked):
    asked |= {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}

    def streamed(**changes):
        choices = [chunk.choices[0] for chunk in sdk.chat.completions.create(**asked | changes, stream=True)]
        pieces = [piece for choice in choices for piece in choice.delta.tool_calls or ()]
        assert [piece.function.name for piece in pieces] == ["book"] + [None] * (len(pieces) - 1)
        return "".join(piece.function.arguments for piece in pieces), choices[-1].finish_reason

    whole = sdk.chat.completions.create(**asked).choices[0].message.tool_calls[0].function.arguments
    assert streamed() == (whole, "tool_calls")
    cut, reason = streamed(max_tokens=len('<tool_call>\n{"name": "book", "arguments": {"city": "Os'))
    assert (cut, reason) == (whole[: len('{"city": "Os')], "length")

    call = {"id": "1", "type": "function", "function": {"name": "book", "arguments": cut}}
    history = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Bad JSON."}]
    assert streamed(messages=history)[1] == "tool_calls"


def test_thinking_comes_apart_on_both_protocols(server, sdk, asked, offline):
    right, asked = (
        offline(HI, seed=1, max_tokens=20, **THINKS).text,
        asked | {"extra_body": THINKS, "max_tokens": 20},
    )
    message = sdk.chat.completions.create(**asked).choices[0].message
    assert right and (message.reasoning, message.reasoning_content, message.content) == (right, right, None)
    deltas = [chunk.choices[0].delta for chunk in sdk.chat.completions.create(**asked, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == right
    with server.client() as client:
        [output] = client.generate(HI, seed=1, max_tokens=20, **THINKS).outputs
    assert (output.text, output.reasoning, output.content) == (right, right, "")


def test_completions_take_constraints(sdk):
    extra = {"structured_outputs": {"choice": ["yes", "no"]}}
    reply = sdk.completions.create(model="tiny", prompt="</think>", n=8, seed=0, extra_body=extra)
    assert {choice.text for choice in reply.choices} <= {"yes", "no"}


def test_grpc_and_the_library_agree(server, offline):
    options = {"seed": 2, "max_tokens": 400, **ANSWERS}
    constrained = options | {"structured_outputs": {"json": Trip, "disable_additional_properties": True}}
    calling = options | {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "book"}}}
    with server.client() as client:
        right = offline(HI, **constrained)
        assert client.generate(HI, **constrained).outputs[0].content == right.content == right.text
        Trip.model_validate_json(right.content)

        right = offline(HI, **calling)
        [call] = [call for piece in client.stream(HI, **calling) for call in piece.outputs[0].tool_calls]
        assert [(call.name, call.arguments)] == [(made.name, made.arguments) for made in right.tool_calls]
        result, options = (
            {"role": "tool", "tool_call_id": call.id, "content": "Done"},
            options | {"max_tokens": 9},
        )
        later = client.generate([*HI, {"role": "assistant", "tool_calls": [call]}, result], **options)
        assert later.outputs[0].text == offline([*HI, right.message, result], **options).text

        for bad, says in (
            ({"structured_outputs": {"regex": "("}}, "unclosed"),
            ({"tool_choice": "any"}, "any"),
        ):
            with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{says}"):
                client.generate(HI, **bad)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"choice": {"choices": ["ab", "cd"]}}, "ab|cd"),
        ({"grammar": 'root ::= "x" [a-c]'}, "x[a-c]"),
        ({"json_schema": '{"type": "boolean"}'}, "true|false"),
        ({"json_object": True, "max_tokens": 1}, "{"),
    ],
)
def test_vllms_service_takes_constraints(server, model, constraint, pattern):
    tokenizer = Tokenizer.load(Checkpoint.open(str(model)))

    def text(**fields):
        request = vllm.GenerateRequest(
            text="<think>", sampling_params={"max_tokens": 9, "seed": 0} | constraint | fields
        )
        with server.channel() as channel:
            [reply] = vllm_engine_pb2_grpc.VllmEngineStub(channel).Generate(
                request, metadata=[("authorization", "Bearer secret")]
            )
        return tokenizer.decode(list(reply.complete.output_ids), skip_special_tokens=True)

    assert re.fullmatch(pattern, text(grammar_from_first_token=True))
    assert not re.fullmatch(pattern, text())  # It is still thinking.


def test_a_grammar_that_fails_midway_fails_only_its_request(server, sdk, asked):
    dead_end = {"structured_outputs": {"grammar": "start: /[ab]/ X\nX: /[^\\s\\S]/"}}
    with pytest.raises(openai.BadRequestError, match="grammar"):
        sdk.chat.completions.create(**asked | {"extra_body": ANSWERS | dead_end}, timeout=20)
    wait_for(server.is_idle)


def test_a_template_gets_tools_and_earlier_calls_as_objects(target):
    tokenizer = Tokenizer.load(Checkpoint.open(str(target)))
    tokenizer.use_chat_template((EXAMPLES / "serving" / "chatml_tools.jinja").read_text())
    turn = {
        "role": "assistant",
        "content": None,
        "tool_calls": [specjax.ToolCall(0, "1", "f", '{"a":1}').to_dict()],
    }
    text = tokenizer.render_chat([*HI, turn], {"tools": [TOOL]})
    assert 'assistant\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>' in text
    assert json.dumps(TOOL["function"]) in text


def test_the_library_says_what_a_model_lacks(offline, near):
    with pytest.raises(specjax.InputError, match="Set tool_call_parser"):
        offline(HI, tools=[TOOL])
    with pytest.raises(specjax.InputError, match="needs a tokenizer"):
        specjax.generate(near, tiny.ids([5]), structured_outputs={"regex": "a"})


@pytest.mark.slow
def test_the_agent_and_the_parse_helper_on_real_weights():
    template = EXAMPLES / "serving" / "chatml_tools.jinja"
    flags = "-q", "int8", "--max-num-seqs", 2, "--max-model-len", 2048, "--chat-template", template
    with (
        Server(EXAMPLES / "drafters" / "smollm2-135m-eagle3", *flags) as server,
        server.until().openai() as sdk,
    ):
        command = [sys.executable, EXAMPLES / "serving" / "agent.py", f"{server.http}/v1"]
        result = subprocess.run(command, capture_output=True, text=True)
        print(result.stdout)
        assert re.match(r'get_weather\({"city": "Oslo"}\) -> .*\n.*snow', result.stdout), result.stderr
        messages = [
            {"role": "user", "content": "I will spend 12 days in Cairo. Give the city and the days as JSON."}
        ]
        reply = sdk.chat.completions.parse(model="", messages=messages, response_format=Trip, temperature=0)
        assert (reply.choices[0].message.parsed.city, reply.choices[0].message.parsed.days) == ("Cairo", 12)
