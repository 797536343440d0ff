"""Count the multiplications of one layer of latent attention in a prefill chunk, absorbed and expanded.

    python benchmarks/latent_prefill.py --device mi355x

It needs no GPU. The kernels' own launch code cuts the tiles, and each tile is counted whole, with its padding
and its masked positions. The two matrices that absorb or expand are included.
"""

from __future__ import annotations

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax_kernels import CARDS, PAGE_SIZE, KVPages, LatentSizes, Sequences, abstract_weight
from specjax_kernels.gpu import attention, expanded
from specjax_kernels.gpu.launch import Target

SIZES = LatentSizes(16, 512, 64, 128, 128)  # DeepSeek-V3 on each of 8 cards, and Kimi-K2.5 on each of 4.
CHUNKS = [(512, 0), (4096, 0), (4096, 4096), (4096, 28672), (512, 32256)]  # New rows, and cached positions.
MATRICES = SIZES.rank * (SIZES.key_dim + SIZES.value_dim)  # The multiplications for one head of one position.


class Recorder(Target):
    """A target that runs no kernel, and counts the pairs of a query and a position that it would visit."""

    pairs: int
    expanded_positions: int

    def launch(self, name: str, kernel: Any, grid: Any, outputs: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        if name == "expand_latents":
            self.expanded_positions = int(inputs[3][0]) * expanded.BLOCK
        elif name.endswith("_attention"):
            end, span = np.asarray(inputs[3 if name == "paged_attention" else 2]), kernel.keywords["span"]
            heads = 1 if name == "paged_attention" else SIZES.heads  # The former has heads as rows.
            self.pairs = heads * end.shape[1] * int((-(-end.max(axis=1) // span) * span).sum())
        return jax.tree.map(lambda x: np.empty(x.shape, x.dtype), outputs)


def count(card: str, rows: int, cached: int) -> tuple[int, int]:
    """Return the multiplications in the absorbed form, and in the form that the device picks."""
    target, pages, layer = Recorder(CARDS[card]), (rows + cached) // PAGE_SIZE, jnp.int32(0)
    cache = KVPages(*(jnp.zeros(shape) for shape in KVPages.shapes(1, 1, 1, SIZES.rope_dim, SIZES.rank)))
    seqs = Sequences(jnp.zeros((1, pages), jnp.int32), *jnp.array([[0], [rows], [rows + cached]]))

    def queries(width: int) -> Any:
        return np.empty((rows, SIZES.heads, SIZES.rope_dim + width), jnp.bfloat16)

    attention.paged_attention(target, queries(SIZES.rank), cache, layer, seqs, scale=1)
    absorbed = target.pairs * (SIZES.rope_dim + 2 * SIZES.rank) + rows * SIZES.heads * MATRICES
    if not expanded.worth_expanding(target.card, SIZES, seqs, rows):
        return absorbed, absorbed
    matrix = abstract_weight((1, SIZES.rank), "bfloat16")
    expanded.expanded_attention(
        target, queries(SIZES.key_dim), cache, layer, seqs, matrix, matrix, scale=1, sizes=SIZES
    )
    return absorbed, target.pairs * sum(SIZES[2:]) + target.expanded_positions * SIZES.heads * MATRICES


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="mi355x", type=str.lower, choices=CARDS)
    card = parser.parse_args().device
    print("| New rows | Cached positions | Absorbed, billions | Expanded, billions | Ratio |")
    for rows, cached in CHUNKS:
        before, after = count(card, rows, cached)
        print(f"| {rows} | {cached} | {before / 1e9:.1f} | {after / 1e9:.1f} | {before / after:.2f} |")


if __name__ == "__main__":
    main()
