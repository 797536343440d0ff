"""The grammars of structured outputs and of tool calls, by what they let through."""

import json
import random
import sys
import threading

import jsonschema
import pydantic
import pytest
from dialects import (
    ALL_WRITTEN,
    CALLS,
    DSML,
    EOS,
    MARKINGS,
    SAID,
    SCHEMAS,
    THOUGHT,
    TOOLS,
    UNMARKED,
    WRITTEN,
    Speaker,
    declare,
    parts,
)

from specjax import InputError, StructuredOutputsParams
from specjax.replies import compiler

each_format = pytest.mark.parametrize("name", WRITTEN)


class Pet(pydantic.BaseModel):
    name: str
    legs: list[int]


PET = '{"name": "a", "legs": [1, 2]}'


def ramble(speaker, rng, **options):
    """What a random model says under the request's grammar. It likes tokens that end things."""
    matcher, tokens = speaker.request(**options).matcher, []
    closers = {t for text in ALL_WRITTEN.values() for t in speaker.encode(text.thinking[-12:] + text.block())}
    ends = [
        speaker.encode(text) for text in ("</think>", "</parameter>", "</mm:think>", "<channel|>", '<|"|>')
    ]
    ends += [speaker.encode(text) for text in ("[/THINK]", "</arg_value>", f"</{DSML}")]
    ends += [speaker.encode(text) for text in ("]<]minimax[>[", '"', "]", "}")] + [[EOS]] * 6
    while tokens[-1:] != [EOS] and not matcher.is_stopped():
        step = rng.choice(ends)
        if rng.random() < 0.3 or matcher.validate_tokens(step) < len(step):
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            step = [rng.choice([token for token in allowed if token in closers] or allowed)]
        assert step == [EOS] or matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    return speaker.say([*tokens, EOS], rng, **options)


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json": Pet}, [PET, PET[:-1] + ', "b": 1}'], [PET.replace(" ", ""), PET + " ", '{"name": "a"}']),
        ({"json": json.dumps(Pet.model_json_schema())}, [PET], [PET.replace("1", "1.5")]),
        ({"json": Pet, "disable_any_whitespace": True}, [PET.replace(" ", "")], [PET]),
        (
            {"json": Pet, "whitespace_pattern": "[\n ]{0,3}"},
            [PET.replace(" ", "\n  ")],
            [PET.replace(" ", "    ")],
        ),
        ({"json": Pet, "disable_additional_properties": True}, [PET], [PET[:-1] + ', "b": 1}']),
        ({"json": {}}, ["1", "[null]"], ["a"]),
        (StructuredOutputsParams(json_object=True), ["{}", PET], ["[]"]),
        ({"regex": r"\d+/é\n?"}, ["12/é", "1/é\n"], ["/é", "\N{ARABIC-INDIC DIGIT ONE}/é"]),
        ({"regex": "\n a"}, ["\n a"], ["a"]),
        ({"choice": ['a"\\', "a", "", "😀\x7f"]}, ['a"\\', "a", "", "😀\x7f"], ["b", "aa"]),
        ({"choice": [f"n{n}" for n in range(3000)]}, ["n2999"], ["n3000"]),
        ({"grammar": 'start: "(" start* ")"'}, ["(()())"], ["(()"]),
        ({"grammar": 'root ::= item ("," item)*\nitem ::= [a-c]+'}, ["ab,c"], ["a,"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_each_kind_of_constraint(constraint, good, bad):
    speaker, thinking = Speaker(), WRITTEN["hermes"].thinking
    options = {"tools": None, "structured_outputs": constraint}
    for before, prompt in ("", "</think>"), ("", "a"), (thinking, "a"):
        for text in good + bad:
            assert speaker.allows(before + text, prompt=prompt, **options) == (text in good), text
    assert [speaker.say(thinking + text, **options).content for text in good] == good


@each_format
@pytest.mark.parametrize("marking", MARKINGS)
def test_the_constraint_starts_after_the_thinking(name, marking):
    speaker, thinking = Speaker(name, marking), WRITTEN[name].thinking
    opening, closing = thinking.split(THOUGHT)
    replies = [thinking + PET, PET, THOUGHT + closing + PET, thinking + SAID, opening + THOUGHT]
    for prompt, allowed in ("a", [0, 1]), (opening, [2]), (opening + closing, [1]):
        options = {"prompt": prompt, "tools": None, "structured_outputs": {"json": Pet}}
        found = [index for index, reply in enumerate(replies) if speaker.allows(reply, **options)]
        # The thinking may quote a marker.
        assert [index for index in found if index or prompt != opening] == allowed


@pytest.mark.parametrize("name", ALL_WRITTEN)
@pytest.mark.parametrize("marking", MARKINGS)
def test_required_calls_are_in_the_models_own_format_and_fit_their_schemas(name, marking):
    speaker, written, rng = Speaker(name, marking), ALL_WRITTEN[name], random.Random(0)
    reply = written.thinking + written.block()
    assert speaker.allows(reply, choice="required")
    assert not speaker.allows(reply, choice="required", parallel=False)
    assert not speaker.allows(reply.replace("3", "0", 1), choice="required")
    assert not speaker.allows(written.thinking + SAID, choice="required")
    named = {"type": "function", "function": {"name": "add.all"}}
    for choice in ["required"] * 4 + [named]:
        _, content, calls = parts(done := ramble(speaker, rng, choice=choice))
        assert calls and not content and done.finish_reason == "stop", ascii(content)
        assert choice == "required" or [tool for tool, _ in calls] == ["add.all"]
        for tool, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[tool])


@pytest.mark.parametrize("name", ALL_WRITTEN)
def test_a_schema_that_the_format_cannot_hold_falls_back_to_json(name):
    schema = {"properties": {"code": {"type": "string", "pattern": "^[A-C]{3}$"}}, "required": ["code"]}
    done = ramble(Speaker(name), random.Random(0), tools=declare({"f": schema}), choice="required")
    assert done.tool_calls and not done.content
    for call in done.tool_calls:
        jsonschema.validate(json.loads(call.arguments), schema)


@each_format
@pytest.mark.parametrize("marking", ["special", "plain"])
def test_strict_tools_hold_the_calls_that_a_model_chooses_to_make(name, marking):
    speaker, written, strict = Speaker(name, marking), WRITTEN[name], declare(SCHEMAS, strict=True)
    reply = written.reply
    assert speaker.allows(reply, tools=strict) and speaker.allows(written.thinking + SAID, tools=strict)
    assert not speaker.allows(reply.replace("3", "0", 1), tools=strict)
    assert speaker.request(tools=TOOLS).matcher is None


@pytest.mark.parametrize("name", UNMARKED)
@pytest.mark.parametrize("marking", ["special", "plain"])
def test_calls_without_markers_are_held_to_their_schemas(name, marking):
    speaker, written, strict = Speaker(name, marking), UNMARKED[name], declare(SCHEMAS, strict=True)
    good, tag = written.block(), "<|python_tag|>"
    for options in {"choice": "required"}, {"tools": strict}:
        for before in "", tag, written.thinking:
            assert speaker.allows(before + good, **options)
            assert not speaker.allows(before + good.replace("3", "0", 1), **options)
        assert not speaker.allows(good, parallel=False, **options)
    for text in SAID, PET, "[1] is a note.", "[weather] is fine.", "", SAID + tag + good:
        assert speaker.allows(text, tools=strict) and not speaker.allows(text, choice="required")

    # Beside a constraint, only the tag tells calls from content.
    options = {"structured_outputs": {"json": Pet}}
    for reply, expected in (tag + good, ("", "", CALLS)), (PET, ("", PET, [])):
        assert speaker.allows(reply, **options) and parts(speaker.say(reply, **options)) == expected


def test_with_tools_and_a_schema_a_reply_is_calls_or_json():
    speaker, written, options = (
        Speaker(marking="plain"),
        WRITTEN["hermes"],
        {"structured_outputs": {"json": Pet}},
    )
    quoting = json.dumps({"name": '<tool_call>{"name": "weather"}</tool_call>', "legs": []})
    for reply, expected in (written.block(), ("", "", CALLS)), (quoting, ("", quoting, [])):
        assert speaker.allows(reply, **options) and parts(speaker.say(reply, **options)) == expected
    assert not speaker.allows(SAID, **options)


CHAIN = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)) + 'r15000: "a"'


@pytest.mark.parametrize(
    ("constraint", "says"),
    [
        ("a", "looks like"),
        ({"regexp": "a"}, "Did you mean 'regex'"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regex": 1}, "must be text"),
        ({"choice": []}, "list of 1 to"),
        ({"choice": "ab"}, "list of 1 to"),
        ({"choice": ["\ud800"]}, "not valid Unicode"),
        ({"choice": ["<think>"]}, "control tokens"),
        ({"structural_tag": "{}"}, "does not support"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text can match"),
        ({"regex": "a" * 300_000}, "the limit is"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"const": {1}}}, "not valid JSON"),
        ({"json": '{"items":' * 500 + "{}" + "}" * 500}, "recursion limit"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"oneOf": [{"type": "string"}, {"maxLength": 3}]}}, "use anyOf"),
        ({"json": {"$ref": "#/$defs/none"}}, "does not exist"),
        ({"grammar": "root ::= none"}, "GBNF"),
        ({"grammar": "root ::= " + '"a" ' * 9000}, "write it in Lark"),
        ({"grammar": "start: none"}, "none"),
        ({"grammar": CHAIN}, "nests too deeply"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_constraint_is_refused_with_the_reason(constraint, says):
    with pytest.raises(InputError, match=says) as caught:
        Speaker().request("</think>", tools=None, structured_outputs=constraint)
    assert caught.value.field == "structured_outputs" and len(str(caught.value)) < 500


def test_a_reference_is_never_followed_out_of_its_schema(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    with pytest.raises(InputError, match=r"schema\.json"):
        Speaker().request(
            tools=None, structured_outputs={"json": {"$ref": (tmp_path / "schema.json").as_uri()}}
        )


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"tools": {"name": "f"}}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must look like"),
        ({"tools": TOOLS * 2}, "twice"),
        ({"tools": declare({"f": {"type": "string"}})}, "must have the type"),
        ({"tools": declare({"f": {"not": {}}}), "choice": "required"}, "Cannot use tools.*not"),
        ({"choice": "any"}, "auto, none, required"),
        ({"choice": {"function": {"name": "whether"}}}, "Did you mean 'weather'"),
        ({"choice": "required", "tools": []}, "no tools"),
        ({"choice": "required", "min_tokens": 1}, "min_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_tools_are_refused_with_the_reason(options, says):
    with pytest.raises(InputError, match=says):
        Speaker().request(**options)


def test_a_grammar_ends_its_reply_despite_ignore_eos():
    assert Speaker().request(choice="required", ignore_eos=True).stop_ids == {EOS}


def test_a_slow_grammar_is_given_up_on(monkeypatch):
    monkeypatch.setattr(compiler, "TRIAL_SECONDS", 0.001)
    with pytest.raises(InputError, match="to compile"):
        Speaker().request(tools=None, structured_outputs={"regex": "a" * 5000})


def test_compiling_leaves_other_threads_running(monkeypatch):
    """No thread is made to give the GIL up here, so the other one runs only if llguidance drops it."""
    speaker, slow = Speaker(), {"json": {"type": "integer", "multipleOf": 999_999_937}}
    speaker.inputs.reply_formats.compiler.vocabulary()
    build, interval, begun, ran = compiler.LLMatcher, sys.getswitchinterval(), threading.Event(), []

    def watched(*args, **options):
        begun.set()
        for _ in range(200):  # Repeat, since the system may be slow to wake the other thread.
            matcher = build(*args, **options)
            if ran:
                return matcher
        raise AssertionError("compiling holds the GIL")

    monkeypatch.setattr(compiler, "LLMatcher", watched)
    other = threading.Thread(target=lambda: ran.append(begun.wait()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        with pytest.raises(InputError, match="fuel"):
            speaker.request(tools=None, structured_outputs=slow)
    finally:
        sys.setswitchinterval(interval)
        begun.set()
        other.join()
