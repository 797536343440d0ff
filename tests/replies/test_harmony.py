"""gpt-oss's Harmony format: parsing replies, constraining them, and limiting their thinking."""

import json
import random

import dialects
import jsonschema
import numpy as np
import pytest
from channels import MARKERS, Speaker, spell
from dialects import CALLS, SAID, SCHEMAS, THOUGHT, check_pieces, declare, parts

from specjax import InputError
from specjax.replies.formats.cursor import Cursor

ARGUMENTS = [json.dumps(arguments, ensure_ascii=False, separators=(",", ":")) for _, arguments in CALLS]
THINK, FINAL = f"[channel]analysis[message]{THOUGHT}[next]", f"[channel]final[message]{SAID}"
PREAMBLE = f"[channel]commentary[message]{SAID}[next]"
WEATHER = f"[channel]commentary to=functions.weather [constrain]json[message]{ARGUMENTS[0]}"
ADD = f" to=functions.add.all[channel]commentary json[message]{ARGUMENTS[1]}"
REPLY = f"{THINK}{PREAMBLE}{WEATHER}[next]{ADD}[call]"
STRICT = declare(SCHEMAS, strict=True)
NAMED = {"type": "function", "function": {"name": "weather"}}
YES = {"structured_outputs": {"choice": ["yes"]}}


@pytest.fixture(scope="module")
def speaker():
    return Speaker()


def hear(speaker, reply, **options):
    """Return a reply's parts, which must be the same however its tokens or its characters are split."""
    rng = random.Random(reply)
    found = parts(speaker.say(reply, **options))
    assert parts(speaker.say(reply, rng, skip_special_tokens=False, **options)) == found
    for most in (1, 9, 1000):
        parser, text = speaker.request(**options).parser_config.new_parser(), spell(reply)
        while text:
            size = rng.randint(1, most)
            parser.feed(text[:size])
            text = text[size:]
        parser.finish(complete=True)
        assert parts(parser.whole) == found
        check_pieces(parser.release().tool_call_deltas, parser.whole.tool_calls)
    return found


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (THINK + FINAL, (THOUGHT, SAID, [])),
        (FINAL + "[end]", ("", SAID, [])),
        (REPLY, (THOUGHT, SAID, CALLS)),
        (THINK * 2 + PREAMBLE + FINAL, (f"{THOUGHT}\n{THOUGHT}", f"{SAID}\n{SAID}", [])),
        ("[channel]analysis[message][next][channel]final [constrain]json[message] {}\n", ("", " {}\n", [])),
        # A missing or a surplus marker.
        ("[channel]analysis[message]a[end][channel]final[message]b", ("a", "b", [])),
        ("[channel]analysis[message]a[channel]final[message]b[message]c", ("a", "bc", [])),
        ("[channel]analysis[message]a[start]assistant[start]assistantfinal[message]b", ("a", "b", [])),
        ("[channel]analysis[message]a[end]final[message]b", ("a", "b", [])),
        ("[message]b", ("", "b", [])),
        ("[channel]finalIt is 4.", ("", "It is 4.", [])),
        ("I cannot help.", ("", "I cannot help.", [])),
        # A false start, or a garbled channel.
        ("[channel]We need to look.[next]" + FINAL, ("We need to look.", SAID, [])),
        ("[channel]commentary to=assistant[channel]analysis[message]a[next]" + FINAL, ("a", SAID, [])),
        ("[channel]commentary?[message]b", ("", "b", [])),
        # Messages to what is not one of the tools, and from other roles.
        ("[channel]analysis to=python code[message]1 + 1[call]", ("1 + 1", "", [])),
        ('[channel]commentary to=browser.search[message]{"q":1}[call]', ("", '{"q":1}', [])),
        ('[channel]analysis to=functions.nope[message]{"q":1}[call]', ("", '{"q":1}', [])),
        (
            WEATHER + "[end][start]functions.weather to=assistant[channel]commentary[message]{}",
            ("{}", "", CALLS[:1]),
        ),
        (FINAL + "[end][start]user[message]a[end]user asks[channel]final[message]b", ("a", f"{SAID}\nb", [])),
        # A garbled call takes nothing with it.
        ('[channel]analysis to=weather[message]{"city":"Os[next]' + FINAL, ("", f'{{"city":"Os\n{SAID}', [])),
        (f"[channel]commentary to=weather[message][1][next]{WEATHER}", ("", "[1]", CALLS[:1])),
        ("[channel]commentary to=functions.add.all[message][call]", ("", "", [("add.all", {})])),
        ("[channel]commentary to=weather[message]{'days': 1,}}", ("", "{'days': 1,}}", [])),
        ('[channel]commentary to=weather[message]{"days": 1,}}', ("", "", [("weather", {"days": 1})])),
        ('[channel]commentary to=weather[message]{"a":"[end]"}', ("", "", [("weather", {"a": "<|end|>"})])),
    ],
)
def test_a_reply_comes_apart(speaker, reply, right):
    assert hear(speaker, reply) == right


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather[channel]commentary[message]",
        " to=functions.weather[channel]analysis [constrain]json[message]",
        "[channel]commentary to=functions.weather[constrain]json[message]",
        "[channel]analysis to=functions.weather code[message]",
        "[channel]final to=functions.weather json[message]",
        "[channel]commentary to=functions.weather[channel]commentary json[message]",
        " to=functions.weather[channel]commentary to=functions.weather[message]",
        "[channel]commentary to=assistant[channel]commentary to=functions.weather[message]",
        "[channel]commentary to=weather[message]",
        "[channel]commentary [constrain]functions.weather[message]",
        "[channel]commentary to=functions.weather [constrain]json",
    ],
)
def test_a_call_has_many_headers(speaker, header):
    assert hear(speaker, f"{THINK}{header}{ARGUMENTS[0]}[call]") == (THOUGHT, "", CALLS[:1])


def test_any_jumble_parses_alike_and_leaks_no_marker(speaker):
    words = ["analysis", "final", "commentary", " to=functions.weather", "assistant", " a <", "{", "}", '"']
    words += [*MARKERS[2:], "[message]", "[next]", ARGUMENTS[0], WEATHER, THINK]
    rng, calls = random.Random(0), 0
    for _ in range(150):
        reasoning, content, made = hear(speaker, "".join(rng.choices(words, k=rng.randint(1, 9))))
        assert "<|" not in reasoning + content
        calls += len(made)
    assert calls > 20


def test_a_reply_may_be_cut_off_anywhere(speaker):
    tokens, counts = speaker.encode(REPLY), set()
    for length in range(1, len(tokens)):
        done = speaker.say(tokens, max_tokens=length)
        reasoning, content, calls = parts(done)
        assert done.finish_reason == "length" and calls == CALLS[: len(calls)]
        assert THOUGHT.startswith(reasoning.rstrip("\ufffd"))
        assert f"{SAID}\n{ARGUMENTS[len(calls)]}".startswith(content.rstrip("\ufffd"))
        counts.add(len(calls))
    assert counts == {0, 1} and content.endswith(ARGUMENTS[1])


def test_arguments_stream_and_each_character_is_read_once(speaker, monkeypatch):
    joined, text = [], Cursor.text.fget
    monkeypatch.setattr(Cursor, "text", property(lambda self: joined.append(1) or text(self)))
    parser = speaker.request().parser_config.new_parser()
    parser.feed(spell('[channel]commentary to=functions.weather[message]{"city":"'))
    assert [(p.name, p.arguments) for p in parser.release().tool_call_deltas] == [("weather", '{"city": "')]
    for _ in range(100):
        parser.feed("ab")
        assert [piece.arguments for piece in parser.release().tool_call_deltas] == ["ab"]
    assert not joined


def test_what_ends_a_reply():
    speaker = Speaker(eos=[2])  # This checkpoint wrongly lists `<|end|>`, and neither of the others.
    for end in ("[call]", "[return]"):
        done = speaker.say(f"{THINK}{WEATHER}{end}[start]assistant{FINAL}")
        assert (done.finish_reason, parts(done)) == ("stop", (THOUGHT, "", CALLS[:1]))
    assert parts(speaker.say(REPLY, parallel=False)) == (THOUGHT, SAID, CALLS[:1])
    assert parts(speaker.say(THINK + FINAL, stop=["twice"])) == (THOUGHT.partition("twice")[0], "", [])
    tokens = speaker.encode(f"{WEATHER}[call][start]assistant{FINAL}[return]")
    assert parts(speaker.say(tokens, ignore_eos=True, max_tokens=len(tokens))) == ("", SAID, CALLS[:1])


@pytest.mark.parametrize(
    ("prompt", "reply", "right"),
    [
        ("Once upon", " a time", ("", " a time", [])),
        ("[start]user[message]Once upon", " a time", ("", " a time", [])),
        ("[start]user[message][start]assistant[channel]analysis[message][next]", FINAL, ("", SAID, [])),
        ("[start]user[message]Hi[end]", "[start]assistant" + FINAL, ("", SAID, [])),
        ("[start]assistant[channel]", "analysis[message]a", ("a", "", [])),
        ("[start]assistant[channel]analysis[message]So", " a[next]" + FINAL, (" a", SAID, [])),
        ("[start]assistant[channel]final[message]It is", " 4", ("", " 4", [])),
        (
            "[start]assistant to=functions.weather[channel]commentary[message]",
            ARGUMENTS[0],
            ("", "", CALLS[:1]),
        ),
    ],
)
def test_a_reply_goes_on_from_its_prompt(speaker, prompt, reply, right):
    assert hear(speaker, reply, prompt=prompt) == right


@pytest.mark.parametrize(
    ("options", "allowed", "refused"),
    [
        ({"choice": "none"}, [THINK + FINAL, FINAL + "[end]"], [WEATHER, ADD, PREAMBLE + FINAL]),
        (
            {"choice": "required"},
            [THINK + WEATHER, f"{ADD}[next]{WEATHER}", WEATHER.replace('","', '", "')],
            [FINAL, THINK, THINK * 2 + ADD, PREAMBLE + ADD, WEATHER.replace('"c"', '"k"')],
        ),
        ({"choice": "required", "parallel": False}, [ADD], [f"{ADD}[next]{WEATHER}"]),
        ({"choice": NAMED, **YES}, [THINK + WEATHER], [ADD, "[channel]final[message]yes"]),
        (
            {"tools": STRICT},
            [THINK * 2 + FINAL, THINK + PREAMBLE + ADD],
            [ADD.replace("true", "1"), "[channel]analysis to=python[message]1"],
        ),
        (
            {"tools": None, **YES},
            [THINK + "[channel]final[message]yes", "[channel]final [constrain]json[message]yes"],
            ["yes", THINK + FINAL, PREAMBLE + "[channel]final[message]yes"],
        ),
        (YES, [THINK + ADD, "[channel]final[message]yes"], [FINAL]),
        ({"prompt": "Say", **YES}, ["yes"], ["[channel]final[message]yes"]),
        ({"prompt": "[start]assistant[channel]", **YES}, ["final[message]yes"], ["yes"]),
        (
            {"prompt": "[start]assistant[channel]analysis[message]So", **YES},
            [" a[next][channel]final[message]yes"],
            ["yes"],
        ),
        ({"prompt": "[start]assistant" + FINAL, "choice": "required"}, ["[next]" + ADD], ["", ADD]),
    ],
)
def test_what_a_grammar_allows(speaker, options, allowed, refused):
    assert [reply for reply in allowed + refused if speaker.allows(reply, **options)] == allowed


def test_a_reply_has_no_grammar_unless_it_needs_one(speaker):
    assert speaker.request().matcher is speaker.request(choice="none", min_tokens=3).matcher is None
    with pytest.raises(InputError, match="Cannot use tools"):
        speaker.request(tools=declare({"f": {"not": {"required": ["a"]}}}), choice="required")


def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(speaker):
    schema = {"properties": {"a": {"enum": ["x", 1]}, "b": {"maxLength": 3, "type": "string"}}}
    options = {"tools": declare({"get": schema, "get_all": {}, "final": schema}), "choice": "required"}
    rng, names = np.random.default_rng(0), set()
    for _ in range(40):
        matcher, tokens = speaker.request(**options).matcher, []
        while not tokens or tokens[-1] > 1:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            weights = mask[: speaker.size] * np.where(np.arange(speaker.size) < 3, 30, 1)  # The ends.
            tokens.append(int(rng.choice(speaker.size, p=weights / weights.sum())))
            assert matcher.consume_token(tokens[-1])
        _, content, calls = parts(speaker.say(tokens, **options))
        assert calls and not content
        for name, arguments in calls:
            jsonschema.validate(arguments, schema)
            names.add(name)
    assert names == {"get", "get_all", "final"}


def test_a_marker_that_constrained_content_spells_out_is_text(speaker):
    letters = [token for letter in '"a<|end|>b"' for token in speaker.encode(letter)]
    tokens = [*speaker.encode(THINK + "[channel]final[message]"), *letters, 0]
    done = speaker.say(tokens, structured_outputs={"json": {"type": "string"}})
    assert parts(done) == (THOUGHT, '"a<|end|>b"', [])


def think(speaker, wishes, budget, **options):
    """Return the text of a model that writes `wishes` in turn, and leaves one when a token is forced."""
    left = speaker.request(thinking_token_budget=budget, **options).thinking_budget
    tokens = []
    for wish in wishes:
        for token in speaker.encode(wish):
            if left and left.forced_token is not None:
                break
            tokens.append(token)
            left = left and left.after(token)
        while left and (token := left.forced_token) is not None:
            tokens.append(token)
            left = left.after(token)
    return speaker.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("wishes", "options", "right"),
    [
        (["~ZZZZZZ", "b"], {"tools": None}, "~ZZZ[next][channel]final[message]b"),
        (["~ZZ[next]~ZZ", "b"], {"tools": None}, "~ZZ[next]~Z[next][channel]final[message]b"),
        (["~ZZZZZZ", "[start]assistant" + ADD], {}, "~ZZZ[next]" + ADD),
        (["~ZZZZZZ", "[start]assistant~ZZ", "b"], {}, "~ZZZ[next]~[next][channel]final[message]b"),
        (["ZZZ"], {"prompt": "[start]assistant[channel]analysis[message]ZZ"}, "Z[end]"),
        (["~ZZ[next]" + FINAL], {}, "~ZZ[next]" + FINAL),
        (["[channel]analysis to=weather[message]ZZZZZ"], {}, "[channel]analysis to=weather[message]ZZZZZ"),
    ],
)
def test_a_budget_of_three_tokens(speaker, wishes, options, right):
    *wishes, right = (text.replace("~", "[channel]analysis[message]") for text in (*wishes, right))
    assert think(speaker, wishes, 3, **options) == spell(right)


def test_the_template_or_a_setting_picks_the_format(speaker):
    def chosen(speaker):
        return speaker.inputs.reply_formats.reasoning_parser, speaker.inputs.reply_formats.tool_call_parser

    assert chosen(speaker) == ("openai_gptoss", "openai")
    template = speaker.tokenizer.chat_template
    try:
        speaker.tokenizer.use_chat_template("{{ messages }}")
        assert chosen(Speaker()) == ("none", "none")
        assert chosen(Speaker(reasoning_parser="openai_gptoss")) == chosen(speaker)
        assert chosen(Speaker(tool_call_parser="openai")) == chosen(speaker)
    finally:
        speaker.tokenizer.use_chat_template(template)
    with pytest.raises(InputError, match=r"hermes cannot read\. Set it to openai"):
        Speaker(tool_call_parser="hermes")
    with pytest.raises(InputError, match="tokenizer has no"):
        dialects.Speaker(tool_call_parser="openai")


def test_a_parser_may_be_turned_off():
    speaker = Speaker(reasoning_parser="none")
    assert hear(speaker, THINK + WEATHER) == ("", THOUGHT, CALLS[:1])
    answer = "[channel]final[message]yes"
    assert speaker.allows(answer, **YES) and not speaker.allows(THINK + answer, **YES)

    speaker = Speaker(tool_call_parser="none")
    assert hear(speaker, THINK + WEATHER, choice="required") == (THOUGHT, "", CALLS[:1])
    with pytest.raises(InputError, match="Set tool_call_parser"):
        speaker.request()

    done = Speaker(reasoning_parser="none", tool_call_parser="none").say(f"{FINAL}[call]b", tools=None)
    assert done.content == done.text == f"final{SAID}"
