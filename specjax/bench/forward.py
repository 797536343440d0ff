"""A plain forward pass of the target over one sequence, for comparing it with other implementations."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from specjax.engine import LoadedModel
from specjax.layers.cache import Cache, CachePass
from specjax.layers.ragged import Ragged
from specjax.models import Target
from specjax_kernels import Backend


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(ops: Backend, taps: tuple[int, ...], target: Target, tokens: Array, length: Array) -> list[Array]:
    cache = Cache.for_one(ops, target.cache_spec, len(tokens))
    step = CachePass(ops, cache, Ragged.pack(length[None], len(tokens)))
    hidden = target(tokens, step, taps)
    return [target.logits(hidden.final, step.live), *hidden.taps]


def forward(loaded: LoadedModel, tokens: Sequence[int], taps: tuple[int, ...] = ()) -> list[np.ndarray]:
    """Return the logits at every position, followed by the hidden states at each of the `taps`."""
    padded = np.pad(np.array(tokens, np.int32), (0, -len(tokens) % 128))
    outputs = _run(loaded.layout.ops, taps, loaded.models.target, padded, np.int32(len(tokens)))
    return [np.asarray(output, np.float32)[: len(tokens)] for output in outputs]
