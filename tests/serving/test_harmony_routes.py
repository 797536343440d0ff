"""Harmony on every protocol, against a real server whose drafter is on. The library is the oracle.

The model is random. A grammar keeps it to the format, and `logit_bias` makes it think for as long as it may.
"""

import json
import re

import channels
import pytest
import tiny
import tokenizers
import transformers
from channels import spell
from served import Server

SYSTEM, HI = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Cairo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "book", "parameters": SCHEMA}}]
CALLING = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
CITY, THOUGHT = SCHEMA | {"additionalProperties": False}, "aaaaa"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer of the tiny model's size. Three markers take the place of bytes that UTF-8 never has."""
    alphabet = sorted(set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) - set("\xf8\xf9\xfa"))
    markers = channels.MARKERS[1:]
    markers.insert(tiny.EOS, channels.MARKERS[0])
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(markers + alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(markers)
    folder = tmp_path_factory.mktemp("harmony")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=channels.TEMPLATE)
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(flags, folder):
    with Server(*flags, "--tokenizer", folder) as running:
        yield running.until()
        assert "Reasoning parser: openai_gptoss. Tool call parser: openai." in running.log
        assert not re.search("Traceback|failed with", running.log)


@pytest.fixture(scope="module")
def sampling(folder):
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    bias = {ids["a"]: 100, ids["<|message|>"]: 60, ids["<|channel|>"]: 30, ids["<|call|>"]: 30}
    return {"seed": 1, "logit_bias": bias, "thinking_token_budget": len(THOUGHT)}


@pytest.fixture(scope="module")
def loop(offline, folder, sampling):
    """The library's call, its answer after the call's result, and the length of the second prompt."""
    options = sampling | {"tokenizer": str(folder), "max_tokens": 200}
    first = offline([SYSTEM, HI], **options, **CALLING)
    [call] = first.tool_calls
    assert (first.reasoning, first.content, first.finish_reason) == (THOUGHT, "", "stop")
    assert json.loads(call.arguments)["city"] in ("Oslo", "Cairo")

    history = [SYSTEM, HI, first.message, {"role": "tool", "tool_call_id": call.id, "content": "Booked."}]
    second = offline(history, **options, tools=TOOLS, tool_choice="none", structured_outputs={"json": CITY})
    assert (second.reasoning, json.loads(second.content).keys()) == (THOUGHT, {"city"})
    prompt = spell(
        "[start]system[message]medium[end][start]developer[message]Be brief.|book: city[end]"
        f"[start]user[message]Hi[next][channel]analysis[message]{THOUGHT}[next] to=functions.book"
        f"[channel]commentary json[message]{call.arguments}[call]"
        "[start]functions.book to=assistant[channel]commentary[message]Booked.[next]"
    )
    return call.arguments, second.content, len(re.sub(r"<\|\w+\|>", ".", prompt))


def test_chat_completions(server, sampling, loop):
    arguments, answer, length = loop
    asked = {"model": "tiny", "messages": [SYSTEM, HI], "extra_body": sampling}
    with server.openai() as sdk:
        [first] = sdk.chat.completions.create(**asked, **CALLING).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, first.message.content) == ("tool_calls", None)
        assert (first.message.reasoning, call.function.arguments) == (THOUGHT, arguments)
        deltas = [
            chunk.choices[0].delta for chunk in sdk.chat.completions.create(**asked, **CALLING, stream=True)
        ]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == THOUGHT
        assert "".join(p.function.arguments for delta in deltas for p in delta.tool_calls or ()) == arguments

        asked["messages"] += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "Booked."}]
        format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        second = sdk.chat.completions.create(**asked, tools=TOOLS, tool_choice="none", response_format=format)
    assert (second.choices[0].message.content, second.usage.prompt_tokens) == (answer, length)


def test_responses(server, sampling, loop):
    arguments, answer, length = loop
    tools = [{"type": "function", "name": "book", "parameters": SCHEMA}]
    asked = {"model": "tiny", "instructions": "Be brief.", "tools": tools, "extra_body": sampling}
    with server.openai() as sdk:
        with sdk.responses.stream(
            **asked, input=[HI], tool_choice="required", parallel_tool_calls=False
        ) as s:
            first = s.get_final_response()
        thought, call = first.output
        assert (thought.content[0].text, call.arguments) == (THOUGHT, arguments)
        assert first.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Booked."}
        text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
        second = sdk.responses.create(
            **asked, input=[HI, thought, call, result], tool_choice="none", text=text
        )
    assert (second.output_text, second.usage.input_tokens) == (answer, length)


def test_messages(server, sampling, loop):
    arguments, answer, length = loop
    asked = {
        "model": "tiny",
        "system": "Be brief.",
        "tools": [{"name": "book", "input_schema": SCHEMA}],
        "max_tokens": 200,
        "thinking": {"type": "enabled", "budget_tokens": len(THOUGHT)},
        "extra_body": {name: sampling[name] for name in ("seed", "logit_bias")},
    }
    with server.anthropic() as claude:
        choice = {"type": "any", "disable_parallel_tool_use": True}
        with claude.messages.stream(**asked, messages=[HI], tool_choice=choice) as events:
            first = events.get_final_message()
        thought, call = first.content
        assert (first.stop_reason, thought.thinking, call.input) == (
            "tool_use",
            THOUGHT,
            json.loads(arguments),
        )

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Booked."}
        history = [HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        output = {"format": {"type": "json_schema", "schema": CITY}}
        second = claude.messages.create(
            **asked, messages=history, tool_choice={"type": "none"}, output_config=output
        )
    assert second.content[1].text == answer
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == length


def test_grpc(server, sampling, loop):
    arguments, answer, _ = loop
    with server.client() as client:
        [first] = client.generate([SYSTEM, HI], **sampling, **CALLING).outputs
        [call] = first.tool_calls
        assert (first.reasoning, first.content, call.arguments) == (THOUGHT, "", arguments)
        history = [
            SYSTEM,
            HI,
            {"role": "assistant", "reasoning": first.reasoning, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call.id, "content": "Booked."},
        ]
        answering = {"tools": TOOLS, "tool_choice": "none", "structured_outputs": {"json": CITY}}
        pieces = [piece.outputs[0] for piece in client.stream(history, **sampling, **answering)]
    assert "".join(piece.content for piece in pieces) == answer


def test_an_effort_reaches_the_prompt_or_is_refused(server):
    body = {"messages": [HI], "max_tokens": 1, "return_prompt_text": True}
    _, _, reply = server.request("/v1/chat/completions", body | {"reasoning_effort": "none"})
    assert reply["prompt_text"].startswith(spell("[start]system[message]low[end]"))
    assert reply["prompt_text"].endswith(spell("[channel]analysis[message][next]"))
    status, _, reply = server.request("/v1/chat/completions", body | {"reasoning_effort": "hihg"})
    assert (status, reply["error"]["param"]) == (400, "reasoning_effort")


def test_the_command_prints_no_headers(run, target, folder, sampling):
    asked = sampling | {"structured_outputs": {"choice": ["Oslo"]}, "max_tokens": 60}
    flags = [f"--{key.replace('_', '-')}={json.dumps(value)}" for key, value in asked.items()]
    out = run("generate", target, "Hi", "--tokenizer", folder, "-n", 2, *flags).out
    assert out == f"{THOUGHT}\n\nOslo\n\n--- sample 2 ---\n{THOUGHT}\n\nOslo\n"
