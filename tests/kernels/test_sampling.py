import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from pretend import pallas
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specjax_kernels import Backend, Filters, derive_keys, uniform

REFERENCE = Backend()
SETTINGS = list(itertools.product([0.0, 0.01, 0.7, 2.0], [0, 1, 7, 5000], [1.0, 0.9, 1e-6], [0.0, 0.05, 1.0]))


def row_keys(rows):
    return derive_keys(jnp.array([1, 2], jnp.uint32), jnp.arange(rows))


def run(ops, logits, settings, **options):
    filters = Filters(*map(jnp.asarray, zip(*settings, strict=True)))
    return map(
        np.asarray,
        jax.jit(functools.partial(ops.sample, **options))(
            logits, filters, row_keys(len(logits)), live=len(logits)
        ),
    )


def kept_by_transformers(logits, temperature, top_k, top_p, min_p):
    if temperature == 0:
        return logits == logits.max()
    scores = torch.tensor(logits[None], dtype=torch.float64) / temperature
    scores = TopKLogitsWarper(top_k or len(logits))(None, MinPLogitsWarper(min_p)(None, scores))
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    return scores[0].isfinite().numpy()


@pytest.fixture(scope="module")
def logits():
    values = np.random.default_rng(0).normal(-1, 3, (len(SETTINGS), 1003)).astype(np.float32)
    values[:, 5] = -np.inf
    return values


def check_filters(ops, logits):
    tokens, cutoffs = run(ops, logits, SETTINGS)
    for row, token, cutoff, settings in zip(logits, tokens, cutoffs, SETTINGS, strict=True):
        kept = kept_by_transformers(row, *settings)
        np.testing.assert_array_equal((row >= cutoff) & np.isfinite(row), kept, str(settings))
        assert kept[token]
    return tokens


def test_filters_keep_what_transformers_keeps(logits):
    check_filters(REFERENCE, logits)


def test_the_cpu_kernel_keeps_and_draws_the_same_tokens(native, logits):
    expected, _ = run(REFERENCE, logits, SETTINGS)
    np.testing.assert_array_equal(check_filters(native, logits), expected)


@pytest.mark.rocm
def test_the_pallas_kernel_keeps_and_draws_the_same_tokens(logits):
    expected, _ = run(REFERENCE, logits, SETTINGS)
    np.testing.assert_array_equal(check_filters(pallas(), logits), expected)
    np.testing.assert_array_equal(next(run(pallas(), logits, SETTINGS, cutoffs=False)), expected)


def awkward_logits(rows, vocab=20_011):
    """More segments than a shortlist holds: peaked, flat, full of ties, constant, and mostly masked."""
    values = np.random.default_rng(1).normal(size=(rows, vocab)).astype(np.float32)
    values[0::5] *= 6
    values[2::5] = np.round(3 * values[2::5])
    values[3::5] = -2
    values[4::5, np.arange(vocab) % 3001 != 17] = -np.inf
    return values


@pytest.mark.rocm
@pytest.mark.parametrize("cutoffs", [True, False])
def test_the_pallas_kernel_beyond_its_shortlist(cutoffs):
    settings = list(itertools.product([0.0, 0.6, 1.5], [0, 20, 64, 300], [1.0, 0.5], [0.0, 0.02], range(5)))
    settings, logits = [row[:4] for row in settings], awkward_logits(len(settings))
    tokens, lowest = run(pallas(), logits, settings, cutoffs=cutoffs)
    expected, edges = run(REFERENCE, logits, settings)
    np.testing.assert_array_equal(tokens, expected)
    if cutoffs:
        np.testing.assert_array_equal(
            *((logits >= x[:, None]) & np.isfinite(logits) for x in (lowest, edges))
        )


@pytest.mark.rocm
def test_the_pallas_kernel_gives_a_token_for_rows_of_padding_and_of_nan():
    logits, settings = np.full((4, 300), np.nan, np.float32), [(0.0, 0, 1.0, 0.0), (1.0, 5, 0.9, 0.1)] * 2
    filters = Filters(*map(jnp.asarray, zip(*settings, strict=True)))
    tokens, _ = pallas().sample(logits, filters, row_keys(4), live=jnp.int32(2))
    assert ((tokens >= 0) & (tokens < 300)).all()


def check_rows_without_a_distribution(ops, cutoffs):
    """Each setting gets a sound row, one with a NaN, one with an infinity, and one that is all masked."""
    kinds = [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (0.7, 5, 0.9, 0.1), (0.7, 0, 0.9, 0.0)]
    settings = [kind for kind in kinds for _ in range(4)]
    logits = np.random.default_rng(0).normal(size=(16, 1003)).astype(np.float32)
    logits[0::4, 5], logits[2::4, 300], logits[3::4] = -np.inf, np.inf, -np.inf
    logits[[1, 5, 9, 13], [0, 1002, 517, 64]] = np.nan
    tokens, lowest = run(ops, logits, settings, cutoffs=cutoffs)
    assert np.isnan(lowest).tolist() == [False, True, True, True] * 4
    assert ((tokens >= 0) & (tokens < 1003)).all()


@pytest.mark.parametrize("cutoffs", [True, False])
def test_the_reference_and_the_cpu_kernel_mark_rows_without_a_distribution(native, cutoffs):
    check_rows_without_a_distribution(REFERENCE, cutoffs)
    check_rows_without_a_distribution(native, cutoffs)


@pytest.mark.rocm
@pytest.mark.parametrize("cutoffs", [True, False])
def test_the_pallas_kernel_marks_rows_without_a_distribution(cutoffs):
    check_rows_without_a_distribution(pallas(), cutoffs)


@pytest.mark.rocm
def test_the_pallas_kernels_draws_fit_the_filtered_softmax():
    row, count, settings = (
        np.random.default_rng(1).normal(size=300).astype(np.float32),
        3000,
        (0.6, 20, 0.9, 0.0),
    )
    batches = np.split(row_keys(count), 30)
    filters = Filters(*(jnp.full(100, value) for value in settings))
    draw = jax.jit(
        lambda keys: pallas().sample(jnp.tile(row, (100, 1)), filters, keys, live=100, cutoffs=False)
    )
    counts = np.bincount(np.concatenate([draw(keys)[0] for keys in batches]), minlength=len(row))
    kept = kept_by_transformers(row, *settings)
    expected = np.exp(row[kept].astype(float) / 0.6)
    assert counts[kept].sum() == count
    assert stats.chisquare(counts[kept], expected / expected.sum() * count).pvalue > 1e-3


def test_draws_fit_the_softmax():
    row = np.random.default_rng(1).normal(size=40).astype(np.float32)
    tokens, _ = run(REFERENCE, np.tile(row, (40_000, 1)), [(0.8, 0, 1.0, 0.0)] * 40_000)
    expected = np.exp(row.astype(float) / 0.8)
    assert (
        stats.chisquare(np.bincount(tokens, minlength=40), expected / expected.sum() * 40_000).pvalue > 1e-3
    )


def test_noise_is_uniform_and_unrelated_across_neighbouring_keys_and_tokens():
    noise = np.asarray(uniform(row_keys(300)[:, None], jnp.arange(300)))
    assert stats.kstest(noise.ravel(), "uniform").pvalue > 1e-3
    for first, second in [(noise[:-1], noise[1:]), (noise[:, :-1], noise[:, 1:])]:
        cells = np.histogram2d(first.ravel(), second.ravel(), bins=8, range=[(0, 1)] * 2)[0]
        assert stats.chisquare(cells.ravel()).pvalue > 1e-3


def check_logprobs(ops, logits):
    tokens = np.arange(len(logits), dtype=np.int32) + 6
    tokens[3] = -1
    ids, logprobs, ranks = (np.asarray(x)[tokens >= 0] for x in ops.top_logprobs(logits, tokens, top=4))
    expected = torch.tensor(logits[tokens >= 0]).log_softmax(1).numpy()
    order = np.argsort(-expected, axis=1)
    np.testing.assert_array_equal(ids, np.column_stack([tokens[tokens >= 0], order[:, :4]]))
    np.testing.assert_allclose(logprobs, np.take_along_axis(expected, ids, 1), atol=1e-5)
    np.testing.assert_array_equal(ranks, 1 + (order == ids[:, :1]).argmax(axis=1))


def test_reference_logprobs_match_torch(logits):
    check_logprobs(REFERENCE, logits)


@pytest.mark.rocm
def test_pallas_logprobs_match_torch(logits):
    check_logprobs(pallas(), logits)


@pytest.mark.rocm
@pytest.mark.parametrize("top", [0, 20])
def test_pallas_logprobs_with_ties_and_masked_tokens(top):
    logits, tokens = awkward_logits(5), jnp.array([3, 20_010, 9000, 77, 17])
    actual, expected = (ops.top_logprobs(logits, tokens, top=top) for ops in (pallas(), REFERENCE))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_cpu_logprobs_match_torch(native, logits):
    check_logprobs(native, logits)
