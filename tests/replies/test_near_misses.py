"""Tool calls with small mistakes. They are parsed if their meaning is clear, and else left as text."""

import random

import pytest
from dialects import CALLS, DSML, SAID, THOUGHT, WRITTEN, Speaker, declare, deepseek, parts

from specjax.replies.formats import CALL_FORMATS

_TEXT = {"type": "string"}
_WRITE = {"path": _TEXT, "text": _TEXT, "append": {"type": "boolean"}, "lines": {"type": "array"}}
TOOLS = declare({"write": {"properties": _WRITE, "required": ["path", "text"]}, "wait": {}})
BOTH = {"path": "a.txt", "text": "hello"}
JSON = '{"path": "a.txt", "text": "hello"}'
WRITE, WAIT = ("write", BOTH), ("wait", {})

# Each case is written with its format's markers abbreviated.
SHORT = {
    "hermes": {"[[": "<tool_call>\n", "]]": "\n</tool_call>", "JSON": JSON},
    "qwen3_xml": {
        "[[": "<tool_call>\n<function=write>\n",
        "]]": "</function>\n</tool_call>",
        "<p=": "<parameter=",
        "</p>": "</parameter>",
    },
    "minimax_m2": {
        "[[": '<minimax:tool_call>\n<invoke name="write">\n',
        "]]": "\n</minimax:tool_call>",
        "<p=": "<parameter name=",
        "</p>": "</parameter>",
    },
    "minimax_m3": {
        "[[": '~<tool_call>\n~<invoke name="write">',
        "]]": "\n~</tool_call>",
        "~": "]<]minimax[>[",
    },
    "gemma4": {"[[": "<|tool_call>call:", "]]": "<tool_call|>", "^": '<|"|>'},
    "kimi_k2": {
        "[[": "<|tool_calls_section_begin|><|tool_call_begin|>",
        "]]": "<|tool_calls_section_end|>",
        "@": "<|tool_call_argument_begin|>",
        "$": "<|tool_call_end|>",
        "^": "<|tool_call_begin|>",
        "JSON": JSON,
    },
    "deepseek_v3": {
        "[[": deepseek("~tool calls begin~~tool call begin~"),
        "]]": deepseek("~tool call end~~tool calls end~"),
        "@": deepseek("~tool sep~"),
        "JSON": JSON,
    },
    "deepseek_v32": {
        "[[": '<~function_calls>\n<~invoke name="write">\n',
        "]]": "</~invoke>\n</~function_calls>",
        "<p=": "<~parameter name=",
        "</p>": "</~parameter>",
        "=T": ' string="true">',
        "=F": ' string="false">',
        "~": DSML,
        "JSON": JSON,
    },
    "glm47": {
        "[[": "<tool_call>",
        "]]": "</tool_call>",
        "<p=": "<arg_key>",
        "@": "</arg_key><arg_value>",
        "</p>": "</arg_value>",
    },
    "mistral": {"^": "[TOOL_CALLS]", "@": "[ARGS]", "JSON": JSON},
    "llama3_json": {"JSON": JSON, "^": "<|python_tag|>"},
    "pythonic": {"ARGS": 'path="a.txt", text="hello"', "^": "<|python_tag|>"},
}

READ = {
    "qwen3_xml": [
        ("[[<p=path>\na.txt\n<p=text>\nhello\n</p>\n]]", [WRITE]),
        ("[[<p=path>\na.txt\n</p>\n<p=text>\nhello\n]]", [WRITE]),
        ("[[<p=path>\na.txt\n<p=text>\nhello\n]]", [WRITE]),
        ("[[<p=path>\na.txt\n</p>\n<p=text>\nhello\n</p>\n</tool_call>", [WRITE]),
        ("[[<p=path>\na.txt\n</p>\n<p=text>\nhello\n</tool_call>", [WRITE]),
        ("[[<p=path>\na.txt\n</p>\n<p=text>\nhello\n</p>\n", [WRITE]),
        ("[[<p=path>\na.txt\n</p>\n<p=text>\nhello\n</function>", [WRITE]),
        ('[[<p="path">a.txt</p><p= text >hello</p>]]', [WRITE]),
        ("[[<p=path>\na.txt\n</p>\n</p>\n<p=text>\nhello\n</p>\n</p>\n]]", [WRITE]),
        ("[[<p=path>\na.txt\n</p>\n<p=text>\nhello\n</p>\n</function>\n[[]]", [WRITE, ("write", {})]),
        (
            "[[<p=append>\nTRUE\n<p=lines>\n['a', None,]\n]]",
            [("write", {"append": True, "lines": ["a", None]})],
        ),
        ("[[<p=path>\n\n<p=text>\n\nhello\n\n]]", [("write", {"path": "", "text": "\nhello\n"})]),
    ],
    "minimax_m2": [
        ('[[<p="path">a.txt\n<p="text">hello</p>\n</invoke>]]', [WRITE]),
        ('[[<p="path">a.txt</p>\n<p="text">hello\n</invoke>]]', [WRITE]),
        ('[[<p="path">a.txt</p>\n<p="text">hello</invoke>]]', [WRITE]),
        ('[[<p="path">a.txt</p>\n<p="text">hello</p>]]', [WRITE]),
        ("[[<p=path>a.txt</p>\n<p='text'>hello</p>\n<invoke name=wait>\n</invoke>]]", [WRITE, WAIT]),
    ],
    "minimax_m3": [
        ("[[~<path>a.txt~<text>hello~</text>~</invoke>]]", [WRITE]),
        ("[[~<path>a.txt~</path>~<text>hello~</invoke>]]", [WRITE]),
        ("[[~<path>a.txt~</path>~<text>hello~</text>]]", [WRITE]),
        ("[[~<path>a.txt~</path>~<text>hello]]", [WRITE]),
        ("[[~<lines>~<item>a~<item>b~</lines>~</invoke>]]", [("write", {"lines": ["a", "b"]})]),
    ],
    "hermes": [
        ('[[{"name": "write", "arguments": JSON]]', [WRITE]),
        ('[[{"name": "write", "arguments": JSON}}]]', [WRITE]),
        ('[[{"name": "write", "parameters": JSON}]]', [WRITE]),
        ('[[{"type": "function", "function": {"name": "write", "arguments": JSON}}]]', [WRITE]),
        ('[[```json\n{"name": "write", "arguments": JSON}\n```]]', [WRITE]),
        ('[[{"name": "write", "arguments": {"path": "a.txt", "text": "hello",},}]]', [WRITE]),
        ("[[{'name': 'write', 'arguments': {'path': 'a.txt', 'text': 'hello'}}]]", [WRITE]),
        (
            '[[{"name": "write", "arguments": {"append": True, "text": "True,}"}}]]',
            [("write", {"append": True, "text": "True,}"})],
        ),
        ('[[{"name": "write", "arguments": JSON}\n[[{"name": "wait", "arguments": null}]]', [WRITE, WAIT]),
        ('[[{"name": "wait", "arguments": ""}]]', [WAIT]),
    ],
    "gemma4": [
        ('[[write{path:"a.txt",text:"hello"}]]', [WRITE]),
        ("[[write{path:'a.txt',text:'hello'}]]", [WRITE]),
        ("[[writeJSON]]".replace("JSON", JSON), [WRITE]),
        ("[[write{path:a.txt, text: ^hello^}]]", [WRITE]),
        ("[[write{path:^a.txt^,text:^hello^,}]]", [WRITE]),
        ("[[write{path:^a.txt^,text:^hello^}}]]", [WRITE]),
        ("[[write{path:^a.txt^,text:^hello^}[[wait{}]]", [WRITE, WAIT]),
        (
            '[[write{append:True,text:"a, {b}: \\"c\\""}]]',
            [("write", {"append": True, "text": 'a, {b}: "c"'})],
        ),
    ],
    "kimi_k2": [
        ("[[functions.write@JSON$]]", [WRITE]),
        ("[[functions.write:0JSON$]]", [WRITE]),
        ("[[functions.write:0@JSON}$]]", [WRITE]),
        ("[[functions.write:0@JSON]]", [WRITE]),
        ("[[functions.write:0@JSON^functions.wait:1@$]]", [WRITE, WAIT]),
    ],
    "deepseek_v3": [
        ("[[function@write\nJSON]]", [WRITE]),
        ("[[function@write\n```\nJSON]]", [WRITE]),
        ("[[write@JSON}]]", [WRITE]),
        ("[[write@```json\nJSON\n```]]", [WRITE]),
        ("[[function@wait]]", [WAIT]),
    ],
    "deepseek_v32": [
        ('[[<p="path">a.txt</p>\n<p=text string=true>hello</p>\n]]', [WRITE]),
        ('[[<p="path"=Ta.txt\n<p="text"=Thello\n]]', [WRITE]),
        ('[[<p="path"=Fa.txt</p><p="text"=F"hello"</p>]]', [WRITE]),
        ('[[<p="path"=F12</p><p="append"=Ttrue</p>]]', [("write", {"path": "12", "append": True})]),
        (
            '[[<p="a"=T12</p><p="b"=F12</p><p="text"=Tnull</p>]]',
            [("write", {"a": "12", "b": 12, "text": "null"})],
        ),
        ('[[<p="arguments"=FJSON</p>\n]]', [WRITE]),
        ('[[<p="input"=TJSON</p>\n]]', [WRITE]),
        ('[[<p="input"=F{"a": 1}</p>\n]]', [("write", {"input": {"a": 1}})]),
        ("[[JSON\n]]", [WRITE]),
        ('<~invoke name="wait">\n\n</~invoke>', [WAIT]),
    ],
    "glm47": [
        (
            "[[write\n<p=path</arg_key>\n<arg_value>a.txt</p>\n<p=text@hello</p>\n]]\n[[wait\n]]",
            [WRITE, WAIT],
        ),
        ("[[ write<p=path@a.txt<p=text@hello</p></p>]]", [WRITE]),
        ("[[write<p=path@a.txt</p><p=text@hello]]", [WRITE]),
        ("[[write<p=path@a.txt</p><p=text@hello]][[write<p=path@b</p>]]", [WRITE, ("write", {"path": "b"})]),
        ("[[write<p=path@a.txt</p><p=text@hello</p>", [WRITE]),
        ("[[write<p=text@a\n]]\n[[b</p>]]", [("write", {"text": "a\n</tool_call>\n<tool_call>b"})]),
        ("[[wait[[wait]]", [WAIT, WAIT]),
    ],
    "mistral": [
        ("^writeJSON^ wait @ {}", [WRITE, WAIT]),
        ("^write[CALL_ID]1JSON}\n^wait@{}", [WRITE, WAIT]),
        ('^write@{"a": {"b": 1}^wait@{}', [("write", {"a": {"b": 1}}), WAIT]),
        ('^ [{"name": "write", "arguments": JSON},\n {"name": "wait"},]', [WRITE, WAIT]),
        ('^[{"arguments": JSON, "name": "write"}', [WRITE]),
        ('^{"name": "write", "parameters": JSON}^[{"name": "wait", "arguments": "{}"}]', [WRITE, WAIT]),
    ],
    "llama3_json": [
        ('\n {"name":"write","arguments":JSON}\n', [WRITE]),
        ('^{"type": "function", "name": "write", "parameters": JSON}', [WRITE]),
        ('{"type": "function", "function": {"name": "write", "parameters": JSON}}', [WRITE]),
        ('{"parameters": JSON, "name": "write"}', [WRITE]),
        ('{"name": "write", "parameters": JSON', [WRITE]),
        ('{"name": "write", "parameters": JSON}};', [WRITE]),
        ('{"name": "write", "parameters": JSON}\n{"name": "wait", "parameters": "{}"}', [WRITE, WAIT]),
        ('^{"name": "write", "parameters": JSON}; ^{"name": "wait", "parameters": {}}', [WRITE, WAIT]),
    ],
    "pythonic": [
        ("^[write(ARGS)]", [WRITE]),
        ("^write(ARGS)", [WRITE]),
        ("[\n  write(ARGS,),\n  wait( ),\n]", [WRITE, WAIT]),
        ("[write(ARGS)]\n[wait()", [WRITE, WAIT]),
        ("[write(path='a' '.txt', text = '''hello''')]", [WRITE]),
        (
            "[write(lines=(-1, null, true, {'a=': 'null'}))]",
            [("write", {"lines": [-1, None, True, {"a=": "null"}]})],
        ),
        (
            '[write(from="a\r\nb", x-y="\\d", z=r"\\n")]',
            [("write", {"from": "a\r\nb", "x-y": "\\d", "z": "\\n"})],
        ),
    ],
}

DOUBTFUL = {
    "qwen3_xml": [
        "[[<p=path>\na.txt\n</p>\n<p=text>\nhel",
        "[[<p=path>\na.txt\n</p>\n",
        "[[",
        "[[<p=path>\na.txt\n</p>\n<p=path>\nb.txt\n</p>\n]]",
        "[[<p=path>\na.txt\n</p>\nhello\n</p>\n]]",
    ],
    "minimax_m2": ['[[<p="path">a.txt</p>\n<p="text">hel', '[[<p="path">a.txt</p>\nhello</p>\n</invoke>]]'],
    "minimax_m3": [
        "[[~<path>a.txt~</path>~<text>hel",
        "[[~<path>a.txt~</path>~<text>~</invoke>]]",
        "[[~<path>a.txt~</text>~</invoke>]]",
    ],
    "hermes": [
        '[[{"name": "write", "arguments": {"path": "a.txt", "text": "hel',
        '[[{"name": "write", "arguments": {"path": "a.txt", "text": }}]]',
        '[[{"name": "write", "arguments": {"lines": [1, 2}}]]',
        '[[{"name": "write", "arguments": {"lines": [{"a": 1}',
        '[[{"name": "write", "arguments": {"lines": [NaN]}}]]',
        '[[{"name": "write", "arguments": {"path": "a.txt"}, "text": "hello"}]]',
        '[[{"name": "write", "arguments": {"path": "a.txt"}}, "text": "hello"}]]',
        '[[{"name": "write", "arguments": JSON, "parameters": {}}]]',
        "[[{'name': 'write', 'arguments': {'text': open('a').read()}}]]",
    ],
    "gemma4": [
        "[[write{path:^a.txt^,text:^hel",
        "[[write{path:^a.txt^,text:}]]",
        "[[write{path:^a.txt^,text:hello, world}]]",
        "[[write{path:^a.txt^},text:^hello^}]]",
    ],
    "kimi_k2": [
        '[[functions.write:0@{"path": "a.txt", "text": "hel',
        '[[functions.write:0@{"path": "a.txt", "text"}$]]',
        "[[functions.write:0@",
        "[[call_1@JSON$]]",
    ],
    "deepseek_v3": ['[[function@write\n```json\n{"path": "a.txt", "text": "hel', "[[function@JSON]]"],
    "deepseek_v32": ['[[<p="path"=Ta.txt</p>\n<p="text"=Thel', '[[<p="path"=Ta</p>\n<p="path"=Tb</p>\n]]'],
    "glm47": [
        "[[write",
        "[[write<p=path@a.txt</p>",
        "[[write<p=path@a.txt</p><p=text@hel\n",
        "[[write<p=path</arg_key>a.txt</p>]]",
        "[[write a.txt]]",
    ],
    "mistral": [
        '^write@{"path": "a.txt", "text": "hel',
        "^write@",
        "^erase@JSON",
        '^[{"name": "write", "arguments": {"path": "a.txt"',
        '[{"name": "write", "arguments": JSON}]',
        "write@JSON",
    ],
    "llama3_json": [
        '{"name": "write", "parameters": {"path": "a.txt", "text": "hel',
        '{"name": "write"}',
        '{"name": "write", "author": "me"}',
        '{"name": "erase", "parameters": JSON}',
        'Like this: {"name": "write", "parameters": JSON}',
        '^brave_search.call(query="a")',
    ],
    "pythonic": [
        '[write(path="a.txt", text="hel',
        '[write("a.txt")]',
        "[write(path=a.txt)]",
        "[write(path=open('a').read())]",
        '[write(path="a" + "b")]',
        '[write(path=b"a")]',
        '[write(**{"path": "a"})]',
        "[write(lines=[1e999])]",
        "[write(lines=" + "[" * 300 + "]" * 300 + ")]",
        "[erase(ARGS)]",
        "write(ARGS)",
    ],
}


def spelt(name, text):
    for short, full in SHORT[name].items():
        text = text.replace(short, full)
    return text


def read(name, text):
    """It is the same whole and streamed, whatever the tokenizer makes of the markers."""
    whole = parts(Speaker(name).say(text, tools=TOOLS))
    for seed, marking in enumerate(["special", "plain"] * 2):
        assert parts(Speaker(name, marking).say(text, random.Random(seed), tools=TOOLS)) == whole
    return whole


@pytest.mark.parametrize(("name", "text", "calls"), [(name, *x) for name in READ for x in READ[name]])
def test_a_near_miss_is_read(name, text, calls):
    assert read(name, spelt(name, text)) == ("", "", calls)


@pytest.mark.parametrize(("name", "text"), [(name, text) for name in DOUBTFUL for text in DOUBTFUL[name]])
def test_a_doubtful_call_stays_text(name, text):
    assert read(name, spelt(name, text)) == ("", spelt(name, text), [])


@pytest.mark.parametrize("text", ["Use <parameter=path> here.", "<parameter=other>\n1", "a</tool_call>b"])
def test_a_value_may_quote_tags(text):
    reply = spelt("qwen3_xml", f"[[<p=text>\n{text}\n</p>\n<p=path>\na.txt\n</p>\n]]")
    assert read("qwen3_xml", reply) == ("", "", [("write", BOTH | {"text": text})])


@pytest.mark.parametrize(
    ("name", "first", "calls"),
    [
        ("qwen3_xml", "[[<p=text>\nhello\n</tool_call>\n", [("write", {"text": "hello"})]),
        ("qwen3_xml", "[[<p=text>\nhello\n</function>\n", [("write", {"text": "hello"})]),
        ("qwen3_xml", "[[<p=text>\nhello\n", []),
        ("minimax_m2", "[[<p=text>hello</invoke>\n", [("write", {"text": "hello"})]),
        ("minimax_m2", "[[<p=text>hello\n", []),
    ],
)
@pytest.mark.parametrize("key", ["path", "text"])
def test_an_open_value_does_not_swallow_the_next_call(name, first, calls, key):
    second = {
        "qwen3_xml": f"[[<p={key}>\nb\n</p>\n]]",
        "minimax_m2": f"<invoke name=write>\n<p={key}>b</p>\n</invoke>]]",
    }
    _, content, found = read(name, spelt(name, first + second[name]))
    assert found == [*calls, ("write", {key: "b"})]
    assert content == ("" if calls else spelt(name, first).rstrip())


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_that_stops_anywhere_has_only_values_that_were_written(name):
    speaker, reply, made = Speaker(name), WRITTEN[name].block(), 0
    for length in range(1, len(reply) + 1):
        for (tool, arguments), (right, whole) in zip(
            parts(speaker.say(reply[:length]))[2], CALLS, strict=False
        ):
            assert tool == right and arguments and arguments == {key: whole[key] for key in arguments}
            made += 1
    assert made > 2


@pytest.mark.parametrize("name", WRITTEN)
def test_a_reply_that_lacks_one_closing_marker_keeps_its_values(name):
    written, format = WRITTEN[name], CALL_FORMATS[name]
    for index in range(2):
        calls = list(written.calls)
        calls[index] = calls[index].removesuffix(format.close)
        assert parts(Speaker(name).say(written.block(*calls), random.Random(index))) == ("", "", CALLS)


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("marking", ["special", "plain"])
def test_calls_count_if_only_the_end_of_the_thinking_follows(name, marking):
    speaker, written = Speaker(name, marking), WRITTEN[name]
    opening, closing = written.thinking.split(THOUGHT)
    reply, prompt = f"{THOUGHT}{written.block()}\n{closing}", f"<|turn|>{opening}"
    for rng in None, random.Random(0), random.Random(1):
        assert parts(speaker.say(opening + reply, rng)) == (THOUGHT, "", CALLS)
        assert parts(speaker.say(reply.rstrip(), rng, prompt=prompt)) == (THOUGHT, "", CALLS)
    thought = f"{THOUGHT}{written.block()}\n"
    assert parts(speaker.say(reply + SAID, prompt=prompt)) == (thought, SAID, [])
    assert parts(speaker.say(thought + "No." + closing, prompt=prompt)) == (thought + "No.", "", [])
    cut = speaker.say(reply, prompt=prompt, max_tokens=len(speaker.encode(reply)))
    assert (*parts(cut), cut.finish_reason) == (thought, "", [], "length")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_stop_string_ends_the_thinking(name):
    for rng in None, random.Random(0):
        done = Speaker(name).say(WRITTEN[name].reply, rng, stop="twice")
        assert parts(done) == (THOUGHT.split("twice")[0], "", [])
        assert (done.finish_reason, done.stop_reason) == ("stop", "twice")
