"""The kernels for latent attention with expanded heads, which is the cheaper form for a long prompt.

The first kernel expands the contexts of some sequences into a workspace, as a key and a value for each head.
The second attends over that workspace. The workspace has a fixed size, and is divided into blocks of
positions. The device picks the sequences that gain from this form and that fit.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.cards import Card
from specjax_kernels.gpu.attention import _locate, _widen
from specjax_kernels.gpu.chosen import add_to_softmax
from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot
from specjax_kernels.paging import CAUSAL, PAGE_SIZE, KVPages, Sequences, tile_queries
from specjax_kernels.reference.attention import MASKED, Softmax, start_softmax
from specjax_kernels.reference.latent import LatentSizes
from specjax_kernels.weights import Weight

BLOCK = 128  # The positions in a block of the workspace.
# The workspace holds this many positions even if no context is as long, since a batch may have many prompts.
_USUAL_ROOM = 2**16
_LARGEST_ARRAY = 2**30  # In elements, for the keys and for the values.


def _pieces(size: int, widest: int) -> list[tuple[int, int]]:
    """Cut `size` columns into pieces whose widths are powers of two. Return each one's start and width."""
    width = min(1 << size.bit_length() - 1, widest) if size else 0
    return [*_pieces(size - width, widest), (size - width, width)] if size else []


def room(card: Card, sizes: LatentSizes, tokens: int, max_len: int) -> int:
    """Return the blocks in the workspace of a pass of `tokens` rows, or 0 if such a pass never expands."""
    fewest, value_dim = card.tiles.expanded_rows, sizes.value_dim
    has_tiles = all(size % MIN_SIDE == 0 for size in sizes[1:]) and value_dim & value_dim - 1 == 0
    if tokens < 4 * fewest or not has_tiles:
        return 0
    # A batch usually holds the end of one long prompt and the start of the next.
    wanted = max(pl.cdiv(max_len, BLOCK) + pl.cdiv(tokens, BLOCK), _USUAL_ROOM // BLOCK)
    largest = _LARGEST_ARRAY // (BLOCK * sizes.heads * max(sizes.key_dim, value_dim))
    return min(wanted, largest, tokens // fewest * pl.cdiv(max_len, BLOCK))


def workspace_shapes(sizes: LatentSizes, blocks: int) -> list[tuple[int, ...]]:
    """Return the shapes of the rotated keys, of the rest of the keys, and of the transposed values."""
    return [
        (blocks, BLOCK, sizes.rope_dim),
        (sizes.heads, blocks, BLOCK, sizes.key_dim),
        (sizes.heads, blocks, sizes.value_dim, BLOCK),
    ]


def _running_sum(counts: Array) -> Array:
    """Return `cumsum(counts)`, which XLA would compile to several kernels."""
    return jnp.where(jnp.tri(len(counts), dtype=bool), counts, 0).sum(axis=1)


def worth_expanding(card: Card, sizes: LatentSizes, seqs: Sequences, tokens: int) -> Array | None:
    """Return the sequences that need fewer multiplications with expanded heads, as far as there is room.

    Expanding a position costs as much as absorbing the same matrices for a row. So only the positions of
    earlier passes are an extra cost, against which each pair of a row and a position saves something.
    """
    if not (blocks := room(card, sizes, tokens, seqs.table.shape[1] * PAGE_SIZE)):
        return None
    rows, cached = seqs.counts.astype(jnp.float32), (seqs.lengths - seqs.counts).astype(jnp.float32)
    width, needed = sizes.key_dim + sizes.value_dim, pl.cdiv(seqs.lengths, BLOCK)
    saves = rows * (cached + rows / 2) * (2 * sizes.rank - width) > cached * (sizes.rank * width)
    wants = saves & (seqs.counts >= card.tiles.expanded_rows) & (needed <= blocks)
    return wants & (_running_sum(needed * wants) <= blocks)


def _expand_kernel(*refs: Any, target: Target, programs: int) -> None:
    """Expand every `programs`-th block of the workspace for one head."""
    slots_ref, starts_ref, lengths_ref, used_ref, table_ref, layer_ref, keys_ref, values_ref = refs[:8]
    to_keys_ref, to_values_ref, rope_out, keys_out, values_out = refs[8:]
    head, first, layer = pl.program_id(0), pl.program_id(1), layer_ref[0]
    rope_dim, key_dim, value_dim = rope_out.shape[2], keys_out.shape[3], values_out.shape[2]
    rank = to_keys_ref.shape[0] // keys_out.shape[0]
    skipped = values_ref.shape[4] - rank  # A cache with an indexer has the rotated key before the latent.
    depth, index = min(rank & -rank, 128 // keys_out.dtype.itemsize), jnp.arange(BLOCK)
    widest = target.card.tiles.widest_head // 4  # The columns of a block's product that fit in registers.

    def expand(turn: Array, _: None) -> None:
        block = first + turn * programs
        # The last position is repeated to the end of its block, since the cache may hold NaN after it.
        positions = jnp.minimum(starts_ref[block] + index, lengths_ref[block] - 1)
        pages, offsets = (x[:, None] for x in _locate(table_ref, slots_ref[block], positions, None))

        def multiply(columns: Array, for_keys: bool) -> Array:
            def add(step: Array, total: Array) -> Array:
                inner = step * depth + jnp.arange(depth)
                latents = _widen(
                    target, values_ref[layer, pages, 0, offsets, skipped + inner[None, :]], keys_out
                )
                if for_keys:
                    matrix = to_keys_ref[head * rank + inner[:, None], columns[None, :]]
                    return total + dot(latents, matrix.astype(latents.dtype))
                matrix = to_values_ref[head * value_dim + columns[:, None], inner[None, :]]
                return total + dot(matrix.astype(latents.dtype), latents.T)

            shape = (BLOCK, len(columns)) if for_keys else (len(columns), BLOCK)
            return jax.lax.fori_loop(0, rank // depth, add, jnp.zeros(shape, jnp.float32)).astype(
                keys_out.dtype
            )

        for start, width in _pieces(key_dim, widest):
            columns = start + jnp.arange(width)
            keys_out[head, block, index[:, None], columns[None, :]] = multiply(columns, True)
        for start, width in _pieces(value_dim, widest):
            columns = start + jnp.arange(width)
            values_out[head, block, columns[:, None], index[None, :]] = multiply(columns, False)

        @pl.when(head == 0)
        def copy_rotated_keys() -> None:
            for start, width in _pieces(rope_dim, 128):
                at = start + jnp.arange(width)[None, :]
                keys = (
                    values_ref[layer, pages, 0, offsets, at]
                    if skipped
                    else keys_ref[layer, pages, 0, at, offsets]
                )
                rope_out[block, index[:, None], at] = _widen(target, keys, rope_out)

    jax.lax.fori_loop(0, pl.cdiv(used_ref[0] - first, programs), expand, None)


def _attend_kernel(*refs: Any, target: Target, scale: float, span: int) -> None:
    """Attend from one head of a tile of tokens to their context in the workspace, with an online softmax."""
    q_ref, tokens_ref, end_ref, first_blocks_ref, rope_ref, keys_ref, values_ref, out_ref = refs
    # The later tiles of a prompt have more to do, so they start first.
    head, tile = pl.program_id(0), tokens_ref.shape[0] - 1 - pl.program_id(1)
    tokens, end, first_block = tokens_ref[tile][:, None], end_ref[tile], first_blocks_ref[tile]
    rope_dim, length, columns = rope_ref.shape[2], end.max(), jnp.arange(out_ref.shape[2])
    # Each piece of a key is given by its array, its index there, its columns, and their offset in a query.
    pieces = [
        (ref, index, start + jnp.arange(width)[None, :], offset)
        for ref, index, offset in ((rope_ref, (), 0), (keys_ref, (head,), rope_dim))
        for start, width in _pieces(ref.shape[-1], 128)
    ]

    @pl.when(length > 0)
    def attend() -> None:
        queries = [q_ref[tokens, head, offset + at] for _, _, at, offset in pieces]

        def visit(masked: bool, step: Array, state: Softmax) -> Softmax:
            block = first_block + jax.lax.div(step, BLOCK // span)
            offsets = jax.lax.rem(step, BLOCK // span) * span + jnp.arange(span)
            scores = jnp.zeros((len(tokens), span), jnp.float32)
            for q, (ref, index, at, _) in zip(queries, pieces, strict=True):
                scores += dot(q, ref[*index, block, offsets[:, None], at].T)
            scores *= scale * math.log2(math.e)
            if masked:
                scores = jnp.where(step * span + jnp.arange(span)[None, :] < end[:, None], scores, MASKED)
            values = values_ref[head, block, columns[None, :], offsets[:, None]]
            return add_to_softmax(target, state, scores, values)

        # Every row sees all positions of the steps before `whole`, so those need no mask.
        whole = jax.lax.div(jnp.where(end > 0, end, length).min(), span)
        state = start_softmax((len(tokens), len(columns)))
        state = jax.lax.fori_loop(0, whole, functools.partial(visit, False), state)
        _, total, out = jax.lax.fori_loop(whole, pl.cdiv(length, span), functools.partial(visit, True), state)
        out *= (1 / jnp.maximum(total, 1))[:, None]
        target.store(out_ref, (tokens, head, columns[None, :]), out, (end > 0)[:, None])


def expanded_attention(
    target: Target,
    q: Array,
    cache: KVPages,
    layer: Array,
    seqs: Sequences,
    to_keys: Weight,
    to_values: Weight,
    *,
    scale: float,
    sizes: LatentSizes,
) -> Array:
    """Launch both kernels. Only sequences that `worth_expanding` has picked may have rows."""
    card, tokens = target.card, len(q)
    blocks = room(card, sizes, tokens, seqs.table.shape[1] * PAGE_SIZE)
    needed = jnp.where(seqs.counts > 0, pl.cdiv(seqs.lengths, BLOCK), 0)
    ends, block = _running_sum(needed), jnp.arange(blocks)
    first_blocks, slots = ends - needed, (block[:, None] >= ends[:-1]).sum(axis=1)
    contents = slots, (block - first_blocks[slots]) * BLOCK, seqs.lengths[slots], ends[-1:]
    programs = min(pl.cdiv(2 * card.tiles.programs_per_unit * card.units, sizes.heads), blocks)
    workspace = target.launch(
        "expand_latents",
        functools.partial(_expand_kernel, target=target, programs=programs),
        (sizes.heads, programs),
        [Shape(shape, q.dtype) for shape in workspace_shapes(sizes, blocks)],
        [*contents, seqs.table, layer.reshape(1), *cache, to_keys.data, to_values.data],
        stages=card.tiles.stages,
    )
    rows = max(min(card.tiles.queries // sizes.value_dim, BLOCK), MIN_SIDE)
    if tokens // rows * sizes.heads < card.units:  # Smaller tiles make more programs.
        rows = min(rows, BLOCK // 2)
    tiles = tile_queries(tokens, 1, seqs, rows, CAUSAL)
    return target.launch(
        "expanded_attention",
        functools.partial(_attend_kernel, target=target, scale=scale, span=card.tiles.span),
        (sizes.heads, len(tiles.slots)),
        Shape((tokens, sizes.heads, sizes.value_dim), q.dtype),
        [q, tiles.pairs, tiles.end, first_blocks[tiles.slots], *workspace],
        stages=card.tiles.stages,
    )
