"""Opening a tokenizer as `AutoTokenizer` would, but without importing `AutoTokenizer` after the first time.

That import also imports torch, if torch is installed. So the class that `AutoTokenizer` picks is saved in the
cache folder, with a digest of the tokenizer. Later starts use that class directly, for as long as it gives
the same tokenizer from the same settings.

With transformers 5.27 and torch 2.13 installed, this takes about a third of the time to open SmolLM2's
tokenizer. Without torch, it still saves one of transformers' two scans of all its models' source files.
"""

from __future__ import annotations

import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from specjax.checkpoint.default_templates import with_default_template
from specjax.checkpoint.files import cache_folder
from specjax.checkpoint.tekken import TEKKEN
from specjax.importing import without_collections


def open_tokenizer(folder: Path) -> Any:
    with without_collections():
        return with_default_template(_open(folder), folder)


def _open(folder: Path) -> Any:
    import transformers

    settings = [
        path.read_bytes()
        for path in (folder / "config.json", folder / "tokenizer_config.json")
        if path.is_file()
    ]
    # In some of Mistral's releases, tokenizer.json splits words differently from tekken.json, which is right.
    options = {"trust_remote_code": False, "fix_mistral_regex": (folder / TEKKEN).exists()}
    entry = cache_folder() / "tokenizers" / _digest(transformers.__version__, *settings)
    with suppress(Exception):  # If the entry is absent or stale, `AutoTokenizer` works or gives the error.
        module, name, digest = entry.read_text().split()
        kind = getattr(_import_alone(module, Path(transformers.__file__).parent), name)
        if issubclass(kind, transformers.PreTrainedTokenizerBase):
            tokenizer = kind.from_pretrained(folder, **options)
            if _fingerprint(tokenizer) == digest:
                return tokenizer
    # With mistral-common installed, `AutoTokenizer` would pick a class that has no Jinja template or backend.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, mistral_format=False, **options)
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(f"{type(tokenizer).__module__} {type(tokenizer).__name__} {_fingerprint(tokenizer)}")
    return tokenizer


def _import_alone(name: str, root: Path) -> Any:
    """Import a module of transformers without its packages, since `models` reads every model's files."""
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(
            name, root.joinpath(*name.split(".")[1:]).with_suffix(".py")
        )
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules.setdefault(name, module)
    return sys.modules[name]


def _fingerprint(tokenizer: Any) -> str:
    """A digest of a tokenizer's vocabulary, rules, chat template and special tokens."""
    return _digest(
        tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
    )


def _digest(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())
