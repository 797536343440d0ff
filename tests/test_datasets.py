"""Prompt files as people save them."""

import json
import re

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

from specjax import InputError
from specjax.bench.datasets import HUB_SETS, load_prompts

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


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "", "holds no prompts"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": oops}', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ""}', "record 2 has no prompt text"),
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
