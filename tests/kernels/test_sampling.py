import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specjax_kernels import Backend, Filters, derive_keys, uniform

REFERENCE = Backend()
SETTINGS = list(itertools.product([0.0, 0.01, 0.7, 2.0], [0, 1, 7, 5000], [1.0, 0.9, 1e-6], [0.0, 0.05, 1.0]))


def row_keys(rows):
    return derive_keys(jnp.array([1, 2], jnp.uint32), jnp.arange(rows))


def run(ops, logits, settings):
    filters = Filters(*map(jnp.asarray, zip(*settings, strict=True)))
    return map(np.asarray, jax.jit(ops.sample)(logits, filters, row_keys(len(logits)), live=len(logits)))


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


def test_cpu_logprobs_match_torch(native, logits):
    check_logprobs(native, logits)
