"""The chat templates that specjax has for models whose checkpoints come without one.

DeepSeek-V3.2 describes its prompts only in Python code, and specjax never runs a checkpoint's code.
"""

from __future__ import annotations

from importlib import resources
from pathlib import Path
from typing import Any

from specjax.checkpoint.source import read_json

_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


def with_default_template(tokenizer: Any, folder: Path) -> Any:
    """Return the transformers tokenizer from `folder`, with specjax's template if it needs that."""
    if not tokenizer.chat_template and _is_deepseek_v32(tokenizer, folder):
        template = resources.files("specjax.checkpoint") / "deepseek_v32.jinja"
        tokenizer.chat_template = template.read_text("utf-8")
    return tokenizer


def _is_deepseek_v32(tokenizer: Any, folder: Path) -> bool:
    if (config := folder / "config.json").is_file():
        return read_json(config).get("model_type") == "deepseek_v32"
    return _DSML in tokenizer.get_added_vocab()  # The setting `tokenizer` may name a folder without a model.
