"""The formats that differ between a maker's models, and the values that only some formats can hold."""

import json
import random

import pytest
from dialects import CALLS, DSML, MARKINGS, SAID, SCHEMAS, THOUGHT, WRITTEN, Speaker, declare, parts

from specjax.checkpoint import Tokenizer
from specjax.config import EngineConfig
from specjax.replies.parser import ReplyParser
from specjax.replies.reply_formats import ReplyFormats

STRICT = declare(SCHEMAS, strict=True)


def listed(**more):
    items = [{"name": name, "arguments": arguments, **more} for name, arguments in CALLS]
    return json.dumps(items, ensure_ascii=False)


def check(speaker, block):
    """The calls stream in pieces, and every grammar takes them as they are, but not with a wrong value."""
    for seed in range(5):
        assert parts(speaker.say(SAID + block, random.Random(seed))) == ("", SAID, CALLS)
        assert len(speaker.pieces) > 6
    for before, options in ("", {"choice": "required"}), (SAID, {"tools": STRICT}):
        assert speaker.allows(before + block, **options)
        assert not speaker.allows(before + block.replace("3", "0", 1), **options)
        assert not speaker.allows(before + block, parallel=False, **options)


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize("calls", [listed(), " " + listed(id="a1B2c4D5e")], ids=["Nemo", "7B"])
def test_older_mistral_models_write_a_list(marking, calls):
    check(speaker := Speaker("mistral", marking), "[TOOL_CALLS]" + calls)
    assert parts(speaker.say("[TOOL_CALLS]" + calls, parallel=False)) == ("", "", CALLS[:1])


def test_a_damaged_list_reads_alike_however_it_is_split():
    speaker, rng, made = Speaker("mistral"), random.Random(0), set()
    for _ in range(60):
        text = ("[TOOL_CALLS]" + listed(id="a1B2c4D5e")) * 2
        at, to = rng.randrange(len(text)), rng.randrange(len(text))
        text = text[:at] + text[to : to + rng.choice([0, 1, 30])] + text[at + rng.choice([1, 30]) :]
        whole = ReplyParser(speaker.request().parser_config)
        whole.feed(text)
        whole.finish(complete=True)
        assert parts(speaker.say(text, rng)) == parts(whole.whole), text
        made.add(len(whole.whole.tool_calls))
    assert made >= {2, 3, 4}


@pytest.mark.parametrize("marking", MARKINGS)
def test_glm45_has_line_feeds_and_takes_calls_without_them_too(marking):
    speaker, block = Speaker("glm47", marking, tool_call_parser="glm45"), WRITTEN["glm47"].block()
    check(speaker, block)
    for tag in "<tool_call>", "<arg_key>", "<arg_value>", "</tool_call>":
        block = block.replace(tag, "\n" + tag)
    check(speaker, block)


@pytest.mark.parametrize(
    ("template", "chosen"), [("<think>", "qwen3"), ("[THINK]", "mistral"), ("", "mistral")]
)
def test_the_parser_mistral_reads_the_first_magistrals_thinking_too(template, chosen):
    tokenizer = Tokenizer(Speaker("mistral").tokenizer.copy_inner())
    tokenizer.use_chat_template("[INST][TOOL_CALLS]" + template)
    config = EngineConfig(model="none", reasoning_parser="mistral")
    assert ReplyFormats(config, tokenizer, 500, [0]).reasoning_parser == chosen


@pytest.mark.parametrize("marking", MARKINGS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^A+$"}, {'false">"AA"': "AA"}, ['false">"B"', 'true">AA']),
        ({"type": ["string", "null"]}, {'true">null': "null", 'false">null': None}, ['false">1']),
        ({"type": ["string", "integer"]}, {'false">"1"': "1", 'false">1': 1}, ['false">1.5']),
        ({"type": "string"}, {'true"></a></': "</a></", 'true">': ""}, ['false">null', f'true">{DSML}']),
    ],
    ids=["a pattern", "or null", "or a number", "free"],
)
def test_dsml_holds_any_value_to_its_schema(marking, schema, good, bad):
    def reply(value):
        call = f'<~invoke name="f">\n<~parameter name="a" string="{value}</~parameter>\n</~invoke>'
        return f"<think>{THOUGHT}</think>" + WRITTEN["deepseek_v32"].block(call.replace("~", DSML))

    speaker = Speaker("deepseek_v32", marking)
    options = {"tools": declare({"f": {"properties": {"a": schema}}}), "choice": "required"}
    for text, value in good.items():
        assert speaker.allows(reply(text), **options)
        assert parts(speaker.say(reply(text), **options)) == (THOUGHT, "", [("f", {"a": value})])
    assert not any(speaker.allows(reply(text), **options) for text in bad)


def test_a_glm_choice_may_be_null():
    schema = {"properties": {"a": {"anyOf": [{"enum": ["b"]}, {"type": "null"}]}}}
    speaker, options = Speaker("glm47"), {"tools": declare({"f": schema}), "choice": "required"}
    reply = "<tool_call>f<arg_key>a</arg_key><arg_value>null</arg_value></tool_call>"
    assert speaker.allows(reply, **options) and parts(speaker.say(reply, **options))[2] == [
        ("f", {"a": None})
    ]
