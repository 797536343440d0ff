"""The indexer's choice, attention over that choice, and expanded heads, against NumPy.

Unused positions hold NaN. Two of the sequences have rows between them that belong to neither.
"""

import functools

import amd
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from pretend import pallas
from scipy.special import softmax

from specjax_kernels import (
    CARDS,
    PAGE_SIZE,
    Backend,
    Chosen,
    KVPages,
    LatentSizes,
    Sequences,
    abstract_weight,
    rows_within,
    simulate_card,
)

LENGTHS, COUNTS, STARTS = np.array([[300, 40, 150, 23], [1, 0, 19, 23], [0, 1, 3, 22]], np.int32)
TOKENS, WIDTH = 47, 304
ROWS = [  # Each row's index, its sequence, and the number of positions that it sees.
    (STARTS[slot] + i, slot, LENGTHS[slot] - COUNTS[slot] + i + 1)
    for slot in range(4)
    for i in range(COUNTS[slot])
]
TABLE = np.random.default_rng(0).permutation(4 * WIDTH // PAGE_SIZE).reshape(4, -1).astype(np.int32)
SEQS = Sequences(*map(jnp.asarray, (TABLE, STARTS, COUNTS, LENGTHS)))


def small_tiles(**changes):
    return pallas(tiles=CARDS["mi300x"].tiles._replace(expanded_rows=4, **changes))


BACKENDS = [
    pytest.param(Backend, id="reference"),
    pytest.param(small_tiles, id="pallas", marks=pytest.mark.rocm),
]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def cache_of(keys, values):
    """Layer 1 of a cache. Both arrays are [sequence, position, width]."""
    unused = np.arange(WIDTH)[:, None] >= LENGTHS[:, None, None]
    pages = [
        np.where(unused, np.nan, x).reshape(TABLE.size, 1, PAGE_SIZE, -1)[TABLE.ravel().argsort()]
        for x in (keys, values)
    ]
    layers = (jnp.stack([x * np.nan, x]) for x in (pages[0].swapaxes(2, 3), pages[1]))
    return KVPages(*layers), jnp.int32(1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_best_positions_are_chosen_and_the_earlier_wins_a_tie(backend):
    """Small integers make the scores exact, with many ties.

    In the first sequence the best positions lie 16 apart, so that the kernel's registers cannot hold them.
    """
    q, weights, keys = (np.rint(normal(*shape)) for shape in ((TOKENS, 3, 24), (TOKENS, 3), (4, WIDTH, 24)))
    weights[0], weights[4] = 1, 0
    keys[0, 5::16] += q[0].sum(axis=0) * 3
    ops = backend() if backend is Backend else backend(index_scores=20 * 320)  # The rows take three turns.
    chosen = jax.jit(functools.partial(ops.choose_positions, count=12))(
        q, weights, *cache_of(keys, keys), SEQS
    )
    for row, slot, end in ROWS:
        scores = weights[row] @ np.maximum(q[row] @ keys[slot, :end].T, 0)
        best = np.sort(np.argsort(-scores, kind="stable")[:12])
        np.testing.assert_array_equal(chosen[row, : len(best)], best)
    assert (chosen[0] % 16 == 5).all() and (chosen[4] == np.arange(12)).all()


def test_a_part_of_a_batch_keeps_its_rows_positions():
    part = rows_within(SEQS, 10, 20)
    assert part.counts.tolist() == [0, 0, 12, 8] and part.starts.tolist()[2:] == [0, 12]
    assert part.lengths.tolist()[2:] == [150, 8]


@pytest.mark.parametrize(
    ("backend", "rank"),
    [
        (Backend, 48),
        pytest.param(pallas, 48, marks=pytest.mark.rocm),
        pytest.param(
            functools.partial(small_tiles, widest_head=128, programs_per_unit=0), 256, marks=pytest.mark.rocm
        ),
    ],
    ids=["reference", "in parts", "in slices"],
)
def test_attention_reads_only_the_chosen_positions(backend, rank):
    q, cached, rng = normal(TOKENS, 3, 8 + rank), normal(4, WIDTH, 8 + rank), np.random.default_rng(0)
    chosen = Chosen(np.full((TOKENS, 130), WIDTH - 1, np.int32), np.zeros(TOKENS, np.int32))
    for row, _, end in ROWS:
        count = chosen.counts[row] = min(end, 130)
        chosen.positions[row, :count] = np.sort(rng.permutation(end)[:count])
    attend = jax.jit(functools.partial(backend().chosen_attention, scale=0.1, rank=rank))
    actual = np.asarray(attend(q, *cache_of(cached[..., :1], cached), SEQS, chosen))
    for row, slot, _ in ROWS:
        own = cached[slot, chosen.positions[row, : chosen.counts[row]]]
        np.testing.assert_allclose(actual[row], softmax(0.1 * q[row] @ own.T, axis=1) @ own[:, 8:], atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("has_indexer", [False, True])
def test_expanded_heads(backend, has_indexer):
    sizes, q, cached = LatentSizes(2, 64, 16, 48, 32), normal(TOKENS, 2, 64), normal(4, WIDTH, 80)
    to_keys, to_values = normal(2, 64, 48) / 8, normal(2, 32, 64) / 8
    matrices = (Backend.load_weight(x.reshape(-1, x.shape[2]), "float32") for x in (to_keys, to_values))
    cache = cache_of(cached[..., :1], cached) if has_indexer else cache_of(cached[..., :16], cached[..., 16:])
    attend = jax.jit(functools.partial(backend().expanded_attention, scale=0.2, sizes=sizes))
    actual = np.asarray(attend(q, *cache, SEQS, *matrices))
    for row, slot, end in ROWS:
        rope, latents = np.split(cached[slot, :end], [16], axis=1)
        scores = q[row, :, :16] @ rope.T + np.einsum("hd,hsd->hs", q[row, :, 16:], latents @ to_keys)
        expected = np.einsum("hs,hvs->hv", softmax(0.2 * scores, axis=1), to_values @ latents.T)
        np.testing.assert_allclose(actual[row], expected, atol=1e-4)


@pytest.mark.rocm
def test_a_sequence_is_expanded_if_that_pays_and_there_is_room():
    cached = np.array([100_000, 0, 0, 20_000, 20_000, 170_000, 40_000])
    counts = np.array([8, 63, 64, 160, 180, 500, 500])
    seqs = Sequences(jnp.zeros((7, 200_000 // PAGE_SIZE)), counts.cumsum() - counts, counts, cached + counts)
    sizes = LatentSizes(16, 512, 64, 128, 128)
    assert pallas().worth_expanding(sizes, seqs, 2048).tolist() == [0, 0, 1, 0, 1, 1, 0]
    assert pallas().worth_expanding(sizes, seqs, 128) is None


@amd.MARKS[0]
@amd.MARKS[1]
@pytest.mark.parametrize(
    ("card", "tokens", "sizes", "dtype"),
    [
        ("mi300x", 4096, LatentSizes(16, 512, 64, 128, 128), "bfloat16"),  # DeepSeek-V3.2 on 8 cards.
        ("mi355x", 256, LatentSizes(8, 512, 64, 192, 256), "bfloat16"),  # GLM-5 on 8 cards.
        ("r9700", 256, LatentSizes(16, 512, 64, 128, 128), "fp8"),
    ],
)
def test_the_kernels_compile_and_fit(card, tokens, sizes, dtype, tmp_path):
    def layer(q, weights, absorbed, whole, matrices, *context):
        chosen = Chosen(ops.choose_positions(q, weights, *context, count=2048), jnp.full(tokens, 2048))
        sparse = ops.chosen_attention(absorbed, *context, chosen, scale=0.1, rank=512)
        return sparse, ops.expanded_attention(whole, *context, *matrices, scale=0.1, sizes=sizes)

    (ops, placement), heads = simulate_card(card, 1), sizes.heads
    cache = KVPages(
        *(Shape(shape, ops.cache_dtype(dtype)) for shape in KVPages.shapes(61, 40_000, 1, 128, 576))
    )
    seqs = Sequences(Shape((24, 4000), jnp.int32), *[Shape((24,), jnp.int32)] * 3)
    q, *rest = (
        Shape((tokens, *x), jnp.bfloat16) for x in ((64, 128), (heads, 576), (heads, 64 + sizes.key_dim))
    )
    shapes = (heads * 512, sizes.key_dim), (heads * sizes.value_dim, 512)
    matrices = [abstract_weight(shape, "bfloat16") for shape in shapes]
    args = q, Shape((tokens, 64), jnp.float32), *rest, matrices, cache, Shape((), jnp.int32), seqs
    codes = amd.assert_kernels_fit(amd.lower(jax.jit(layer), *args, placement=placement), ops.card, tmp_path)
    assert len({code.name for code in codes} - {"join_parts"}) == 5
