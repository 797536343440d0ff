"""Reading thinking and tool calls out of replies, in every format."""

import random
from typing import get_args

import pytest
import tokenizers
import transformers
from dialects import CALLS, MARKINGS, SAID, THOUGHT, WRITTEN, Speaker, declare, deepseek, parts, tokenizer

from specjax import InputError
from specjax.checkpoint import Tokenizer
from specjax.config import EngineConfig
from specjax.config.engine import ReasoningParser, ToolCallParser
from specjax.replies.formats import CALL_FORMATS
from specjax.replies.parser import ReplyParser
from specjax.replies.reply_formats import ReplyFormats
from specjax.replies.thinking import THINKING

each_format = pytest.mark.parametrize("name", WRITTEN)


@each_format
@pytest.mark.parametrize("marking", MARKINGS)
def test_any_blocks_stream_to_the_unstreamed_result(name, marking):
    speaker, reply = Speaker(name, marking), WRITTEN[name].reply
    whole = speaker.say(reply)
    assert parts(whole) == (THOUGHT, SAID, CALLS) and whole.finish_reason == "stop"
    assert whole.text == speaker.tokenizer.decode(speaker.encode(reply), skip_special_tokens=True)
    assert [call.index for call in whole.tool_calls] == [0, 1] and len({c.id for c in whole.tool_calls}) == 2
    for seed in range(25):  # Stop strings that nearly match hold text back.
        stop = ["é!", "\n{?", "世界?"] * (seed % 2)
        assert parts(speaker.say(reply, random.Random(seed), stop=stop)) == parts(whole)


@each_format
def test_a_reply_cut_off_anywhere_loses_nothing(name):
    speaker, written = Speaker(name), WRITTEN[name]
    tokens, first = speaker.encode(written.reply), len(speaker.encode(written.thinking + SAID))
    ends = [written.reply.index(call) + len(call) for call in written.calls]
    for count in range(first, len(tokens), 2):
        done, text = speaker.say(tokens, max_tokens=count), speaker.tokenizer.decode(tokens[:count])
        made = sum(end <= len(text) for end in ends)
        rest = text[ends[made - 1] :] if made else text[len(written.thinking + SAID) :]
        assert parts(done) == (THOUGHT, SAID + (rest if rest.strip() or not made else ""), CALLS[:made])
        assert done.finish_reason == "length"


@each_format
@pytest.mark.parametrize("damage", [("weather", "whether"), ("city", "<"), ("days", '>":,')])
def test_a_garbled_call_is_text_and_the_next_still_counts(name, damage):
    written = WRITTEN[name]
    bad = written.calls[0].replace(*damage, 1)
    if name in ("hermes", "kimi_k2", "deepseek_v3", "deepseek_v31") and damage[0] == "city":
        bad = written.calls[0].replace('city"', "city", 1)
    if name == "mistral" and damage[0] != "weather":  # After a stray quote, the next marker is in a string.
        bad = written.calls[0].replace(f'"{damage[0]}"', damage[0], 1)
    if name == "qwen3_xml" and damage[0] == "days":
        bad = written.calls[0].replace("<parameter=days>", "")
    done = Speaker(name).say(written.block(bad, written.calls[1]), random.Random(0))
    assert parts(done) == ("", written.section[0] + bad, CALLS[1:]) and done.finish_reason == "stop"


@each_format
def test_damaged_replies_read_alike_however_they_are_cut(name):
    rng, parser_config, made = random.Random(name), Speaker(name).request().parser_config, set()
    for _ in range(80):
        text = WRITTEN[name].reply
        for _ in range(rng.randint(1, 3)):
            at, to = rng.randrange(len(text)), rng.randrange(len(text))
            text = text[:at] + text[to : to + rng.choice([0, 1, 30])] + text[at + rng.choice([0, 1, 30]) :]
        results, complete = [], rng.random() < 0.7
        for size in (len(text), 1, rng.randint(2, 20)):
            parser = ReplyParser(parser_config)
            for at in range(0, len(text), size):
                parser.feed(text[at : at + size])
            parser.finish(complete)
            results.append(parts(parser.whole))
        assert results[0] == results[1] == results[2], text
        made.add(len(results[0][2]))
    assert made == {0, 1, 2}


@each_format
@pytest.mark.parametrize("marking", ["special", "plain"])
def test_the_prompt_may_open_or_close_the_thinking(name, marking):
    speaker, thinking = Speaker(name, marking), WRITTEN[name].thinking
    opening, closing = thinking.split(THOUGHT)
    assert parts(speaker.say(THOUGHT + closing + SAID, prompt=f"<|turn|>{opening}")) == (THOUGHT, SAID, [])
    assert parts(speaker.say(SAID, prompt=f"<|turn|>{opening}{closing}")) == ("", SAID, [])
    assert parts(speaker.say(SAID, prompt=f"A user's {opening}<|turn|>")) == ("", SAID, [])
    assert parts(speaker.say(closing + SAID)) == ("", SAID, [])
    assert parts(speaker.say(opening + THOUGHT)) == (THOUGHT, "", [])


@each_format
def test_calls_in_the_thinking_count_only_if_it_never_closes(name):
    speaker, written = Speaker(name), WRITTEN[name]
    opening, closing = written.thinking.split(THOUGHT)
    assert parts(speaker.say(opening + THOUGHT + written.block())) == (THOUGHT, "", CALLS)
    assert parts(speaker.say(opening + written.block() + closing + SAID)) == (written.block(), SAID, [])


@each_format
def test_without_parallel_calls_the_reply_ends_with_its_first(name):
    done = Speaker(name).say(WRITTEN[name].reply, parallel=False)
    assert parts(done) == (THOUGHT, SAID, CALLS[:1]) and done.finish_reason == "stop"
    assert "add.all" not in done.text


def test_calls_are_text_unless_tools_are_on_offer():
    speaker, written = Speaker(marking="added"), WRITTEN["hermes"]
    for options in ({"tools": None}, {"choice": "none"}):
        assert parts(speaker.say(written.reply, **options)) == (THOUGHT, f"{SAID}\n{written.block()}", [])
    unparsed = Speaker(marking="added", reasoning_parser="none").say(written.reply, tools=None)
    assert parts(unparsed) == ("", written.reply, [])


def test_a_stop_string_ends_every_part():
    speaker, written = Speaker(marking="added"), WRITTEN["hermes"]
    assert parts(speaker.say(written.reply, stop="twice")) == (THOUGHT.split("twice")[0], "", [])
    assert parts(speaker.say(written.reply, stop="</tool_call>")) == (THOUGHT, SAID, CALLS[:1])


@pytest.mark.parametrize("name", ["hermes", "gemma4", "kimi_k2", "deepseek_v3", "deepseek_v31"])
def test_a_string_may_hold_the_closing_marker(name):
    written, close = WRITTEN[name], CALL_FORMATS[name].close
    done = Speaker(name).say(written.block(written.calls[0].replace("007", close)))
    assert parts(done) == ("", "", [("weather", CALLS[0][1] | {"zip": close})])


def test_kimis_own_ids_are_kept():
    done = Speaker("kimi_k2").say(WRITTEN["kimi_k2"].reply)
    assert [call.id for call in done.tool_calls] == ["functions.weather:0", "functions.add.all:1"]


@each_format
def test_nonsense_schemas_still_read_calls(name):
    schema = {
        "properties": {"city": 1, "days": {"anyOf": [{"$ref": "#/$defs/a"}] * 9}, "zip": {"type": [{}]}}
    }
    schema["$defs"] = {"a": schema["properties"]["days"]}
    done = Speaker(name).say(WRITTEN[name].block(WRITTEN[name].calls[0]), tools=declare({"weather": schema}))
    assert parts(done)[2] == CALLS[:1]


@pytest.mark.parametrize(
    ("template", "chosen"),
    [
        ("<think></think><tool_call>arguments", ("qwen3", "hermes")),
        ("<think><tool_call><function=arguments", ("qwen3", "qwen3_xml")),
        ("<|channel><channel|><|tool_call>", ("gemma4", "gemma4")),
        ("<|im_assistant|><think><|tool_calls_section_begin|>", ("kimi_k2", "kimi_k2")),
        ("<mm:think>]<]minimax[>[<tool_call>arguments", ("minimax_m3", "minimax_m3")),
        (deepseek("<think>~tool calls begin~~tool sep~```json"), ("qwen3", "deepseek_v3")),
        (deepseek("<think>~tool calls begin~~tool sep~"), ("qwen3", "deepseek_v31")),
        ("[gMASK]<think><tool_call><arg_key></arg_key><arg_value>arguments", ("glm45", "glm47")),
        ("[gMASK]<think><tool_call><arg_key></arg_key>\n<arg_value>arguments", ("glm45", "glm45")),
        ("[INST][TOOL_CALLS]arguments", ("none", "mistral")),
        ("[INST][THINK][TOOL_CALLS][ARGS]arguments", ("mistral", "mistral")),
        ("<|im_start|><tool_call>arguments", ("none", "hermes")),
        ('Respond in the format {"name": function name, "parameters": dict', ("none", "llama3_json")),
        ("Respond in the format [func_name1(params_name1=params_value1", ("none", "pythonic")),
        ("<|start_header_id|>", ("none", "none")),
        ("<|im_start|>", ("none", "none")),
    ],
)
def test_the_chat_template_picks_the_parsers(template, chosen):
    tokenizer("hermes", "added")[0].use_chat_template(template)
    reply_formats = Speaker(
        marking="added", reasoning_parser=None, tool_call_parser="auto"
    ).inputs.reply_formats
    assert (reply_formats.reasoning_parser, reply_formats.tool_call_parser) == chosen


def test_the_settings_name_every_format():
    assert set(get_args(ReasoningParser)) == {"auto", "none", "openai_gptoss", *THINKING}
    assert set(get_args(ToolCallParser)) == {"auto", "none", "openai", *CALL_FORMATS}
    with pytest.raises(InputError, match="hermes"):
        Speaker(tool_call_parser="hermez")


def test_an_effort_that_the_template_would_ignore_is_refused():
    tokenizer("hermes", "added")[0].use_chat_template("{{ enable_thinking is defined }}")
    reply_formats = Speaker(marking="added").inputs.reply_formats
    assert reply_formats.options_for("low") == {"reasoning_effort": "low", "enable_thinking": True}
    with pytest.raises(InputError, match="one of none, minimal, low"):
        reply_formats.options_for("hihg")


def test_a_tokens_bytes_keep_sentencepieces_spaces_and_bytes():
    words = ["</s>", "▁", "▁one", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(words, range(259), strict=True)), [], byte_fallback=True)
    )
    decoders = tokenizers.decoders
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    inner.add_special_tokens(["</s>"])
    wrapped = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=inner))
    reply_formats = ReplyFormats(EngineConfig(model="none"), wrapped, 300, [0])
    assert [reply_formats.token_bytes(token) for token in (0, 1, 2, 3 + 0xF0, 299)] == [
        b"</s>",
        b" ",
        b" one",
        b"\xf0",
        b"",
    ]
