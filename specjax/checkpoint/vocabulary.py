"""Checking that a draft model and its target mean the same by each token id.

A model's embedding and head often have more rows than its tokenizer has tokens. The number of those padding
rows can differ within a family: Qwen2.5-0.5B has 151,936 rows, and Qwen2.5-7B has 152,064.
"""

from __future__ import annotations

from typing import NamedTuple

from specjax.checkpoint.source import Checkpoint, read_json
from specjax.errors import CheckpointError

_MOST_PADDING = 512  # If a tokenizer is missing, sizes that differ by more count as different tokenizers.


class _Tokens(NamedTuple):
    texts: dict[int, str]
    added: set[int]  # The ids of the added tokens, which fine-tunes often rename or extend.


def vocabulary_mismatch(drafter: Checkpoint, drafter_rows: int, target: Checkpoint, rows: int) -> str | None:
    """Describe how the drafter's tokens differ from the target's, or return None if they are the same."""
    ours, theirs = _read_tokens(drafter), _read_tokens(target)
    if ours and theirs:
        ids = (ours.texts.keys() | theirs.texts.keys()) - ours.added - theirs.added
        if (first := min((i for i in ids if ours.texts.get(i) != theirs.texts.get(i)), default=None)) is None:
            return None
        own, other = (repr(x.texts[first]) if first in x.texts else "unused" for x in (ours, theirs))
        return f"has another tokenizer than the target: token {first} is {own}, but {other} in the target"
    known = ours or theirs
    needed = max(known.texts.keys() - known.added, default=0) + 1 if known else 0
    may_be_padding = abs(drafter_rows - rows) <= _MOST_PADDING and needed <= min(drafter_rows, rows)
    if drafter_rows == rows or may_be_padding:
        return None
    return f"has vocab_size {drafter_rows}, but the target has {rows}, and they differ by more than padding"


def _read_tokens(checkpoint: Checkpoint) -> _Tokens | None:
    """Read the tokens in tokenizer.json, or return None if that file is missing or unreadable."""
    try:
        content = read_json(checkpoint.folder / "tokenizer.json")
        vocab, added = content["model"]["vocab"], {token["id"] for token in content.get("added_tokens") or ()}
        if isinstance(vocab, list):  # A Unigram model lists its tokens in order, each with a score.
            return _Tokens({id: text for id, (text, _) in enumerate(vocab)}, added)
        return _Tokens({id: text for text, id in vocab.items()}, added)
    except (CheckpointError, AttributeError, LookupError, TypeError, ValueError):
        return None
