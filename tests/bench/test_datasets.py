"""Prompt files as people save them."""

import bz2
import gzip
import json
import re

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest
import tiny

from specjax import InputError
from specjax.bench.datasets import HUB_SETS, load_prompts
from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.engine import encode_prompt

PROMPTS = ["Café; why?", 'Say "a, b"\nthen stop']
ROWS = [json.dumps({"id": i, "prompt": prompt}, ensure_ascii=False) for i, prompt in enumerate(PROMPTS)]
CELL = '"Say ""a, b""\nthen stop"'
FILES = {
    "lines.jsonl": "\n".join(ROWS) + "\n\n",
    "lines.json": "\n".join(ROWS),
    "lines-without-suffix": "\n".join(ROWS),
    "array.jsonl": f"[{','.join(ROWS)}]",
    "strings.json": json.dumps(PROMPTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": [{"Question": p} for p in PROMPTS]}),
    "mt-bench.jsonl": "\n".join(json.dumps({"turns": [p, "And then?"]}) for p in PROMPTS),
    "comma.csv": f"id,prompt\n1,Café; why?\n2,{CELL}\n",
    "one-column.CSV": f"prompt\nCafé; why?\n{CELL}\n",
    "excel.csv": f'sep=;\nMy prompts;\n;\n Prompt ;id\n"Café; why?";1\n;\n{CELL};2\n',
    "tabs.tsv": f"question\tanswer\nCafé; why?\tx\n{CELL}\ty",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_every_spelling_gives_the_same_prompts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert load_prompts(str(tmp_path / name)) == PROMPTS


def load(tmp_path, name, text, column=None):
    (tmp_path / name).write_text(text)
    return load_prompts(str(tmp_path / name), column)


def test_text_has_a_prompt_on_each_line(tmp_path):
    assert load(tmp_path, "a.txt", "[1] Why?\n\n two, three \n") == ["[1] Why?", "two, three"]


def test_conversations_lose_their_final_answer(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    shared = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
    assert load(tmp_path, "a.json", json.dumps([{"messages": chat}, shared, chat])) == [chat] * 3
    assert load(tmp_path, "b.jsonl", json.dumps({"messages": chat})) == [chat]


def test_unusual_and_split_fields(tmp_path):
    assert load(tmp_path, "a.csv", "prompt,Frage\nx,y\n", "frage") == ["y"]
    assert load(tmp_path, "a.jsonl", '{"instruction": "Sum", "input": "1 2", "tags": ["x"]}') == [
        "Sum\n\n1 2"
    ]


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def shared(*pairs):
    return {"conversations": turns(*pairs, keys=("from", "value"))}


def lines(*records):
    return "\n".join(map(json.dumps, records))


HI = turns(("user", "Hi"))
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOL = {"type": "function", "function": FUNCTION}


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """The text that a model gets for a prompt, from a template that shows tools and calls."""
    folder = tiny.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    (folder / "config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.a }}){% endfor %}"
        "{% endfor %}"
    )
    tokenizer = Tokenizer.load(Checkpoint.open(str(folder)))
    return lambda prompt: encode_prompt(tokenizer, prompt, as_chat=True).text


@pytest.mark.parametrize(
    "record",
    [
        {"messages": HI, "tools": [TOOL]},
        {"messages": HI, "functions": [FUNCTION]},
        {"prompt": "Hi", "tools": [{"type": "function"} | FUNCTION]},
        {"messages": HI, "tools": [{"name": "add", "input_schema": FUNCTION["parameters"]}]},
        shared(("human", "Hi")) | {"tools": json.dumps([FUNCTION])},
        {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": HI, "tools": [TOOL]}},
    ],
)
def test_a_records_tools_reach_the_template(tmp_path, render, record):
    for count in (1, 2):
        prompts = load(tmp_path, "a.jsonl", lines(*[record] * count))
        assert list(map(render, prompts)) == [f"{json.dumps(TOOL)}<user>Hi"] * count


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief", "messages": HI},
        {"system": "Be brief"} | shared(("human", "Hi"), ("gpt", "Hello")),
        {"system": [{"type": "text", "text": "Be brief"}], "messages": HI},
        {"System_Prompt": "Be brief", "question": "Hi"},
        {"custom_id": "1", "url": "/v1/responses", "body": {"instructions": "Be brief", "input": "Hi"}},
        {"system": "Be brief", "messages": turns(("system", "Be brief"), ("user", "Hi"))},
    ],
)
def test_a_system_prompt_beside_the_prompt_comes_first_and_once(tmp_path, record):
    assert load(tmp_path, "a.jsonl", lines(record)) == [turns(("system", "Be brief"), ("user", "Hi"))]


def test_earlier_turns_beside_the_prompt_come_before_it(tmp_path):
    earlier, record = turns(("user", "A"), ("assistant", "B")), {"instruction": "Hi", "system": "S"}
    text = lines(record | {"history": [["A", "B"]]}, record | {"history": earlier})
    assert load(tmp_path, "a.jsonl", text) == [turns(("system", "S")) + earlier + HI] * 2


def test_raw_text_stays_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines({"prompt": "Hi", "system": "Be brief", "tools": [TOOL]}))
    assert load_prompts(str(tmp_path / "a.jsonl"), raw=True) == ["Hi"]


def test_sharegpts_roles_are_mapped(tmp_path, render, caplog):
    call = json.dumps({"name": "add", "arguments": {"a": 1}})
    pairs = ("Human ", "A"), ("chatgpt", "B"), ("user", "C"), ("function_call", call), ("observation", "D")
    [prompt] = load(tmp_path, "a.json", json.dumps([shared(*pairs, ("bard", "E"))]))
    assert render(prompt) == "<user>A<assistant>B<user>C<assistant>add(1)<tool>D"
    assert not caplog.messages


def test_messages_from_parquet_lose_the_keys_that_they_never_had(tmp_path, render):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    messages = [*HI, call, *turns(("tool", "2"), ("assistant", None), ("user", "So?"))]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": messages}]), tmp_path / "a.parquet")
    [prompt] = load_prompts(str(tmp_path / "a.parquet"))
    assert prompt[0] == HI[0] and render(prompt) == "<user>Hi<assistant>add(1)<tool>2<assistant><user>So?"


@pytest.mark.parametrize(
    "empty",
    [shared(), shared(("gpt", "Hello")), shared(("human", "")), {"prompt": " "}, {"prompt": None}],
)
def test_empty_records_are_skipped_and_counted(tmp_path, caplog, empty):
    assert load(tmp_path, "a.jsonl", lines({"prompt": "a"}, empty, empty, {"prompt": "b"})) == ["a", "b"]
    [message] = caplog.messages
    assert "2 of 4 records have no prompt" in message and "record 2" in message


@pytest.mark.parametrize(
    ("record", "prompt", "says"),
    [
        ({"prompt": "Hi", "tools": "a hammer"}, "Hi", "tools"),
        ({"prompt": "Hi", "functions": ["main"]}, "Hi", "tools"),
        ({"prompt": "Hi", "tools": [TOOL, TOOL]}, "Hi", "tools"),
        (shared(("function_call", "f()"), ("human", "Hi")), turns(("assistant", "f()")) + HI, "not JSON"),
        (shared(("narrator", "A"), ("narrator", "B")), turns(("narrator", "A"), ("narrator", "B")), "role"),
    ],
)
def test_an_odd_record_is_used_and_counted(tmp_path, caplog, record, prompt, says):
    assert load(tmp_path, "a.jsonl", lines({"prompt": "a", "tools": "[]"}, record)) == ["a", prompt]
    [message] = caplog.messages
    assert "1 of 2 records" in message and says in message


@pytest.mark.parametrize("key", ["messages", "history", "functions"])
def test_a_wrapper_may_have_the_name_of_a_records_field(tmp_path, key):
    assert load(tmp_path, "a.json", json.dumps({key: PROMPTS})) == PROMPTS


def test_an_openai_batch_file(tmp_path):
    bodies = {"model": "m", "messages": HI, "max_tokens": 5}, {"model": "m", "prompt": "Once"}
    text = lines(*({"custom_id": str(i), "method": "POST", "body": body} for i, body in enumerate(bodies)))
    assert load(tmp_path, "batch.jsonl", text) == [HI, "Once"]


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "zst": lambda x: bytes(pyarrow.compress(x, "zstd"))}


@pytest.mark.parametrize("name", ["lines.jsonl", "tabs.tsv"])
@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file(tmp_path, name, suffix):
    packed = PACKERS[suffix](FILES[name].encode())
    (path := tmp_path / f"{name}.{suffix}").write_bytes(packed)
    assert load_prompts(str(path)) == PROMPTS
    path.write_bytes(packed[:-12])
    with pytest.raises(InputError, match="Cannot read"):
        load_prompts(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("last", ["é?", "“€5” - Größe…", '<meta charset="iso-8859-5"> café au lait'])
def test_one_late_line_decides_the_encoding(tmp_path, caplog, encoding, last):
    prompts = ["A plain line"] * 20_000 + [last]
    text = "\ufeff" * (encoding == "utf-16-be") + "\n".join(prompts) + "\n"
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert load_prompts(str(tmp_path / "a.txt")) == prompts
    assert ["Windows-1252" in message for message in caplog.messages] == [True] * (encoding == "cp1252")


def test_utf8_that_is_cut_within_a_character_loses_only_that(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("Café\n日本語".encode()[:-1])
    assert load_prompts(str(tmp_path / "a.txt")) == ["Café", "日本\ufffd"]
    assert "damaged character (U+FFFD) on line 2" in caplog.text


def test_utf8_with_a_bad_byte_inside_is_not_misread_in_silence(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("Café\n".encode() + b"It\x92s\nEnd\n")
    assert load_prompts(str(tmp_path / "a.txt"))[2] == "End"
    assert "a.txt is not valid UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "", "holds no prompts"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": oops}', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": 7}', "record 2 has no prompt text"),
        ("a.jsonl", '{"prompt": ""}\n{"conversations": []}', "holds no prompts"),
        ("a.jsonl.gz", '{"prompt": "a"}', "Cannot read"),
        ("a.jsonl", '{"frage": "a"}', "no field named 'prompt', only 'frage'"),
        ("a.csv", "a,b\n1,2", "no header row with a column named 'prompt'"),
        ("a.csv", "prompt\nOne, two", "line 2 has more cells than its header"),
        ("a.csv", 'prompt\n"One\ntwo\n', "quote"),
        ("a.xlsx", "PK\3\4\0", "is not text"),
        ("a.parquet", "x", "not valid Parquet"),
    ],
)
def test_a_bad_file_is_named_with_the_place(tmp_path, name, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("gsm8k", {"question": "Q{}", "answer": "A"}, "Q{}\nPlease reason step by step"),
        ("MATH-500", {"problem": "Q", "solution": "S"}, "Q\nPlease reason step by step"),
        ("humaneval", {"task_id": "0", "prompt": "def f():"}, "the tests:\n```python\ndef f():\n```"),
        ("mbpp", {"prompt": "Write f.", "code": "c", "test_list": ["t"]}, "Write f."),
    ],
)
def test_a_named_data_set_from_a_local_copy_of_the_hub(tmp_path, monkeypatch, name, row, expected):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="Cannot download"):
        load_prompts(name)
    repository, file, *_ = HUB_SETS[name.lower().replace("-", "")]
    root, commit = tmp_path / f"datasets--{repository.replace('/', '--')}", "a" * 40
    path = root / "snapshots" / commit / file
    path.parent.mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(commit)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row, row]), path)
    else:
        path.write_text(f"{json.dumps(row)}\n" * 2)
    assert [expected in prompt for prompt in load_prompts(name)] == [True, True]
