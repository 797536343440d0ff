"""What clients send is fitted to Mistral's chat templates. The templates here have their rules and habits."""

import random
import re
from types import SimpleNamespace

import pytest
from dialects import WRITTEN, Speaker, tokenizer

from specjax.checkpoint import Tokenizer
from specjax_serving.http_api.agents.messages_body import Messages
from specjax_serving.http_api.agents.responses_body import Responses

TEMPLATE = """
{%- set system_message = messages[0].content if messages[0].role == "system" else "" -%}
{%- for m in messages if m.role == "user" or (m.role == "assistant" and not m.tool_calls) -%}
    {{- raise_exception("Roles must alternate.") if (m.role == "user") != (loop.index % 2 == 1) -}}
{%- endfor -%}
{%- macro checked(id) -%}
    {{- id if id | length == 9 and id.isalnum() else raise_exception("Bad id.") -}}
{%- endmacro -%}
{%- for m in messages[1 if system_message else 0 :] -%}
    {%- if m.role == "user" -%}
        [INST]{{ system_message ~ "\\n\\n" if loop.last and system_message }}{{ m.content }}[/INST]
    {%- elif m.role == "assistant" -%}
        {{- m.content -}}
        {%- for call in m.tool_calls -%}[TOOL_CALLS]{{ call.function.arguments.a }}#{{ checked(call.id) }}
        {%- endfor -%}</s>
    {%- elif m.role == "tool" -%}
        [TOOL_RESULTS]{{ m.content }}#{{ checked(m.tool_call_id) }}
    {%- else -%}
        {{- raise_exception("Bad role.") -}}
    {%- endif -%}
{%- endfor -%}"""
WITHOUT_IDS = "{# [THINK] #}" + re.sub(r"#\{\{ checked.*?\}\}", "", TEMPLATE)
IDS = ["toolu_01A09q90qw90lq917835lq9", "call_1_same_end_of_id", "call_2_same_end_of_id", "1", "a-b_c.d:e"]


def render(*messages, template=TEMPLATE):
    return Tokenizer(tokenizer("mistral", "special")[0].copy_inner()).render_chat(messages, {}, template)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, **more):
    calls = [{"id": id, "function": {"name": "f", "arguments": {"a": n}}} for n, id in enumerate(ids)]
    return said("assistant", "", tool_calls=calls, **more)


def results(*ids):
    return [said("tool", str(n), tool_call_id=id) for n, id in enumerate(ids)]


def check_ids(prompt, count):
    """Each call has an id of its own, and its result has the same."""
    calls, answers = (re.findall(rf"{kind}\](\d)#(\w{{9}})", prompt) for kind in ("CALLS", "RESULTS"))
    assert sorted(calls) == sorted(answers) and len({id for _, id in calls}) == count


HI = said("user", "Hi")


@pytest.mark.parametrize("ids", [IDS, [None, None], ["", ""], [7, 8]], ids=str)
def test_any_ids_become_ids_that_the_template_takes(ids):
    turn = [HI, calling(*ids), *results(*ids)]
    check_ids(render(*turn), len(ids))
    assert render(*turn, said("assistant", "Done."), HI).startswith(render(*turn))


def test_the_ids_of_a_reply_reach_the_next_prompt_unchanged():
    for rng in None, random.Random(0):
        done = Speaker("mistral").say(WRITTEN["mistral"].reply, rng)
        ids = [call.id for call in done.tool_calls]
        assert re.findall(r"#(\w{9})", render(HI, done.message, *results(*ids))) == ids * 2


@pytest.mark.parametrize("api", [Messages, Responses])
def test_an_agents_ids_work_in_its_second_turn(api):
    if api is Messages:
        calls = [{"type": "tool_use", "id": id, "name": "f", "input": {"a": n}} for n, id in enumerate(IDS)]
        answers = [{"type": "tool_result", "tool_use_id": id, "content": str(n)} for n, id in enumerate(IDS)]
        history = [HI, said("assistant", calls), said("user", [*answers, {"type": "text", "text": "Go on."}])]
        body = {"system": "Be brief.", "messages": history, "max_tokens": 1}
    else:
        items = [{"type": "function_call", "name": "f", "arguments": f'{{"a": {n}}}'} for n in range(5)]
        items += [{"type": "function_call_output", "output": str(n)} for n in range(5)]
        history = [item | {"call_id": id} for item, id in zip(items, IDS * 2, strict=True)]
        body = {"instructions": "Be brief.", "input": [said("developer", "Rules."), HI, HI, *history]}
    prompt = render(*api.read(body).to_chat(SimpleNamespace(max_len=100)).messages)
    check_ids(prompt, len(IDS))
    assert "[INST]Be brief.\n\n" in prompt


def test_a_result_has_the_name_of_its_tool_for_the_oldest_templates():
    template = WITHOUT_IDS.replace("[TOOL_RESULTS]", "[TOOL_RESULTS]{{ m.name }}:")
    assert render(HI, calling("1"), *results("1"), template=template).endswith("[TOOL_RESULTS]f:0")


def test_the_system_message_outlasts_a_call():
    first = [said("system", "Be brief."), HI]
    assert render(*first) == "[INST]Be brief.\n\nHi[/INST]"
    assert render(*first, calling("1"), *results("1")).startswith(render(*first))


def test_the_roles_are_made_to_alternate():
    turns = [HI, HI, said("assistant", "A"), said("assistant", "B"), HI, calling("1"), *results("1"), HI]
    assert render(*turns, template=WITHOUT_IDS) == (
        "[INST]Hi\n\nHi[/INST]A\n\nB</s>[INST]Hi[/INST][TOOL_CALLS]0</s>[TOOL_RESULTS]0 </s>[INST]Hi[/INST]"
    )


def test_a_template_without_ids_gets_the_thinking_and_the_results_in_the_order_of_the_calls():
    prompt = render(HI, calling("a", "b", reasoning="Hm."), *results("a", "b")[::-1], template=WITHOUT_IDS)
    assert prompt.endswith("[THINK]Hm.[/THINK][TOOL_CALLS]0[TOOL_CALLS]1</s>[TOOL_RESULTS]0[TOOL_RESULTS]1")
