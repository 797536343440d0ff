"""A target's logits over a fixed text, through chunked prefill, verify and decode passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import tiny

from specjax.config import EngineConfig
from specjax.engine import load_model
from specjax.layers.cache import Cache, CachePass
from specjax.layers.ragged import Ragged

TEXT, WIDTH, NUM_DRAFTS = tiny.random_tokens(75), 24, 3


# Certain rows, right drafts, wrong drafts. The text outgrows the windows and the sparse budget.
PASSES = [
    (23, 0, 0),
    (1, 0, 0),
    (24, 0, 0),
    *[(1, right, NUM_DRAFTS - right) for right in (3, 0, 2, 1, 3)],
    *[(1, 0, 0)] * 4,
]


@functools.partial(jax.jit, static_argnums=0)
def one_pass(ops, target, cache, tokens, certain, right, wrong):
    step = CachePass(ops, cache, Ragged.pack((certain + right + wrong)[None], WIDTH), cache.length + certain)
    hidden = target(tokens, step, (0, 1))
    return step.commit(certain + right), jnp.concatenate(
        [target.logits(hidden.final, step.live), *hidden.taps], axis=1
    )


def run(folder, **settings):
    """The logits and two taps at each position, side by side."""
    loaded = load_model(EngineConfig(model=folder, dtype="float32", **settings))
    ops, target, rows = loaded.layout.ops, loaded.models.target, []
    cache = jax.jit(lambda: Cache.for_one(ops, target.cache_spec, len(TEXT), NUM_DRAFTS))()
    for certain, right, wrong in PASSES:
        tokens = TEXT[len(rows) : len(rows) + certain + right]
        cache, out = one_pass(
            ops,
            target,
            cache,
            np.array(tokens + [7] * (WIDTH - len(tokens))),
            *np.int32([certain, right, wrong]),
        )
        rows += list(np.asarray(out)[: len(tokens)])
    return np.stack(rows)
