"""The tokens that `allowed_token_ids` and `bad_words` keep a request from generating."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from specjax.checkpoint import Tokenizer
from specjax.errors import InputError

_MAX_TOKENS = 16384  # The most tokens in all of a request's bad words. This bounds the cost of each row.


class BannedTokens:
    """The tokens that are always banned, and those that are banned after certain others.

    A bad word's last token is banned wherever the output ends with the word's other tokens. The device
    applies `always` by itself, as a logit bias. Words of several tokens need a mask from the host.
    """

    def __init__(self, vocab_size: int, allowed: Sequence[int] | None, words: Sequence[list[int]]) -> None:
        self.always = np.full(vocab_size, allowed is not None)
        self.always[list(allowed or ())] = False
        self.always[[word[0] for word in words if len(word) == 1]] = True
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in (word for word in words if len(word) > 1):
            self._after[tuple(start)].append(last)
        self._lengths = set(map(len, self._after))
        self.context = max(self._lengths, default=0)  # How many of the output's last tokens matter.

    def after(self, output: Sequence[int]) -> list[int]:
        """Return the tokens that would complete a bad word, given the last tokens of the output."""
        endings = {tuple(output[-length:]) for length in self._lengths}
        return [token for ending in endings for token in self._after.get(ending, ())]


def encode_bad_words(tokenizer: Tokenizer, words: Sequence[str]) -> list[list[int]]:
    """Return the tokens of each word as it would begin a text, and as it would follow a space."""
    encoded = []
    for word in words:
        try:
            bare, spaced = (tokenizer.encode(space + word.lstrip(), False) for space in ("", " "))
        except InputError:
            raise InputError(
                f"bad_words has {word!a:.60}, which is not valid Unicode.", "bad_words"
            ) from None
        if not bare:
            raise InputError(
                f"bad_words has {word!r:.60}, which is blank. Use logit_bias for it.", "bad_words"
            )
        encoded += [bare, spaced]
    if (total := sum(map(len, encoded))) > _MAX_TOKENS:
        raise InputError(
            f"bad_words has {total} tokens, counting each word with and without a space before it. The limit "
            f"is {_MAX_TOKENS}.",
            "bad_words",
        )
    return encoded
