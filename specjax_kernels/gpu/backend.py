"""The GPU backend, which sends each op to its Pallas kernel, or to its reference if the kernel fails."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from specjax_kernels import environment
from specjax_kernels.backend import Backend
from specjax_kernels.cards import CARDS, Card
from specjax_kernels.gpu import (
    attention,
    chosen,
    delta,
    expanded,
    indexer,
    lookup,
    matmul,
    nibbles,
    projections,
    routing,
    sampling,
)
from specjax_kernels.gpu.launch import Target, addressable
from specjax_kernels.mesh import WHOLE, Split
from specjax_kernels.paging import CAUSAL, KVPages, Mask, Sequences
from specjax_kernels.reference import rows
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps
from specjax_kernels.reference.latent import LatentSizes
from specjax_kernels.reference.routing import Sorting
from specjax_kernels.reference.rows import Heads, Norm
from specjax_kernels.reference.sampling import Best, Filters, TopLogprobs, best_logits, score_tokens
from specjax_kernels.weights import NIBBLES, Format, Matrix, Weight

_WIDEST_CHOICE = 16384  # The most scores in a row that the `best_few` kernel can keep in registers.


@dataclass(frozen=True)
class PallasBackend(Backend):
    """The backend for a GPU.

    Each op first asks `_kernel` for its kernel, and falls back on its reference if it gets none. The threads
    of data-parallel replicas share one instance.
    """

    description: str = "Pallas"
    on_host: bool = False
    branches: bool = False
    card: Card = CARDS["r9700"]
    interpret: bool = False  # Whether the kernels run in Pallas's interpreter, which needs no GPU.
    graphs: bool = False  # Whether the round's calls run as HIP graphs.
    # For each kernel call that has been traced, a function that compiles that call alone.
    _traced: dict[Any, Callable[[], Any]] = field(default_factory=dict, compare=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False, repr=False)

    @property
    def bandwidth(self) -> float | None:
        return self.card.bandwidth or None

    @property
    def wants_trial(self) -> bool:
        return environment.switch("SPECJAX_TRIAL") is not False

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {} if self.interpret else environment.compiler_options(self.card.platform, self.graphs)

    @staticmethod
    def load_weight(matrix: Matrix, format: Format, groups: int = 1) -> Weight:
        weight = rows.load_weight(matrix, format, groups)
        return nibbles.fit_scales(weight) if format == "mxfp4" else weight

    def store_heads(
        self,
        cache: KVPages,
        layer: Array,
        places: Array,
        qkv: Array,
        positions: Array,
        heads: Heads,
        *,
        live: Array,
    ) -> tuple[Array, KVPages]:
        destination = layer.reshape(1), places, heads.cache_scales
        if not (kernel := self._heads_kernel(cache, destination, qkv, positions, heads)):
            return super().store_heads(cache, layer, places, qkv, positions, heads, live=live)
        keys, values, q = kernel()
        return q, KVPages(keys, values)

    def heads_of(
        self, qkv: Array, positions: Array, heads: Heads, *, live: Array
    ) -> tuple[Array, Array, Array]:
        if not (kernel := self._heads_kernel((), (), qkv, positions, heads)):
            return super().heads_of(qkv, positions, heads, live=live)
        [out] = kernel()
        q, k, v = jnp.split(out, [out.shape[1] - 2 * heads.kv_heads, out.shape[1] - heads.kv_heads], axis=1)
        return q, k, v

    def write_cache(self, cache: KVPages, layer: Array, k: Array, v: Array, places: Array) -> KVPages:
        return self._run_op(
            "cache write", projections.write_cache, Backend.write_cache, cache, layer, k, v, places
        )

    def paged_attention(
        self,
        q: Array,
        cache: KVPages,
        layer: Array,
        seqs: Sequences,
        sinks: Array | None = None,
        scales: Array | None = None,
        *,
        scale: float,
        mask: Mask = CAUSAL,
    ) -> Array:
        kernels = attention.paged_attention, Backend.paged_attention
        return self._run_op(
            "attention", *kernels, q, cache, layer, seqs, sinks, scales, scale=scale, mask=mask
        )

    def block_scores(self, q: Array, cache: KVPages, layer: Array, seqs: Sequences, *, block: int) -> Array:
        kernels = attention.block_scores, Backend.block_scores
        return self._run_op("block scoring", *kernels, q, cache, layer, seqs, block=block)

    def delta_net(
        self, x: Array, params: DeltaParams, state: DeltaState, layer: Array, steps: Steps
    ) -> tuple[Array, DeltaState]:
        if not delta.fits(state):
            return Backend.delta_net(x, params, state, layer, steps)
        return self._run_op("DeltaNet", delta.delta_net, Backend.delta_net, x, params, state, layer, steps)

    def linear(
        self,
        x: Array,
        weight: Weight,
        *,
        live: Array,
        gated: bool = False,
        norm: Norm | None = None,
        **after: Any,
    ) -> Array:
        """Compute the reference's `linear`, with the matmul kernel for quantised weights.

        Unquantised weights go to the vendor's GEMM, unless the card's trial found the kernel faster.
        """
        adds = after.get("bias") is not None or after.get("residual") is not None
        dtype = jnp.dtype(jnp.float32 if adds else after.get("dtype") or x.dtype)

        def multiply(x: Array, weight: Weight, live: Array) -> Array:
            ours = weight.scales is not None or len(x) <= self.card.tiles.dense_rows
            if ours and (
                kernel := self._kernel("matmul", matmul.product, x, weight, live, None, dtype=dtype)
            ):
                return kernel()
            # A single row is padded to two, or XLA would first widen the whole matrix to float32.
            return rows.product(jnp.pad(x, ((0, int(len(x) == 1)), (0, 0))), weight, live, dtype)[: len(x)]

        # With 4-bit weights a kernel has to prepare the rows anyway, so it also applies the gate and norm.
        if weight.format in NIBBLES:
            scale, eps = norm or (None, 0.0)
            if fused := self._kernel(
                "matmul", matmul.product, x, weight, live, scale, dtype=dtype, gated=gated, eps=eps
            ):
                return rows.around_product(lambda *_: fused(), x, weight, live=live, **after)
        return rows.around_product(multiply, x, weight, live=live, gated=gated, norm=norm, **after)

    def grouped_linear(self, x: Array, weight: Weight, counts: Array) -> Array:
        return self._run_op(
            "grouped matmul", matmul.grouped_linear, Backend.grouped_linear, x, weight, counts
        )

    def choose_positions(
        self, q: Array, weights: Array, cache: KVPages, layer: Array, seqs: Sequences, *, count: int
    ) -> Array:
        kernels = indexer.choose_positions, super().choose_positions
        return self._run_op("indexer", *kernels, q, weights, cache, layer, seqs, count=count)

    def chosen_attention(self, *arrays: Any, **options: Any) -> Array:
        kernels = chosen.chosen_attention, super().chosen_attention
        return self._run_op("sparse attention", *kernels, *arrays, **options)

    def expanded_attention(self, *arrays: Any, **options: Any) -> Array:
        kernels = expanded.expanded_attention, Backend.expanded_attention
        return self._run_op("expanded attention", *kernels, *arrays, **options)

    def worth_expanding(self, sizes: LatentSizes, seqs: Sequences, tokens: int) -> Array | None:
        if "expanded attention" in self.dropped:
            return None
        return expanded.worth_expanding(self.card, sizes, seqs, tokens)

    def expansion_bytes(self, sizes: LatentSizes, tokens: int, max_len: int, itemsize: int) -> int:
        shapes = expanded.workspace_shapes(sizes, expanded.room(self.card, sizes, tokens, max_len))
        return itemsize * sum(map(math.prod, shapes))

    def choice_bytes(self, tokens: int, max_len: int, count: int) -> int:
        _, width = indexer.buffer_shape(self.card, tokens, max_len, count)
        # A smaller pass may fill the buffer better than this one, whose rows take turns.
        return 4 * min(tokens * width, max(self.card.tiles.index_scores, width))

    def best_few(self, scores: Array, count: int) -> tuple[Array, Array]:
        if scores.shape[-1] > _WIDEST_CHOICE:
            return Backend.best_few(scores, count)
        return self._run_op("routing", routing.best_few, Backend.best_few, scores, count=count)

    def sort_by_group(self, choices: Array, groups: int) -> Sorting:
        return self._run_op("routing", routing.sort_by_group, Backend.sort_by_group, choices, groups=groups)

    def longest_match(self, texts: Array, slots: Array, ends: Array, ending: Array) -> Array:
        return self._run_op("lookup", lookup.longest_match, Backend.longest_match, texts, slots, ends, ending)

    def sample(
        self,
        logits: Array,
        filters: Filters,
        keys: Array,
        *,
        live: Array,
        split: Split = WHOLE,
        cutoffs: bool = True,
    ) -> tuple[Array, Array]:
        """Sample with the kernel, after giving each device the whole vocabulary for some of the rows.

        The rows are exchanged first because a kernel cannot wait for other devices while it searches for the
        top-k or top-p threshold.
        """
        if "sampling" in self.dropped:
            return Backend.sample(logits, filters, keys, live=live, split=split)
        count = len(logits)
        filters, keys = jax.tree.map(split.own_rows, (filters, keys))
        own = split.whole_rows(logits), filters, keys
        live -= split.first(len(keys))
        kernel = self._kernel("sampling", sampling.sample, *own, jnp.asarray(live), cutoffs=cutoffs)
        tokens, lowest = kernel() if kernel else Backend.sample(*own, live=live)
        return split.gather(tokens)[:count], split.gather(lowest)[:count]

    def top_logprobs(
        self, logits: Array, tokens: Array, *, top: int, split: Split = WHOLE, ranks: bool = True
    ) -> TopLogprobs:
        def find_best(logits: Array, own: Array, top: int) -> Best:
            own = own if ranks else jnp.full_like(own, jnp.inf)  # A low token's rank needs the whole row.
            kernel = top and self._kernel("logprobs", sampling.best_logits, logits, tokens, own, top=top)
            return kernel() if kernel else best_logits(logits, own, top)

        return score_tokens(logits, tokens, top, split, find_best, self.best_few)

    def has_kernel(self, op: str, format: str) -> bool:
        return op != "linear" or "float" not in format or self.card.tiles.dense_rows > 0

    def usable_pages(self, pages: int, page_elements: int, itemsize: int) -> int:
        array = jax.ShapeDtypeStruct(((pages + 1) * page_elements,), f"uint{8 * itemsize}")
        return pages if addressable(array) else (2**31 - 1) // page_elements - 1

    def drop_broken_kernels(self) -> list[str]:
        """Compile each traced kernel call alone, and turn off the kernels that fail other than for memory."""
        notices = []
        with self._lock:
            for (name, *_), compile_alone in self._traced.items():
                try:
                    if name not in self.dropped:
                        compile_alone()
                except Exception as error:
                    reason = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
                    if "out of memory" not in reason.lower():
                        self.dropped.add(name)
                        notices.append(
                            f"The Pallas {name} kernel did not compile, so its XLA reference runs: {reason}"
                        )
            self._traced.clear()
        return notices

    def _heads_kernel(
        self, cache: Sequence[Array], destination: Sequence[Any], qkv: Array, positions: Array, heads: Heads
    ) -> Callable[[], Any] | None:
        """Return the call of the kernel behind `store_heads` and `heads_of`, or None if it cannot run."""
        weights, epsilons = zip(
            *(norm or (None, 0.0) for norm in (*(heads.norms or (None, None)), heads.value_norm)), strict=True
        )
        arrays = (
            cache,
            destination,
            qkv.reshape(len(qkv), -1, heads.dim),
            positions,
            heads.frequencies,
            weights,
        )
        return self._kernel(
            "heads", projections.split_heads, *arrays, kv_heads=heads.kv_heads, epsilons=epsilons
        )

    def _kernel(
        self, name: str, kernel: Callable[..., Any], *args: Any, **options: Any
    ) -> Callable[[], Any] | None:
        """Return a function that runs `kernel`, or None if the kernel is turned off or cannot address `args`.

        `args` are arrays, and `options` are static.
        """
        if name in self.dropped or not all(map(addressable, jax.tree.leaves(args))):
            return None
        leaves, structure = jax.tree.flatten(args)
        shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in leaves)
        call = _jitted(kernel, Target(self.card, self.interpret), *options.items())
        with self._lock:
            self._traced[name, call, shapes] = lambda: call.lower(
                *jax.tree.unflatten(structure, shapes)
            ).compile()
        return functools.partial(call, *args)

    def _run_op(
        self, name: str, kernel: Callable[..., Any], reference: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        """Run `kernel` if it can take this call, and otherwise run `reference`."""
        call = self._kernel(name, kernel, *args, **options)
        return call() if call else reference(*args, **options)


@functools.cache
def _jitted(kernel: Callable[..., Any], target: Target, *options: tuple[str, Any]) -> Any:
    """Jit a kernel once for each set of options, so that a model's layers share a trace and a lowering."""
    return jax.jit(functools.partial(kernel, target, **dict(options)))


@dataclass(frozen=True)
class SimulatedBackend(PallasBackend):
    """The backend for a card that the machine does not have, for planning memory and lowering programs."""

    @property
    def wants_trial(self) -> bool:
        return False

    def memory_budget(self, share: float, devices: Sequence[jax.Device]) -> int:
        return int(self.card.memory * share)
