"""Loading prompts from a file in any common format, or from a well-known data set on the Hub.

This module splits a file into records, and `records.py` finds the prompt in each record.
"""

from __future__ import annotations

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from specjax.bench.records import COLUMNS, COMPANIONS, Prompt, is_dialogue, read_record
from specjax.errors import InputError

log = logging.getLogger("specjax")

Records = Iterator[tuple[str, Any]]  # Each record, after its place in the file, such as "line 3".

_STEPS = "{}\nPlease reason step by step, and put your final answer within \\boxed{{}}."
_SOLVE = (
    "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{}\n```"
)
# Each data set's repository, the file of its test split, its prompt column, and the instruction that the
# DSpark paper's evaluation wraps each prompt in.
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
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def load_prompts(source: str, column: str | None = None, raw: bool = False) -> list[Prompt]:
    """Load the prompts of a file or of a data set in `HUB_SETS`, and warn about unusual records.

    `column` names the field that holds the prompt. With `raw`, a text prompt ignores the fields beside it.
    """
    path = Path(source).expanduser()
    name = source.lower().replace("-", "").replace("_", "")
    if not path.is_file() and name in HUB_SETS:
        return _from_hub(name)
    if not path.exists() or path.is_dir():
        raise InputError(
            f"The data set {source} is not a file. Give a file, or one of {', '.join(HUB_SETS)}."
        )
    try:
        records = list(_records(path, column))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    prompts: list[Prompt] = []
    odd: dict[str, list[str]] = {}  # The places of the records that each remark is about.
    for where, record in records:
        remarks: list[str] = []
        if prompt := read_record(f"{path}, {where}", record, column, raw, remarks.append):
            prompts.append(prompt)
        for remark in dict.fromkeys(remarks) if prompt else ["have no prompt, and are skipped"]:
            odd.setdefault(remark, []).append(where)
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    for remark, places in odd.items():
        log.warning(
            "In %s, %d of %d records %s. The first is %s.", path, len(places), len(records), remark, places[0]
        )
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
    return [wording.format(prompt) for prompt in load_prompts(path, column, raw=True)]


def _records(path: Path, column: str | None) -> Records:
    """Split a file into records. Its suffix gives the format, though JSON is also told by how it starts."""
    compression = _COMPRESSED.get(path.suffix.lower())
    suffix = Path(path.stem if compression else path).suffix.lower()
    if suffix == ".parquet":
        return _parquet(path)
    text = _decode(path, _unpack(path, compression) if compression else path.read_bytes())
    if suffix in (".csv", ".tsv"):
        return _table(path, text, column)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*[\["{]|\{\s*")', text):
        return _json(path, text)
    return ((f"line {n}", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _unpack(path: Path, compression: str) -> bytes:
    import pyarrow

    with pyarrow.input_stream(path, compression) as stream:
        return stream.read()


def _decode(path: Path, raw: bytes) -> str:
    """Decode a file in the encoding that chardet detects, and normalise its line endings."""
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text. Save it as JSONL, JSON, CSV or plain text, in UTF-8.")
    text = raw.decode(encoding, errors="replace")
    if encoding == "Windows-1252" and not raw.isascii():
        log.warning("%s is not valid UTF-8, so all of it is read as %s. Save it as UTF-8.", path, encoding)
    elif (at := text.find("\ufffd")) >= 0:
        log.warning("%s has a damaged character (U+FFFD) on line %d.", path, text.count("\n", 0, at) + 1)
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not valid Parquet: {error}") from error
    return ((f"row {n}", row) for n, row in enumerate(rows, 1))


def _json(path: Path, text: str) -> Records:
    """Read one JSON value after another, which covers both JSON and JSON Lines under either suffix."""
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
        if isinstance(whole, dict):  # The records may be inside a wrapper, as in {"data": [...]}.
            has_prompt = any(key.lower() in COLUMNS for key in whole)
            own = "turns", "conversations", *(COMPANIONS if has_prompt else ())
            lists = [v for key, v in whole.items() if isinstance(v, list) and key not in own]
            single = any(isinstance(v, str) and key.lower() in COLUMNS for key, v in whole.items())
            whole = lists[0] if len(lists) == 1 and not single else whole
        if isinstance(whole, list) and not is_dialogue(whole):
            values = whole
    return ((f"record {n}", value) for n, value in enumerate(values, 1))


def _rows(text: str, delimiter: str, strict: bool) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    return [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]


def _find_header(path: Path, text: str, column: str | None) -> tuple[str, int]:
    """Find a table's header, an early row that names a prompt column. Return its delimiter and index."""
    names = {column.strip().lower()} if column else set(COLUMNS)
    for delimiter in "\t,;|" if ".tsv" in path.name.lower() else ",;\t|":
        for index, (_, row) in enumerate(_rows(text[:65536], delimiter, strict=False)[:20]):
            if names & {cell.strip().lower() for cell in row}:
                return delimiter, index
    raise InputError(
        f"{path} has no header row with a column named {column or 'prompt'!r}. Add one, name the column "
        "with --prompt-column, or save one prompt a line as .txt."
    )


def _table(path: Path, text: str, column: str | None) -> Records:
    """Read the rows of a CSV or TSV file as dicts."""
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
