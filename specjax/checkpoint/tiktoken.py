"""Building Kimi's tokenizer, which is released as a tiktoken vocabulary and a Python file.

specjax never runs a checkpoint's code, so this module supplies what that file would: the pattern that splits
text into words, and the special tokens.
"""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

VOCABULARY = "tiktoken.model"

_UPPER, _LOWER = (
    rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = "|".join(
    [
        r"\p{Han}+",
        f"{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}",
        f"{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_RESERVED = 256  # The number of special ids after the vocabulary. tokenizer_config.json names some of them.


def load_kimi_tokenizer(folder: Path, settings: dict[str, Any]) -> Any:
    """Build a transformers tokenizer from `folder`. `settings` is the content of tokenizer_config.json."""
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    # The converter would read the file with the tiktoken package, which keeps a copy in the temporary folder
    # under the file's path alone. Tried with tiktoken 0.14, a file that had changed still gave the old
    # vocabulary. So the file is read here, and the converter is handed the result.
    lines = map(bytes.split, (folder / VOCABULARY).read_bytes().strip().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    converter = TikTokenConverter(pattern=WORDS)
    converter.load_tiktoken_bpe = lambda _: ranks
    inner, named = converter.converted(), settings.get("added_tokens_decoder", {})
    for token_id in range(len(ranks), len(ranks) + _RESERVED):
        entry = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        inner.add_tokens([AddedToken(entry["content"], normalized=False, special=entry.get("special", True))])
    template = folder / "chat_template.jinja"
    roles = {role: settings.get(role) for role in ("bos_token", "eos_token")}
    return PreTrainedTokenizerFast(
        tokenizer_object=inner,
        chat_template=template.read_text("utf-8-sig") if template.exists() else settings.get("chat_template"),
        **{role: token["content"] if isinstance(token, dict) else token for role, token in roles.items()},
    )
