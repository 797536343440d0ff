"""The data set `random`: prompts of random token ids, for timing requests of exactly known lengths."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from specjax.errors import InputError

if TYPE_CHECKING:
    from specjax.checkpoint import Tokenizer


@dataclass(frozen=True)
class RandomPrompts:
    """The lengths of random requests, with vLLM's defaults.

    A length is drawn uniformly from those that differ from its mean by at most its ratio of that mean. The
    prefix is the same in every prompt, and comes on top of `input_len`.
    """

    input_len: int = 1024
    output_len: int = 128
    prefix_len: int = 0
    input_ratio: float = 0.0
    output_ratio: float = 0.0
    seed: int = 0

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        inputs, outputs = self._ranges
        return self.prefix_len + inputs[-1] + outputs[-1]

    def draw(self, vocabulary: Sequence[int]) -> Iterator[tuple[list[int], int]]:
        """Yield requests without end, each as its prompt's token ids and the length of its output."""
        rng, ids = np.random.default_rng(self.seed % 2**64), np.asarray(vocabulary)
        prefix = rng.choice(ids, self.prefix_len).tolist()
        while True:
            length, output_len = (int(rng.integers(span.start, span.stop)) for span in self._ranges)
            yield prefix + rng.choice(ids, length).tolist(), output_len

    @property
    def _ranges(self) -> list[range]:
        """The possible lengths of an input and of an output. Neither is ever empty."""
        return [
            range(max(math.floor(mean * (1 - ratio)), 1), math.ceil(mean * (1 + ratio)) + 1)
            for mean, ratio in ((self.input_len, self.input_ratio), (self.output_len, self.output_ratio))
        ]


def range_ratios(text: str) -> tuple[float, float]:
    """Parse --random-range-ratio into the ratios of the inputs and of the outputs."""
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else {"input": text, "output": text}
        ratios = float(given["input"]), float(given["output"])
        if all(0 <= ratio < 1 for ratio in ratios):
            return ratios
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(
        "--random-range-ratio takes a number from 0 to less than 1, or two as in "
        f'{{"input": 0.3, "output": 0.5}}, not {text!r}. As in vLLM, 0 makes all lengths the same.'
    )


def ordinary_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of a tokenizer's vocabulary, without its control tokens."""
    import tokenizers

    ids = tokenizers.Tokenizer.from_str(tokenizer.to_json()).get_vocab().values()
    return sorted(set(ids) - tokenizer.control_ids)
