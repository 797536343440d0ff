"""Comparing each kernel with its plain-XLA reference, in its results and in its speed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specjax.checkpoint import dummy_tensors
from specjax_kernels import CAUSAL, PAGE_SIZE, Backend, Format, KVPages, Mask, Sequences, stored_bytes

# The largest relative error that passes. Rounding to bfloat16, or to int8 activations, gives under half of
# it.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Result:
    """The outcome of one kernel's check. `relative_error` is -1 if the error is not finite."""

    name: str
    passed: bool
    relative_error: float
    microseconds: float
    xla_microseconds: float
    gigabytes_per_second: float  # The bytes that the kernel must read, over its time.
    # The best time of JAX's own attention, over a cache without pages.
    dense_microseconds: float | None = None


def seconds(function: Callable[..., Any], *args: Any) -> float:
    """Return the time of one call, as the best of five runs after a run that compiles it.

    On a GPU each run queues several calls, because waiting for the device takes longer than most kernels.
    """
    times, queued = [], 1 if jax.default_backend() == "cpu" else 8
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([function(*args) for _ in range(queued)])
        times.append((time.perf_counter() - start) / queued)
    return min(times[1:])


def measure_bandwidth(ops: Backend) -> float:
    """Measure the memory bandwidth, as the bytes a second that XLA reads while it sums a large array."""
    array = jnp.ones((1024, 1 << (15 if ops.on_host else 19)), jnp.float32)
    return array.nbytes / seconds(jax.jit(functools.partial(jnp.sum, axis=1)), array)


class Bench:
    """The kernel checks for one device, at the sizes of one model.

    At full size, a timed call runs its op on several copies of the data, as a model does over its layers.
    Launch overhead and the device's caches then count as they would in a model.
    """

    def __init__(self, ops: Backend, sizes: dict[str, int]) -> None:
        self._ops, self._sizes, self._reference = ops, sizes, Backend(on_host=ops.on_host)
        self._small = sizes["hidden_size"] < 1024
        self._copies, self._dtype = 1 if self._small else 8, ops.activation_dtype("bfloat16")

    def cases(self) -> Iterator[tuple[str, Callable[[str], Result]]]:
        """Yield each check's name, and a function that runs it. Ops without a kernel here are left out."""
        long, batch = (256, 4) if self._small else (4096, 32)
        attention: list[tuple[str, int, int, str, Mask]] = [
            ("decode", 1, 1, "bfloat16", CAUSAL),
            ("verify", 1, 8, "bfloat16", CAUSAL),
            ("verify", batch, 8, "bfloat16", CAUSAL),
            ("verify", batch, 8, "fp8", CAUSAL),
            ("block in a window", 1, 16, "bfloat16", Mask(False, long // 4)),
            ("prefill", 1, long // 4, "bfloat16", CAUSAL),
        ]
        for kind, count, rows, cache, mask in attention:
            if self._ops.has_kernel("attention", cache):
                name = f"attention, {kind}, {count} x {rows} over {long}, {cache}"
                yield name, functools.partial(self._attention, count, rows, long, cache, mask)
        formats: list[Format] = ["bfloat16", "int8", "fp8", "int4", "mxfp4"]
        for format in formats:
            if self._ops.has_kernel("linear", format):
                yield f"matmul, 8 rows, {format}", functools.partial(self._linear, format, None)
            if self._ops.has_kernel("grouped_linear", format):
                yield f"experts, 8 of 32, {format}", functools.partial(self._linear, format, 32)

    def _random(self, seed: int, *shape: int) -> Array:
        return jax.random.normal(jax.random.key(seed), shape, self._dtype)

    def _compare(self, name: str, run: Callable[..., Array], inputs: list[Any], read: float) -> Result:
        """Run an op as a kernel and as its reference.

        `inputs` has the kernel's arguments and then the reference's. `read` is the bytes that the op must
        read.
        """
        results, times = [], []
        for ops, given in zip((self._ops, self._reference), inputs, strict=True):
            call = jax.jit(functools.partial(run, ops))
            results.append(np.asarray(call(*given), np.float32))
            times.append(seconds(call, *given) / self._copies)
        error = float(np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[1]))
        return Result(
            name,
            error < _TOLERANCE,
            error if np.isfinite(error) else -1,
            1e6 * times[0],
            1e6 * times[1],
            read / times[0] / 1e9,
        )

    def _linear(self, format: Format, groups: int | None, name: str) -> Result:
        """Check a matmul of 8 rows, or with `groups` a grouped matmul over that many experts."""
        width, outputs = self._sizes["hidden_size"], 2 * self._sizes["intermediate_size"]
        matrix = dummy_tensors({"": (outputs, width)})[""].read()
        counts = jnp.array([0, 1, 0, 0] * 8)

        def run(ops: Backend, x: Array, weights: list[Any]) -> Array:
            if groups:
                return jnp.stack([ops.grouped_linear(x, weight, counts) for weight in weights])
            return jnp.stack([ops.linear(x, weight, live=jnp.int32(len(x))) for weight in weights])

        loaders = {self._ops.load_weight, self._reference.load_weight}
        loaded = {load: load(matrix, format, groups or 1) for load in loaders}
        inputs = [
            (
                self._random(0, 8, width),
                [jax.tree.map(jnp.copy, loaded[ops.load_weight]) for _ in range(self._copies)],
            )
            for ops in (self._ops, self._reference)
        ]
        return self._compare(name, run, inputs, stored_bytes(matrix.shape, format) / (4 if groups else 1))

    def _attention(self, count: int, rows: int, length: int, dtype: str, mask: Mask, name: str) -> Result:
        """Check paged attention for `count` sequences of `length` tokens, each with `rows` queries."""
        heads, kv_heads, dim = (
            self._sizes[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
        )
        q, pages = self._random(0, count * rows, heads, dim), count * length // PAGE_SIZE
        k, v = (self._random(seed, count * length, kv_heads, dim) for seed in (1, 2))
        table = np.random.default_rng(0).permutation(pages).astype(np.int32)
        places = (table[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE, dtype=np.int32)).ravel()
        cache = self._reference.new_cache(
            KVPages.shapes(1, pages, kv_heads, dim), self._ops.cache_dtype(dtype)
        )
        cache = jax.jit(self._reference.write_cache)(cache, jnp.int32(0), k, v, places)
        cache = KVPages(*(array.repeat(self._copies, axis=0) for array in cache))
        each = jnp.ones(count, jnp.int32)
        seqs = Sequences(
            jnp.asarray(table.reshape(count, -1)), rows * jnp.arange(count), rows * each, length * each
        )

        def run(ops: Backend, q: Array, cache: KVPages, seqs: Sequences) -> Array:
            attend = functools.partial(ops.paged_attention, scale=dim**-0.5, mask=mask)
            return jnp.stack([attend(q, cache, jnp.int32(layer), seqs) for layer in range(self._copies)])

        read = 2 * cache.keys.nbytes / self._copies * min((mask.window or length) / length, 1)
        result = self._compare(name, run, [(q, cache, seqs)] * 2, read)
        if mask.window or dtype == "fp8":
            return result
        q, k, v = (x.reshape(count, -1, *x.shape[1:]) for x in (q, k, v))
        return replace(result, dense_microseconds=self._dense(q, k, v))

    def _dense(self, q: Array, k: Array, v: Array) -> float | None:
        """Return the best time of JAX's own attention in microseconds, or None if it cannot run.

        It runs without a mask, which can only favour it while the rows are few.
        """
        copies, times = [(jnp.copy(k), jnp.copy(v)) for _ in range(self._copies)], []

        def run(how: Any, q: Array, copies: list[tuple[Array, Array]]) -> list[Array]:
            return [jax.nn.dot_product_attention(q, k, v, implementation=how) for k, v in copies]

        for how in ("xla", "cudnn"):
            with suppress(Exception):  # Not every device has both implementations.
                times.append(1e6 * seconds(jax.jit(functools.partial(run, how)), q, copies) / self._copies)
        return min(times, default=None)
