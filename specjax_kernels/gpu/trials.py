"""The cases of a card's trial, which checks and times the kernels when a GPU is first used.

Each kernel runs on random inputs beside its reference, once for each tiling (a set of tile sizes) that is
worth timing. `specjax.engine.startup.trial` runs these cases and acts on the results.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specjax_kernels.backend import Backend
from specjax_kernels.cards import Tiles
from specjax_kernels.gpu.backend import PallasBackend
from specjax_kernels.paging import FP8, PAGE_SIZE, KVPages, Sequences
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps
from specjax_kernels.reference.latent import Chosen, LatentSizes
from specjax_kernels.reference.rows import Heads, Norm
from specjax_kernels.reference.sampling import Filters
from specjax_kernels.weights import Format, Weight

# A function that takes a backend and some arrays, and those arrays.
Case = tuple[Callable[..., Any], tuple[Any, ...]]

_QUANTISED: list[Format] = ["int8", "fp8", "fp8_scaled", "int4", "mxfp4"]
_QUANTISED += ["int8_channel", "uint4_g128", "uint8_g128", "nvfp4"]
# A timed call runs on this many copies of its inputs, so that they do not all stay in the GPU's cache.
_COPIES = 4
_QUEUED = 8  # The calls launched between two waits, since a wait takes longer than most kernels.
_REPEATS = 4


class Trial(NamedTuple):
    """The check of one op: the kernels that it covers, its cases, and the tilings to time."""

    # The kernels to turn off if the trial fails, by their names in `Backend.dropped`.
    kernels: tuple[str, ...]
    cases: Callable[[int], list[Case]]  # The argument is a number by which to divide the sizes.
    # The alternatives to time, each as a change to the card's listed tiles.
    tilings: Callable[[Tiles], list[dict[str, Any]]] = lambda tiles: []


class Measurement(NamedTuple):
    """The outcome of a trial with one tiling. The times are summed over the trial's cases."""

    error: float  # The largest relative error against the reference.
    seconds: float
    reference_seconds: float


def _normal(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype))


@functools.cache
def _weight(format: Format, shrink: int) -> Weight:
    return Backend.load_weight(np.asarray(_normal(12288 // shrink, 4096 // shrink)) / 64, format)


def _products(shrink: int, formats: list[Format], *counts: int) -> list[Case]:
    def run(ops: Backend, x: Array, weight: Weight, scale: Array) -> Array:
        return ops.linear(x, weight, live=jnp.int32(len(x)), norm=Norm(scale, 1e-6))

    width = 4096 // shrink
    scale = _normal(width, dtype=np.float32)
    return [
        (run, (_normal(count, width), _weight(format, shrink), scale))
        for format in formats
        for count in counts
    ]


def _few_rows(shrink: int) -> list[Case]:
    def experts(ops: Backend, x: Array, weight: Weight, counts: Array) -> Array:
        return ops.grouped_linear(x, weight, counts)

    grouped = _normal(24, 4096 // shrink), _weight("bfloat16", shrink), jnp.array([1, 0, 19, 4])
    return [*_products(shrink, _QUANTISED, 8), *_products(shrink, ["int8", "mxfp4"], 40), (experts, grouped)]


def _pages(
    count: int, rows: int, length: int, *head: int, dtype: Any = jnp.bfloat16
) -> tuple[KVPages, Array, Sequences]:
    """Make a random cache for `count` sequences of `length` positions, of which the last `rows` are new."""
    pages, each = count * length // PAGE_SIZE, np.ones(count, np.int32)
    stored = jnp.float8_e4m3fn if dtype == FP8 else dtype
    cache = KVPages(*(_normal(*shape, dtype=stored).view(dtype) for shape in KVPages.shapes(1, pages, *head)))
    table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(count, -1)
    return (
        cache,
        jnp.int32(0),
        Sequences(*map(jnp.asarray, (table, rows * (each.cumsum() - 1), rows * each, length * each))),
    )


def _attention(shrink: int) -> list[Case]:
    def run(ops: Backend, *args: Any) -> Array:
        return ops.paged_attention(*args, scale=0.1)

    length, kv_heads = max(4096 // shrink, 256), max(8 // shrink, 1)
    shapes = [(1, 8, jnp.bfloat16), (4, 8, FP8), (1, max(512 // shrink, 128), jnp.bfloat16)]
    # The case with an FP8 cache also has sinks and scales.
    extras = 7 + _normal(4 * kv_heads, dtype=np.float32), 2 ** _normal(2, kv_heads, dtype=np.float32)
    return [
        (
            run,
            (
                _normal(count * rows, 4 * kv_heads, 128),
                *_pages(count, rows, length, kv_heads, 128, dtype=dtype),
                *(extras if dtype == FP8 else ()),
            ),
        )
        for count, rows, dtype in shapes
    ]


def _block_scores(shrink: int) -> list[Case]:
    return [
        (
            lambda ops, *args: ops.block_scores(*args, block=128),
            (_normal(8, 4, 128), *_pages(1, 8, 1024, 1, 64, 64)),
        )
    ]


def _indexer(shrink: int) -> list[Case]:
    cache, *rest = _pages(2, 4, 32768 // shrink, 1, 128, PAGE_SIZE)
    # Whole numbers make the scores exact, so that no rounding can change a choice.
    inputs = jax.tree.map(jnp.rint, (_normal(8, 64, 128), _normal(8, 64, dtype=np.float32), cache))
    return [(lambda ops, *args: ops.choose_positions(*args, count=2048 // shrink), (*inputs, *rest))]


def _sparse_attention(shrink: int) -> list[Case]:
    def run(ops: Backend, *args: Any) -> Array:
        return ops.chosen_attention(*args, scale=0.05, rank=512)

    count = max(2048 // shrink, 128)
    chosen = Chosen(3 * jnp.arange(count) + jnp.arange(4)[:, None], count - jnp.arange(4))
    return [(run, (_normal(4, 16, 576), *_pages(1, 4, 4 * count, 1, 1, 576), chosen))]


def _expanded_attention(shrink: int) -> list[Case]:
    heads, rows = max(16 // shrink, 1), max(1024 // shrink, 256)

    def run(ops: Backend, *args: Any) -> Array:
        return ops.expanded_attention(*args, scale=0.05, sizes=LatentSizes(heads, 512, 64, 128, 128))

    shapes = (heads * 512, 128), (heads * 128, 512)
    matrices = [Backend.load_weight(np.asarray(_normal(*shape)) / 16, "bfloat16") for shape in shapes]
    return [(run, (_normal(rows, heads, 192), *_pages(1, rows, rows + 80, 1, 64, 512), *matrices))]


def _cache_writes(shrink: int) -> list[Case]:
    def write(ops: Backend, cache: KVPages, x: Array, places: Array) -> list[Array]:
        written = ops.write_cache(cache, jnp.int32(0), x, -x, places)
        return [array.view(jnp.float8_e4m3fn) for array in written]

    def store(ops: Backend, cache: KVPages, x: Array, places: Array, scale: Array) -> Any:
        heads = Heads(128, 2, np.logspace(0, -4, 32, dtype=np.float32), (Norm(scale, 1e-6),) * 2)
        heads = heads._replace(cache_scales=2 ** scale[:4].reshape(2, 2))
        return ops.store_heads(cache, jnp.int32(0), places, x, 7 * places, heads, live=jnp.int32(len(x)))

    places, scale = jnp.arange(30) * 7 % 32, _normal(128, dtype=np.float32)
    return [
        (write, (_pages(1, 1, 32, 2, 128, dtype=FP8)[0], _normal(30, 2, 128), places)),
        (store, (_pages(1, 1, 32, 2, 128)[0], _normal(30, 8 * 128), places, scale)),
    ]


def _delta_net(shrink: int) -> list[Case]:
    heads = max(48 // shrink, 2)
    channels = 2 * heads * 128
    taps, rates, biases = (_normal(*shape, dtype=np.float32) for shape in ((4, channels), (heads,), (heads,)))
    state = DeltaState(
        _normal(1, 2, heads, 128, 128, dtype=np.float32) / 8, _normal(1, 2, 10, channels + 2 * heads)
    )
    steps = Steps(*jnp.array([[0, 8], [8, 24], [40, 24], [29, 0], [33, 24]]))
    args = (
        _normal(32, channels + 2 * heads),
        DeltaParams(taps, -jnp.exp(rates), biases),
        state,
        jnp.int32(0),
        steps,
    )
    return [(lambda ops, *args: ops.delta_net(*args), args)]


def _routing(shrink: int) -> list[Case]:
    def run(ops: Backend, scores: Array) -> Any:
        best = ops.best_few(scores, 8)
        return best, ops.sort_by_group(best[1], scores.shape[1])

    return [(run, (_normal(24, 96, dtype=np.float32),))]


def _lookup(shrink: int) -> list[Case]:
    texts = jnp.asarray(np.random.default_rng(0).integers(4, size=(4, 4096), dtype=np.int32))
    args = texts, jnp.arange(4), jnp.array([4096, 1500, 30, 0]), texts[::-1, :8]
    return [(lambda ops, *args: ops.longest_match(*args), args)]


def _sampling(shrink: int) -> list[Case]:
    def draw(ops: Backend, logits: Array, filters: Filters, keys: Array) -> Array:
        return ops.sample(logits, filters, keys, live=jnp.int32(len(logits)), cutoffs=False)[0]

    def score(ops: Backend, logits: Array, tokens: Array) -> Any:
        return ops.top_logprobs(logits, tokens, top=20)

    settings = [
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (0.6, 20, 0.95, 0.0),
        (1.0, 0, 0.5, 0.0),
        (2.0, 300, 1.0, 0.1),
    ]
    logits, filters = 3 * _normal(20, 150_000 // shrink, dtype=np.float32), zip(*settings * 4, strict=True)
    keys = jnp.arange(40, dtype=jnp.uint32).reshape(20, 2)
    return [
        (draw, (logits, Filters(*map(jnp.array, filters)), keys)),
        (score, (logits, logits.argmax(axis=1))),
    ]


def _few_row_tilings(tiles: Tiles) -> list[dict[str, Any]]:
    changes: list[dict[str, int]] = [
        {"depth": 128},
        {"depth": 128, "stages": 2},
        {"outputs": 32, "warps": 2},
        {"programs_per_unit": 6},
        {"depth": 128, "stages": 2, "programs_per_unit": 4},
    ]
    return [{"few_rows": tiles.few_rows._replace(**change)} for change in changes]


def _many_row_tilings(tiles: Tiles) -> list[dict[str, Any]]:
    changes: list[dict[str, int]] = [
        {"outputs": tiles.many_rows.outputs // 2},
        {"warps": 12 - tiles.many_rows.warps},
        {"outputs": 128, "stages": 2},
    ]
    return [{"many_rows": tiles.many_rows._replace(**change)} for change in changes]


def _attention_tilings(tiles: Tiles) -> list[dict[str, Any]]:
    return [{"programs_per_unit": 4}, {"queries": tiles.queries // 2}, {"stages": 3 - tiles.stages}]


TRIALS = {
    "matmul": Trial(("matmul", "grouped matmul"), _few_rows, _few_row_tilings),
    "prefill matmul": Trial(
        ("matmul",), lambda n: _products(n, _QUANTISED, max(1024 // n, 80)), _many_row_tilings
    ),
    # With the listed tiles, unquantised weights go to the vendor's GEMM, so there is no kernel to turn off.
    "unquantised matmul": Trial(
        (), lambda n: _products(n, ["bfloat16"], 8, 64), lambda _: [{"dense_rows": 16}, {"dense_rows": 64}]
    ),
    "attention": Trial(("attention",), _attention, _attention_tilings),
    "DeltaNet": Trial(("DeltaNet",), _delta_net, lambda tiles: [{"state_columns": 48 - tiles.state_columns}]),
    "block scoring": Trial(("block scoring",), _block_scores),
    "indexer": Trial(("indexer",), _indexer),
    "sparse attention": Trial(("sparse attention",), _sparse_attention),
    "expanded attention": Trial(("expanded attention",), _expanded_attention),
    "cache writes": Trial(("cache write", "heads"), _cache_writes),
    "routing": Trial(("routing",), _routing),
    "lookup": Trial(("lookup",), _lookup),
    "sampling": Trial(("sampling", "logprobs"), _sampling),
}


def tilings(name: str, tiles: Tiles) -> list[dict[str, Any]]:
    """Return the tilings that a trial times, as changes to `tiles`. The first one changes nothing."""
    return [{}, *TRIALS[name].tilings(tiles)]


def with_tiles(ops: PallasBackend, changes: dict[str, Any], **fields: Any) -> PallasBackend:
    """Return a copy of `ops` with `changes` applied to its card's tiles and with `fields` replaced."""
    return replace(ops, card=ops.card._replace(tiles=ops.card.tiles._replace(**changes)), **fields)


def _run(ops: Backend, case: Case, timed: bool) -> tuple[list[np.ndarray], float]:
    """Run a case, and return its results and the shortest time that a batch of queued calls took."""
    function, args = case
    copies = [jax.tree.map(jnp.copy, args) for _ in range(_COPIES if timed else 1)]
    call = jax.jit(
        lambda copies: [function(ops, *each) for each in copies], compiler_options=ops.compiler_options
    )
    results, times = jax.block_until_ready(call(copies))[0], []
    for _ in range(_REPEATS if timed else 2):
        start = time.perf_counter()
        jax.block_until_ready([call(copies) for _ in range(_QUEUED if timed else 1)])
        times.append(time.perf_counter() - start)
    return [np.asarray(array) for array in jax.tree.leaves(results)], min(times)


def _error(actual: np.ndarray, right: np.ndarray) -> float:
    """Return the relative error of `actual`. For integers, any difference counts as an error of 1."""
    if np.issubdtype(right.dtype, np.integer):
        return float((actual != right).any())
    actual, right = actual.astype(np.float32), right.astype(np.float32)
    return float(np.nan_to_num(np.linalg.norm(actual - right) / np.linalg.norm(right), nan=1, posinf=1))


@functools.lru_cache(maxsize=1)
def expected(name: str, interpret: bool) -> list[tuple[Case, list[np.ndarray], float]]:
    """Return each case of a trial, together with the reference's results and time."""
    cases = TRIALS[name].cases(64 if interpret else 1)
    return [(case, *_run(Backend(on_host=False), case, not interpret)) for case in cases]


def measure(ops: PallasBackend, name: str, tiling: int) -> Measurement:
    """Run a trial with one of its tilings, and compare the results with the reference's.

    Interpreted kernels get small inputs.
    """
    ops = with_tiles(ops, tilings(name, ops.card.tiles)[tiling])
    error = seconds = reference_seconds = 0.0
    for case, right, reference in expected(name, ops.interpret):
        actual, taken = _run(ops, case, not ops.interpret)
        error = max(error, *map(_error, actual, right))
        seconds, reference_seconds = seconds + taken, reference_seconds + reference
    return Measurement(error, seconds, reference_seconds)
