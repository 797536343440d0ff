"""Opening a tokenizer as `AutoTokenizer` would, mostly without it.

Importing it takes seconds where torch is installed. So the class that it picks is noted, with a digest of the
result, and later starts use that class for as long as it gives the same tokenizer from the same settings.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from specjax.checkpoint.files import cache_folder


def open_tokenizer(folder: Path) -> Any:
    import transformers

    settings = [
        path.read_bytes()
        for path in (folder / "config.json", folder / "tokenizer_config.json")
        if path.is_file()
    ]
    note = cache_folder() / "tokenizers" / _digest(transformers.__version__, *settings)
    with suppress(Exception):  # Whatever goes wrong here, the long way works or explains.
        name, digest = note.read_text().split()
        kind = getattr(transformers, name)
        if issubclass(kind, transformers.PreTrainedTokenizerBase):
            tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
            if _essence(tokenizer) == digest:
                return tokenizer
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{type(tokenizer).__name__} {_essence(tokenizer)}")
    return tokenizer


def _essence(tokenizer: Any) -> str:
    return _digest(
        tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
    )


def _digest(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())
