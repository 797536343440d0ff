import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pretend import pallas
from scipy.special import softmax

from specjax_kernels import CAUSAL, PAGE_SIZE, Backend, Heads, KVPages, Mask, Norm, Sequences

# A decode, an idle slot, a verified block across a page's edge, a whole prompt, a later chunk.
LENGTHS, COUNTS = np.array([150, 40, 34, 21, 130]), np.array([1, 0, 5, 21, 37])
SHAPES = [(9, 3, 64), (4, 4, 16), (4, 1, 80), (2, 1, 8)]  # Heads, KV heads, head size.
MASKS = [Mask(causal=False), Mask(window=1), Mask(window=35), Mask(False, 3), Mask(False, 70)]


class Case:
    """Scattered pages filled through `ops`, and the same attention done densely in NumPy."""

    def __init__(self, ops, heads, kv_heads, dim, dtype, stale=np.nan):
        rng = np.random.default_rng(0)
        self.table = rng.permutation(50).reshape(5, 10).astype(np.int32)
        real = jnp.dtype("float8_e4m3fn" if dtype == "fp8" else dtype)
        self.k, self.v = rng.normal(size=(2, 5, 160, kv_heads, dim)).astype(real).astype(np.float32)
        self.q = rng.normal(size=(5, 160, heads, dim)).astype(np.float32)
        positions = np.arange(160)
        places = self.table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        places = np.where(positions < LENGTHS[:, None], places, -1).astype(np.int32).ravel()
        empty = KVPages(
            *(
                jnp.full(shape, stale, real).view(np.uint8 if dtype == "fp8" else real)
                for shape in KVPages.shapes(2, 50, kv_heads, dim)
            )
        )
        flat = (x.reshape(-1, kv_heads, dim) for x in (self.k, self.v))
        self.cache = ops.write_cache(empty, jnp.int32(1), *flat, places)
        self.sinks = self.scales = None

    def with_sinks(self):
        """Some sinks take next to no weight, and others nearly all."""
        self.sinks = np.linspace(-4, 12, self.q.shape[2], dtype=np.float32)
        return self

    def with_scales(self):
        """Each head of each sequence has its own."""
        scales = np.random.default_rng(1).uniform(0.3, 2, (2, 5, 1, self.k.shape[2], 1)).astype(np.float32)
        self.k, self.v, self.scales = self.k * scales[0], self.v * scales[1], scales.reshape(2, -1)
        return self

    def run(self, attention, counts=COUNTS, lengths=LENGTHS, dtype=jnp.float32, mask=CAUSAL):
        q = np.concatenate([q[end - n : end] for q, n, end in zip(self.q, counts, lengths, strict=True)])
        seqs = Sequences(*map(jnp.asarray, (self.table, np.cumsum(counts) - counts, counts, lengths)))
        padded = jnp.asarray(np.pad(q, ((0, 3), (0, 0), (0, 0))), dtype)
        out = jax.jit(functools.partial(attention, scale=0.3, mask=mask))(
            padded, self.cache, jnp.int32(1), seqs, self.sinks, self.scales
        )
        return np.asarray(out, np.float32)[:-3]

    def dense(self, mask=CAUSAL):
        group, rows = self.q.shape[2] // self.k.shape[2], []
        for slot, (count, length) in enumerate(zip(COUNTS, LENGTHS, strict=True)):
            for position in range(length - count, length):
                seen = np.arange(position + 1 if mask.causal else length)
                seen = seen[abs(seen - position) < (mask.window or length)]
                k, v = (np.repeat(x[slot, seen], group, axis=1) for x in (self.k, self.v))
                scores = np.einsum("hd,shd->hs", self.q[slot, position], k) * 0.3
                weights = softmax(scores if self.sinks is None else np.c_[scores, self.sinks], axis=1)[
                    :, : len(seen)
                ]
                rows.append(np.einsum("hs,shd->hd", weights, v))
        return np.stack(rows)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_matches_dense_attention(shape):
    case = Case(Backend(), *shape, "float32", stale=7.0)
    np.testing.assert_allclose(case.run(Backend.paged_attention), case.dense(), atol=1e-5)
    assert (case.cache.keys[0] == 7).all()
    assert (case.cache.values[1] != 7).sum() == LENGTHS.sum() * shape[1] * shape[2]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "fp8"])
def test_the_cpu_kernel_matches_dense_attention(native, shape, dtype):
    case = Case(native, *shape, dtype)
    np.testing.assert_allclose(case.run(native.paged_attention), case.dense(), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "mask"),
    [*((shape, CAUSAL) for shape in [*SHAPES[:3], (2, 1, 272)]), *((SHAPES[0], mask) for mask in MASKS)],
    ids=str,
)
def test_a_bfloat16_model_loses_only_the_rounding_of_its_products(native, shape, mask):
    """With the inputs exact in bfloat16, what is left is the rounding of the softmax's weights."""
    case = Case(native, *shape, "float16").with_sinks()
    exact, half, rounded = (
        case.run(native.for_dtype(dtype).paged_attention, mask=mask)
        for dtype in ("float32", "float16", "bfloat16")
    )
    if rounds := "avx512bf16" in native.description:
        case.k, case.v, case.q = (
            x.astype(jnp.bfloat16).astype(float) for x in (case.k, case.v, case.q * 0.3)
        )
        case.q /= 0.3
    np.testing.assert_allclose(rounded, case.dense(mask), atol=6e-3 if rounds else 2e-5)
    assert np.array_equal(half, exact) and np.array_equal(rounded, exact) != rounds


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_the_cpu_kernel_applies_masks(native, mask):
    case = Case(native, 9, 3, 64, "float16")
    np.testing.assert_allclose(case.run(native.paged_attention, mask=mask), case.dense(mask), atol=1e-5)


@pytest.mark.rocm
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_the_reference_and_the_pallas_kernel_apply_masks(mask):
    case = Case(Backend(), 9, 3, 64, "float32")
    for attention in (Backend.paged_attention, pallas().paged_attention):
        np.testing.assert_allclose(case.run(attention, mask=mask), case.dense(mask), atol=1e-5)


@pytest.mark.parametrize("mask", [CAUSAL, Mask(window=35)], ids=str)
def test_the_cpu_kernel_counts_sinks(native, mask):
    case = Case(native, 9, 3, 64, "float16").with_sinks()
    np.testing.assert_allclose(case.run(native.paged_attention, mask=mask), case.dense(mask), atol=1e-5)


@pytest.mark.rocm
def test_the_reference_and_the_pallas_kernel_count_sinks_and_scale_each_head():
    case, mask = Case(Backend(), 9, 3, 64, "fp8").with_sinks().with_scales(), Mask(window=35)
    for attention in (Backend.paged_attention, pallas().paged_attention):
        np.testing.assert_allclose(case.run(attention, mask=mask), case.dense(mask), atol=2e-5)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("mask", [CAUSAL, Mask(window=35)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cpu_query_has_the_same_bits_in_any_block(native, dtype, mask, sinks):
    native = native.for_dtype(dtype)
    case = Case(native, 9, 3, 64, "float16")
    case = case.with_sinks() if sinks else case
    block = case.run(native.paged_attention, mask=mask)[-37:]
    for row in range(0, 37, 3):
        alone = case.run(
            native.paged_attention, np.array([0, 0, 0, 0, 1]), np.array([0, 0, 0, 0, 94 + row]), mask=mask
        )
        np.testing.assert_array_equal(alone[0], block[row])


def test_half_precision_writes_round_and_saturate_like_the_reference(native):
    values = np.random.default_rng(0).normal(size=(16, 1, 64)) * np.logspace(-9, 6, 64)
    args = jnp.int32(0), *[jnp.asarray(values, jnp.float32)] * 2, jnp.arange(16)
    actual, expected = (
        ops.write_cache(ops.new_cache(KVPages.shapes(1, 1, 1, 64), jnp.float16), *args)
        for ops in (native, Backend())
    )
    np.testing.assert_array_equal(actual.keys, expected.keys)
    assert np.isfinite(actual.values).all()


@pytest.mark.rocm
@pytest.mark.parametrize(
    ("card", "shape", "cache", "dtype"),
    [
        *(("mi300x", shape, "float32", "float32") for shape in SHAPES),
        ("mi300x", (8, 2, 128), "bfloat16", "bfloat16"),
        ("mi300x", (4, 2, 256), "fp8", "float32"),
        ("mi355x", (4, 1, 512), "fp8", "float32"),
        ("r9700", (4, 1, 512), "float32", "float32"),
        ("r9700", (9, 3, 64), "fp8", "bfloat16"),
    ],
    ids=str,
)
def test_the_pallas_kernel_matches_dense_attention(card, shape, cache, dtype):
    case = Case(Backend(), *shape, cache)
    actual = case.run(pallas(card).paged_attention, dtype=dtype)
    np.testing.assert_allclose(actual, case.dense(), atol=1e-4 if dtype == "float32" else 0.06)


@pytest.mark.rocm
@pytest.mark.parametrize(
    ("mask", "sinks"), [(CAUSAL, None), (Mask(False, 300), None), (Mask(window=300), [-2, 6, 9])], ids=str
)
def test_the_pallas_kernel_splits_a_long_context(mask, sinks):
    rng, lengths, counts = np.random.default_rng(0), np.array([1003, 5, 0, 390]), np.array([4, 1, 0, 7])
    table, positions = rng.permutation(256).reshape(4, 64).astype(np.int32), np.arange(1024)
    kept = (positions < lengths[:, None]) & (positions > (lengths - counts)[:, None] - (mask.window or 1024))
    places = np.where(kept, table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE, -1).ravel()
    empty = KVPages(*(jnp.full(shape, np.nan) for shape in KVPages.shapes(1, 256, 1, 32)))
    cache = Backend.write_cache(
        empty, jnp.int32(0), *jnp.asarray(rng.normal(size=(2, 4096, 1, 32))), jnp.asarray(places)
    )
    seqs = Sequences(*map(jnp.asarray, (table, np.cumsum(counts) - counts, counts, lengths)))
    args = jnp.asarray(rng.normal(size=(14, 3, 32))), cache, jnp.int32(0), seqs, sinks and jnp.float32(sinks)
    kernel = functools.partial(pallas().paged_attention, scale=0.3, mask=mask)
    traced = str(jax.make_jaxpr(kernel)(*args))
    assert re.search(r"grid=\(\d+, 1, [48]\)", traced) and traced.count("pallas_call[") == 2
    expected = Backend.paged_attention(*args, scale=0.3, mask=mask)[:12]
    np.testing.assert_allclose(kernel(*args)[:12], expected, atol=1e-5, equal_nan=False)


@pytest.mark.rocm
@pytest.mark.parametrize("mask", [CAUSAL, Mask(window=90), Mask(window=5), Mask(causal=False)], ids=str)
def test_prefill_masks_only_at_its_edges_and_still_matches(mask):
    ops, case, counts = pallas(units=1), Case(Backend(), 4, 2, 16, "float32"), np.array([150, 0, 3, 21, 37])
    traced = []

    def attend(*args, **options):
        traced.append(str(jax.make_jaxpr(functools.partial(ops.paged_attention, **options))(*args)))
        return ops.paged_attention(*args, **options)

    expected = case.run(Backend.paged_attention, counts, mask=mask)
    np.testing.assert_allclose(case.run(attend, counts, mask=mask), expected, atol=1e-5, equal_nan=False)
    assert traced[0].count("while[") == 2


@pytest.mark.rocm
@pytest.mark.parametrize(
    ("queries", "dim", "pairs", "norms", "cache", "dtype"),
    [
        (4, 64, 32, 0, "float32", "float32"),
        (3, 80, 12, 2, "float32", "float32"),
        (0, 32, 16, 3, "bfloat16", "bfloat16"),
        (2, 256, 32, 3, "fp8", "bfloat16"),
    ],
)
def test_heads_are_normed_rotated_and_stored_in_one_kernel(queries, dim, pairs, norms, cache, dtype):
    rng, ops = np.random.default_rng(0), pallas()
    qkv = jnp.asarray(rng.normal(size=(21, (queries + 4) * dim)), dtype)
    places = np.where(np.arange(21) < 19, rng.permutation(48)[:21], -1).astype(np.int32)
    q_norm, k_norm, v_norm = (Norm(jnp.asarray(rng.normal(size=dim), jnp.float32), 0.1) for _ in range(3))
    frequencies = np.logspace(0, -3, pairs, dtype=np.float32)
    heads = Heads(dim, 2, frequencies, (q_norm, k_norm) if norms else None, v_norm if norms == 3 else None)
    if cache == "fp8":
        heads = heads._replace(cache_scales=jnp.array([[1.3, 3], [7, 2]]))
    empty = Backend.new_cache(KVPages.shapes(2, 3, 2, dim), ops.cache_dtype(cache))
    args = empty, jnp.int32(1), jnp.asarray(places), qkv, jnp.asarray(rng.integers(500, size=21)), heads
    actual, expected = (x.store_heads(*args, live=jnp.int32(19)) for x in (ops, Backend()))
    tolerance = {"float32": 1e-4, "bfloat16": 0.04, "fp8": 0.13}[cache]
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        ours, theirs = (
            np.float32(x.view(jnp.float8_e4m3fn) if x.dtype == np.uint8 else x) for x in (ours, theirs)
        )
        np.testing.assert_allclose(ours, theirs, atol=min(tolerance, 0.04), rtol=tolerance)
