"""Prompts from a file as people save it, or from a well-known data set on the Hub."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.errors import InputError

Prompt = str | list[dict[str, Any]]
Records = Iterator[tuple[str, Any]]  # Where each record stands, and the record.

_STEPS = "{}\nPlease reason step by step, and put your final answer within \\boxed{{}}."
_SOLVE = (
    "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{}\n```"
)
# Repository, test split, column, and the wording of the DSpark paper's evaluation.
HUB_SETS = {
    "gsm8k": ("openai/gsm8k", "main/test-00000-of-00001.parquet", "question", _STEPS),
    "math500": ("HuggingFaceH4/MATH-500", "test.jsonl", "problem", _STEPS),
    "humaneval": (
        "openai/openai_humaneval",
        "openai_humaneval/test-00000-of-00001.parquet",
        "prompt",
        _SOLVE,
    ),
    "mbpp": ("google-research-datasets/mbpp", "sanitized/test-00000-of-00001.parquet", "prompt", "{}"),
}
_COLUMNS = "prompt prompts messages conversations turns question problem instruction text query input".split()  # noqa: SIM905
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names.
_BOMS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]


def load_prompts(source: str, column: str | None = None) -> list[Prompt]:
    path = Path(source).expanduser()
    name = source.lower().replace("-", "").replace("_", "")
    if not path.is_file() and name in HUB_SETS:
        return _from_hub(name)
    if not path.exists() or path.is_dir():
        raise InputError(
            f"The data set {source} is not a file. Give a file, or one of {', '.join(HUB_SETS)}."
        )
    try:
        prompts = [_prompt(f"{path}, {where}", record, column) for where, record in _records(path, column)]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    return prompts


def _from_hub(name: str) -> list[Prompt]:
    from huggingface_hub import hf_hub_download

    repository, file, column, wording = HUB_SETS[name]
    try:
        path = hf_hub_download(repository, file, repo_type="dataset")
    except Exception as error:  # The Hub's client lets the errors of its HTTP library through.
        raise InputError(
            f"Cannot download {file} of the data set {repository} ({type(error).__name__}). Check your "
            "connection, or give a local file."
        ) from error
    return [wording.format(prompt) for prompt in load_prompts(path, column)]


def _records(path: Path, column: str | None) -> Records:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path)
    text = _decode(path)
    if suffix in (".csv", ".tsv"):
        return _table(path, text, column)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*[\["{]|\{\s*")', text):
        return _json(path, text)
    return ((f"line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _decode(path: Path) -> str:
    raw = path.read_bytes()
    encoding = next((name for mark, name in _BOMS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # What Windows programs call ANSI.
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as JSONL, JSON, CSV or plain text, in UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not valid Parquet: {error}") from error
    return ((f"row {n}", row) for n, row in enumerate(rows, 1))


def _json(path: Path, text: str) -> Records:
    """One value after another, which covers JSON and JSON Lines under either suffix."""
    values, decoder, gap, end = [], json.JSONDecoder(strict=False), re.compile(r"[\s,\ufeff]*"), 0
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Repair that line."
            ) from error
        values.append(value)
    if len(values) == 1:
        [whole] = values
        if isinstance(whole, dict):  # Perhaps a wrapper, as in {"data": [...]}.
            lists = [
                v for key, v in whole.items() if isinstance(v, list) and key not in ("turns", "conversations")
            ]
            single = any(isinstance(v, str) and key.lower() in _COLUMNS for key, v in whole.items())
            whole = lists[0] if len(lists) == 1 and not single else whole
        if isinstance(whole, list) and not _is_dialogue(whole):
            values = whole
    return ((f"record {n}", value) for n, value in enumerate(values, 1))


def _rows(text: str, delimiter: str, strict: bool) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    return [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]


def _find_header(path: Path, text: str, column: str | None) -> tuple[str, int]:
    """The delimiter under which an early row names a prompt column, and that row's index."""
    names = {column.strip().lower()} if column else set(_COLUMNS)
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        for index, (_, row) in enumerate(_rows(text[:65536], delimiter, strict=False)[:20]):
            if names & {cell.strip().lower() for cell in row}:
                return delimiter, index
    raise InputError(
        f"{path} has no header row with a column named {column or 'prompt'!r}. Add one, name the column "
        "with --prompt-column, or save one prompt a line as .txt."
    )


def _table(path: Path, text: str, column: str | None) -> Records:
    delimiter, at = _find_header(path, text, column)
    try:
        (_, header), *rows = _rows(text, delimiter, strict=True)[at:]
    except csv.Error as error:
        raise InputError(
            f"{path} has a misplaced quote ({error}). Inside a quoted cell, write it twice."
        ) from error
    for line, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more cells than its header. Put a prompt that holds "
                f"{delimiter!r} in double quotes."
            )
        if row != header:
            yield f"line {line}", dict(zip(header, [*row, *[""] * len(header)], strict=False))


def _is_dialogue(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(
            isinstance(turn, dict) and ({"role", "content"} <= set(turn) or {"from", "value"} <= set(turn))
            for turn in value
        )
    )


def _prompt(where: str, record: Any, column: str | None) -> Prompt:
    if isinstance(record, dict):
        fields = {str(key).strip().lower(): value for key, value in record.items()}
        name = next((n for n in ([column.strip().lower()] if column else _COLUMNS) if n in fields), None)
        if name is None:
            raise InputError(
                f"{where} has no field named {column or 'prompt'!r}, only {', '.join(map(repr, record))}. "
                "Name the right one with --prompt-column."
            )
        record = fields[name]
        if name == "instruction" and not column and fields.get("input"):  # Alpaca's two halves.
            record = f"{record}\n\n{fields['input']}"
    if _is_dialogue(record):
        turns = [
            t if "role" in t else {"role": _ROLES.get(t["from"], t["from"]), "content": t["value"]}
            for t in record
        ]
        while turns and turns[-1]["role"] == "assistant":  # The answer is the model's to give.
            turns.pop()
        if turns:
            return turns
    elif isinstance(record, list) and record:  # MT-Bench's turns: the first stands alone.
        record = record[0]
    if not isinstance(record, str) or not record.strip():
        raise InputError(f"{where} has no prompt text, but {record!r:.40}. Fill it in or remove it.")
    return record
