"""Building Mistral's Tekken tokenizer for the releases that have tekken.json but no tokenizer.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any

TEKKEN = "tekken.json"


def load_tekken_tokenizer(folder: Path) -> Any:
    """Build a transformers tokenizer from `folder`.

    `AutoTokenizer` would give one that knows neither <s> nor </s>. The chat template comes from a file in the
    folder, or else from the package mistral-common if that is installed.
    """
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(folder / TEKKEN))
    tokenizer.add_bos_token = True
    return tokenizer
