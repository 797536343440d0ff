"""Tool calls come in pieces while they are written, and the pieces join to the whole calls."""

import json
import random
import re

import pytest
from dialects import (
    ALL_WRITTEN,
    CALLS,
    SAID,
    THOUGHT,
    UNMARKED,
    Speaker,
    bare,
    check_pieces,
    declare,
    deepseek,
    dsml_parameter,
    parts,
)

from specjax.replies.formats import CALL_FORMATS
from specjax.replies.formats.cursor import Cursor
from specjax.replies.parser import ParserConfig, ReplyParser

each_format = pytest.mark.parametrize("name", ALL_WRITTEN)
BARE = ("qwen3_xml", "minimax_m2", "minimax_m3", "glm47", "deepseek_v32")  # Their strings have no quotes.
MARK, QUOTE = "]<]minimax[>[", '<|"|>'
FILE = "def f(a, b):\n    return {\"é\": [a < b, '\\n']}  # 😀 </div>\n"
FRAGMENTS = [*"ab1 \n\t\r\\\"'<>/{}[](),:=é😀\x00\x7f\u2028", "null", "12", "```", "\\u00e9", '"""', "</par"]


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(schema_of, value))}
    return {"type": {str: "string", bool: "boolean", type(None): "null"}.get(type(value), "number")}


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def elements(value):
    if not isinstance(value, dict | list):
        return bare(value)
    pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(f"{MARK}<{key}>{elements(item)}{MARK}</{key}>" for key, item in pairs)


def write(name, pairs, **style):
    """Return a reply that calls `f` with these keys and values. `style` has options for `json.dumps`."""
    text = "{" + ", ".join(f'"{key}": {json.dumps(value, **style)}' for key, value in pairs) + "}"

    def each(form, spell, comma=""):
        return comma.join(form.format(key, spell(value)) for key, value in pairs)

    body = {
        "hermes": f'\n{{"name": "f", "arguments": {text}}}\n',
        "qwen3_xml": "\n<function=f>\n" + each("<parameter={}>\n{}\n</parameter>\n", bare) + "</function>\n",
        "gemma4": "call:f{" + each("{}:{}", gemma, ",") + "}",
        "kimi_k2": f"functions.f:0<|tool_call_argument_begin|>{text}",
        "minimax_m2": ' name="f">\n' + each('<parameter name="{}">{}</parameter>\n', bare),
        "minimax_m3": ' name="f">' + each(MARK + "<{0}>{1}" + MARK + "</{0}>", elements),
        "deepseek_v3": deepseek("function~tool sep~f\n") + f"```json\n{text}\n```",
        "deepseek_v31": deepseek("f~tool sep~") + text,
        "deepseek_v32": ' name="f">\n' + "".join(dsml_parameter(*pair) for pair in pairs),
        "glm47": "f" + each("<arg_key>{}</arg_key><arg_value>{}</arg_value>", bare),
        "mistral": f"f[ARGS]{text}",
        "llama3_json": f'{{"name": "f", "parameters": {text}}}',
        "pythonic": f"f({each('{}={}', ascii if style.get('ensure_ascii') else repr, ', ')})",
    }[name]
    format = CALL_FORMATS[name]
    return ALL_WRITTEN[name].block(body if name in UNMARKED else format.open + body + format.close)


def stream(name, text, schema, rng=None, size=1, complete=True):
    """Parse `text` in blocks. Return the whole result, its pieces, and how many calls broke after a piece."""
    parser, at = ReplyParser(ParserConfig(format=CALL_FORMATS[name], schemas={"f": schema})), 0
    while at < len(text):
        parser.feed(text[at : (at := at + (rng.randint(1, 12) if rng else size))])
    parser.finish(complete)
    pieces = parser.release().tool_call_deltas
    return parser.whole, pieces, check_pieces(pieces, parser.whole.tool_calls)


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3) if depth else 4
    if kind < 2:
        return "".join(rng.choices(FRAGMENTS, k=rng.choice([0, 1, 3, 12])))
    if kind == 2:
        return rng.choice([0, -12, 1.5, 1e-07, 10**30, True, False, None])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 3 else dict(zip(rng.sample(["a", "b_c", "d-e", "é"], 3), items, strict=False))


@each_format
def test_the_pieces_of_random_arguments_join_to_them(name):
    rng, count = random.Random(name), 0
    for _ in range(150):
        arguments = random_value(rng)
        text = write(name, arguments.items(), ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        for blocks in None, rng:
            whole, pieces, broken = stream(name, text, schema_of(arguments), blocks)
            assert (whole.content, broken) == ("", 0), text
            assert [call.arguments for call in whole.tool_calls] == [
                json.dumps(arguments, ensure_ascii=False)
            ]
            count += len(pieces) > 1
    assert count > 150


@pytest.mark.parametrize("name", BARE)
def test_a_value_whose_type_is_in_doubt_is_held_back(name):
    rng = random.Random(name)
    kinds = [[], ["string", "null"], ["string", "number"], ["string", "array"], ["array"], ["boolean"]]
    words = ["null", "TRUE", "1", "e5", "-", " ", "\n", "```", "json", "[", "]", '"', "{}", "apples"]
    for _ in range(600):
        text = write(name, [("a", "".join(rng.choices(words, k=rng.randint(1, 4)))), ("b", "end")])
        schema = {"type": "object", "properties": {"a": {"type": rng.choice(kinds)}}}
        whole, _, broken = stream(name, text, schema)
        assert parts(whole) == parts(stream(name, text, schema, size=len(text))[0])
        assert not (broken and whole.tool_calls), text


@each_format
def test_damaged_calls_keep_the_contract_however_they_are_split(name):
    rng, outcomes = random.Random(name), set()
    for _ in range(250):
        arguments = random_value(rng)
        text = write(name, arguments.items(), ensure_ascii=True) * 2
        for _ in range(rng.randint(1, 2)):
            at, to = rng.randrange(len(text)), rng.randrange(len(text))
            text = text[:at] + text[to : to + rng.choice([0, 1, 20])] + text[at + rng.choice([0, 1, 20]) :]
        schema, complete = schema_of(arguments), rng.random() < 0.7
        results = [stream(name, text, schema, *how, complete) for how in [(None, 1), (rng, 1), (None, 10**6)]]
        assert parts(results[0][0]) == parts(results[1][0]) == parts(results[2][0]), text
        outcomes.add((len(results[0][0].tool_calls) > 0, results[0][2] > 0))
    assert outcomes >= {(True, False), (False, True), (False, False)}


@each_format
@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null"]}, {}], ids=str)
def test_a_file_streams_while_it_is_written(name, schema):
    text = write(name, [("lines", [1, 2]), ("path", "a.py"), ("text", FILE * 20)], ensure_ascii=True)
    properties = {"lines": {"type": "array"}, "text": schema}
    whole, pieces, _ = stream(name, text, {"type": "object", "properties": properties}, size=4)
    assert parts(whole) == ("", "", [("f", {"lines": [1, 2], "path": "a.py", "text": FILE * 20})])
    assert max(len(piece.arguments) for piece in pieces) < 24


@pytest.mark.parametrize("name", [name for name in ALL_WRITTEN if name not in BARE or name == "minimax_m3"])
def test_a_nested_string_streams_too(name):
    arguments = {"edits": [{"old": FILE * 5, "new": FILE * 5}]}
    whole, pieces, _ = stream(name, write(name, arguments.items()), schema_of(arguments), size=4)
    assert parts(whole)[2] == [("f", arguments)] and max(len(piece.arguments) for piece in pieces) < 32


@each_format
def test_nothing_is_begun_before_a_known_name_and_a_value(name):
    text, schema = write(name, [("path", "VALUE")]), schema_of({"path": ""})
    for broken in text[: text.index("path") + len("path") + 1], re.sub(r"\bf\b", "g", text):
        whole, pieces, _ = stream(name, broken, schema, complete=False)
        assert (whole.content, pieces) == (broken, [])
    cut = text[: text.index("VALUE") + 3]
    whole, pieces, _ = stream(name, cut, schema, complete=False)
    assert (whole.content, "".join(piece.arguments for piece in pieces)) == (cut, '{"path": "VAL')


def test_arguments_before_the_name_come_in_one_piece():
    text = '<tool_call>{"arguments": {"a": "text"}, "name": "f"}</tool_call>'
    assert [(piece.name, piece.arguments) for piece in stream("hermes", text, {})[1]] == [
        ("f", '{"a": "text"}')
    ]


@pytest.mark.parametrize("name", [name for name in ALL_WRITTEN if name not in BARE])
def test_a_call_that_takes_a_value_back_is_sent_anew(name):
    for last, begun_twice in ("one", False), ("two", True):
        whole, _, broken = stream(name, write(name, [("a", "one"), ("b", 1), ("a", last)]), {})
        assert (parts(whole)[2], broken) == ([("f", {"a": last, "b": 1})], begun_twice)


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "pythonic"])
def test_surrogates_stream_as_they_are_in_the_whole_call(name):
    value = "😀\ud83d\ud83d!\ude00\ud83d\\\ud83d"
    whole, pieces, broken = stream(name, write(name, [("a", value)], ensure_ascii=True), {})
    assert (parts(whole)[2], broken) == ([("f", {"a": value})], 0) and len(pieces) > 6


@each_format
def test_a_string_may_quote_the_markers(name):
    format = CALL_FORMATS[name]
    value = f"a {format.close * (name != 'minimax_m3')} b {format.open * (name != 'minimax_m3')} c)] }}; d"
    whole, _, broken = stream(name, write(name, [("a", value)], ensure_ascii=False), schema_of({"a": ""}))
    assert (parts(whole), broken) == (("", "", [("f", {"a": value})]), 0)


@each_format
def test_the_work_is_linear_in_the_length_of_a_call(name, monkeypatch):
    """Work is counted in characters: those that each token finds unread, and those that are joined."""
    work, add, feed, join = [], Cursor.add, ReplyParser.feed, Cursor.text.fget
    monkeypatch.setattr(Cursor, "add", lambda self, text: (add(self, text), work.append(len(self._rest))))
    monkeypatch.setattr(Cursor, "text", property(lambda self: work.append(len(join(self))) or join(self)))
    monkeypatch.setattr(
        ReplyParser, "feed", lambda self, new: work.append(len(self._text)) or feed(self, new)
    )
    text = write(name, [("text", FILE * 500)])
    assert len(stream(name, text, schema_of({"text": ""}), size=16)[0].tool_calls) == 1
    assert len(text) < sum(work) < 10 * len(text)


@pytest.mark.parametrize("name", UNMARKED)
def test_a_model_that_loops_on_the_start_of_a_call_begins_only_one(name):
    text = ("<|python_tag|>" + write(name, [("a", 1), ("b", "END")]).split("END")[0][:-1]) * 500
    whole, _, broken = stream(name, text, {}, size=16)
    assert (parts(whole), broken) == (("", text, []), 1)


@pytest.mark.parametrize("name", UNMARKED)
@pytest.mark.parametrize("marking", ["special", "plain"])
def test_calls_without_markers_begin_the_answer_or_follow_the_tag(name, marking):
    speaker, written, rng = Speaker(name, marking), UNMARKED[name], random.Random(0)
    for before, thought, said in [
        ("", "", ""),
        (written.thinking, THOUGHT, ""),
        (f"{SAID}\n<|python_tag|>", "", SAID),
    ]:
        assert parts(speaker.say(before + written.block(), rng)) == (thought, said, CALLS)
        assert len(speaker.pieces) > 10
    assert parts(speaker.say(f"{written.block()}\n{SAID}", rng)) == ("", SAID, CALLS)
    assert parts(speaker.say(written.block(), rng, parallel=False)) == ("", "", CALLS[:1])
    assert parts(speaker.say(written.block(), rng, choice="none")) == ("", written.block(), [])


@pytest.mark.parametrize("name", UNMARKED)
@pytest.mark.parametrize(
    "answer",
    [
        "Hi",
        '{"answer": 4',
        '{"name": "Bob"',
        '{"name": "Dr W',
        '{"type": "cat"',
        "{x",
        "[1]",
        "[weather]",
        '["',
    ],
)
def test_an_answer_that_is_no_call_streams_at_once(name, answer):
    parser = ReplyParser(Speaker(name).request(tools=declare({"weather": {}})).parser_config)
    for character in answer:
        parser.feed(character)
    assert parts(parser.release()) == ("", answer, [])
