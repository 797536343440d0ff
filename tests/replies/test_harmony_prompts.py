"""Conversations on their way through a chat template that writes Harmony."""

import copy

import pytest
from channels import spell, tokenizer

from specjax import InputError

HI = {"role": "user", "content": "Hi"}


def render(*messages, **options):
    before = copy.deepcopy((messages, options))
    text = tokenizer()[0].render_chat(messages, options)
    assert (messages, options) == before
    return text


def after_hi(*messages, **options):
    return render(HI, *messages, **options).partition(spell("Hi[end]"))[2]


def calls(*names, **more):
    made = [{"id": name, "function": {"name": name, "arguments": '{"a":1}'}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": made, **more}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def exchange(name, text):
    return (
        f'[start]assistant to=functions.{name}[channel]commentary json[message]{{"a": 1}}[call]'
        f"[start]functions.{name} to=assistant[channel]commentary[message]{text}[end]"
    )


@pytest.mark.parametrize("results", [[("g", "2"), ("f", '"1"\n')], [(None, '"1"\n'), ("other", "2")]])
def test_each_call_is_followed_by_its_result(results):
    text = after_hi(calls("f", "g"), *(result(*pair) for pair in results))
    assert text == spell(exchange("f", '"1"\n') + exchange("g", "2") + "[start]assistant")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_thinking_and_text_stay_beside_a_call_until_an_answer_follows(key):
    turn = calls("f", content="Wait.", **{"thinking": None, key: "Hm."}), result("f", "1")
    thought = "[start]assistant[channel]analysis[message]Hm.[next][channel]commentary[message]Wait.[end]"
    assert after_hi(*turn) == spell(f"{thought}{exchange('f', '1')}[start]assistant")

    cut_off = {"role": "assistant", "content": "", key: "So"}
    assert after_hi(*turn, cut_off, HI, cut_off) == after_hi(*turn, HI)
    answer = "[start]assistant[channel]final[message]One.[end][start]user[message]Hi[next]"
    assert after_hi(*turn, cut_off | {"content": "One."}, HI) == spell(exchange("f", "1") + answer)


def test_an_answer_is_continued():
    begun = {"role": "assistant", "content": "It is", "reasoning": "Hm."}
    assert after_hi(begun, continue_final_message=True, enable_thinking=False) == spell(
        "[start]assistant[channel]analysis[message]Hm.[next][channel]final[message]It is"
    )


def test_all_instructions_reach_the_developers_message():
    system, developer = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
    for messages in ([system, developer, HI], [system, HI, developer]):
        assert render(*messages).endswith(spell("developer[message]A\n\nB[end][start]user[message]Hi[next]"))


def test_tools_need_no_description_and_no_parameters():
    level = {"properties": {"level": {"enum": [1, 2], "default": 1}}, "required": True}
    functions = [
        {"name": "f"},
        {"name": "g", "description": "G.", "parameters": level},
        {"name": "h", "parameters": '{"properties": {"a": {}}, "required": ["a"]}'},
    ]
    text = render(HI, tools=[{"type": "function", "function": function} for function in functions])
    assert spell("[message]|f:|g:G. level?=1|h: a[end]") in text


@pytest.mark.parametrize(
    ("options", "level", "thinks"),
    [
        ({"reasoning_effort": None}, "medium", True),
        ({"reasoning_effort": "minimal"}, "low", True),
        ({"reasoning_effort": "high"}, "high", True),
        ({"reasoning_effort": "xhigh"}, "high", True),
        ({"reasoning_effort": "none"}, "low", False),
        ({"enable_thinking": False}, "medium", False),
    ],
)
def test_an_effort_becomes_one_of_three_levels(options, level, thinks):
    text = render(HI, **options)
    assert text.startswith(spell(f"[start]system[message]{level}[end]"))
    assert text.endswith(spell("Hi[next]" if thinks else "Hi[next][channel]analysis[message][next]"))


def test_what_has_no_meaning_is_refused():
    with pytest.raises(InputError, match="one of none, minimal, low"):
        render(HI, reasoning_effort="hihg")
    with pytest.raises(InputError, match="No call"):
        render(HI, result("f", "1"))
    with pytest.raises(InputError, match="no place for the message with the role 'critic'"):
        render(HI, {"role": "critic", "content": "Bad."})
