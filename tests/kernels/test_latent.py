"""Attention and block scores over a latent cache, against NumPy. Unused positions hold NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pretend import pallas
from scipy.special import softmax

from specjax_kernels import PAGE_SIZE, Backend, KVPages, Sequences

LENGTHS, COUNTS = np.array([150, 40, 34, 21]), np.array([1, 0, 5, 21])
ROWS = [
    (slot, end) for slot in range(4) for end in range(LENGTHS[slot] - COUNTS[slot] + 1, LENGTHS[slot] + 1)
]


def run(ops, op, dim, value_dim, **options):
    """The op's result, each row's scores, and its values."""
    rng = np.random.default_rng(0)
    table, positions = rng.permutation(40).reshape(4, 10).astype(np.int32), np.arange(160)
    keys, q = (
        rng.normal(size=(*shape, dim + value_dim)).astype(np.float32)
        for shape in ((4, 160), (len(ROWS) + 2, 3))
    )
    places = np.where(
        positions < LENGTHS[:, None], table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE, -1
    )
    cache = KVPages(*(jnp.full(shape, np.nan) for shape in KVPages.shapes(2, 40, 1, dim, value_dim)))
    cache = ops.write_cache(
        cache, jnp.int32(1), *np.split(keys.reshape(640, 1, -1), [dim], axis=2), jnp.asarray(places.ravel())
    )
    seqs = Sequences(*map(jnp.asarray, (table, np.cumsum(COUNTS) - COUNTS, COUNTS, LENGTHS)))
    out = np.asarray(jax.jit(functools.partial(getattr(ops, op), **options))(q, cache, jnp.int32(1), seqs))
    return [
        (out[row], q[row] @ keys[slot, :end].T, keys[slot, :end, dim:])
        for row, (slot, end) in enumerate(ROWS)
    ]


def check_attention(ops, dim=16, value_dim=80):
    for actual, scores, values in run(ops, "paged_attention", dim, value_dim, scale=0.2):
        np.testing.assert_allclose(actual, softmax(0.2 * scores, axis=1) @ values, atol=1e-4)


def test_attention_on_the_cpu(native):
    check_attention(native)


@pytest.mark.rocm
@pytest.mark.parametrize("backend", [Backend, pallas])
def test_attention(backend):
    check_attention(backend(), 8, 48)


@pytest.mark.rocm
def test_a_latent_that_is_read_in_slices():
    check_attention(pallas("r9700"), 64, 512)


@pytest.mark.rocm
@pytest.mark.parametrize("backend", [Backend, pallas])
def test_block_scores(backend):
    for actual, scores, _ in run(backend(), "block_scores", 24, 24, block=48):
        best = np.maximum.reduceat(scores, np.arange(0, scores.shape[1], 48), axis=1)
        np.testing.assert_allclose(actual[:, : best.shape[1]], best, atol=1e-4)
