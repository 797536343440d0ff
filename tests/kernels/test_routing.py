"""Choosing and grouping, against NumPy, and the lookup's search against plain Python."""

import jax.numpy as jnp
import numpy as np
import pytest
from pretend import pallas

from specjax_kernels import Backend

pytestmark = [pytest.mark.rocm, pytest.mark.parametrize("backend", [Backend, pallas])]


@pytest.mark.parametrize(("shape", "count"), [((5, 384), 8), ((3, 2, 7), 7), ((2, 2000), 33)])
def test_the_best_few_come_best_first_and_ties_in_order(backend, shape, count):
    scores = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    scores[0, ..., 2:], scores[1, ..., 4] = -np.inf, np.inf
    values, ids = backend().best_few(jnp.asarray(scores), count)
    np.testing.assert_array_equal(ids, np.argsort(-scores, kind="stable")[..., :count])
    np.testing.assert_array_equal(values, -np.sort(-scores)[..., :count])


@pytest.mark.parametrize(("tokens", "each", "groups"), [(1, 8, 40), (7, 3, 5), (300, 8, 6)])
def test_rows_are_grouped_by_their_choices(backend, tokens, each, groups):
    choices = np.random.default_rng(0).integers(groups + 1, size=(tokens, each)).astype(np.int32)
    rows, counts, places = backend().sort_by_group(jnp.asarray(choices), groups)
    order = np.argsort(choices.ravel(), kind="stable")
    np.testing.assert_array_equal(rows, order // each)
    np.testing.assert_array_equal(counts, np.bincount(choices.ravel(), minlength=groups + 1)[:-1])
    np.testing.assert_array_equal(places.ravel(), np.argsort(order))


@pytest.mark.parametrize("width", [40, 2500])
def test_the_longest_and_latest_match_is_found(backend, width):
    rng, slots, ends = np.random.default_rng(0), [2, 0, 1, 2, 0], [width, 17, width - 9, 0, 3]
    texts, endings = rng.integers(3, size=(3, width)), rng.integers(3, size=(5, 9))
    texts[1, :5], texts[1, -15:], endings[4, :7] = -1, -1, -2

    def rank(text, end, ending):
        size = 0
        while size < min(end, len(ending)) and text[end - 1 - size] == ending[-1 - size]:
            size += 1
        return size * width + end if size and text[end] >= 0 else 0

    cases = zip(texts[slots], ends, endings, strict=True)
    expected = [max((rank(text, i, ending) for i in range(end)), default=0) for text, end, ending in cases]
    actual = backend().longest_match(*(jnp.asarray(x, jnp.int32) for x in (texts, slots, ends, endings)))
    assert actual.tolist() == expected
