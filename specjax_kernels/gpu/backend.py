"""Which calls go to a Pallas kernel, and the way back to the reference when one does not compile."""

from __future__ import annotations

import functools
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
from specjax_kernels.gpu import attention, delta, lookup, matmul, projections, routing, sampling
from specjax_kernels.gpu.launch import Target, addressable
from specjax_kernels.mesh import WHOLE, Split
from specjax_kernels.paging import CAUSAL, KVPages, Mask, Sequences
from specjax_kernels.reference import rows
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps
from specjax_kernels.reference.routing import Sorting
from specjax_kernels.reference.rows import Heads, Norm
from specjax_kernels.reference.sampling import Best, Filters, TopLogprobs, best_logits, score_tokens
from specjax_kernels.weights import NIBBLES, Weight

_WIDEST_CHOICE = 16384  # Scores that `best_few` keeps in registers.


@dataclass(frozen=True)
class PallasBackend(Backend):
    """Each op asks `_kernel` first, and falls back on its reference. The threads of replicas share one."""

    description: str = "Pallas"
    on_host: bool = False
    branches: bool = False
    card: Card = CARDS["r9700"]
    interpret: bool = False
    graphs: bool = False  # Whether the round's calls run as HIP graphs.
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
        if not (kernel := self._heads_kernel(cache, (layer.reshape(1), places), qkv, positions, heads)):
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
        return self._either(
            "cache write", projections.write_cache, Backend.write_cache, cache, layer, k, v, places
        )

    def paged_attention(
        self, q: Array, cache: KVPages, layer: Array, seqs: Sequences, *, scale: float, mask: Mask = CAUSAL
    ) -> Array:
        kernels = attention.paged_attention, Backend.paged_attention
        return self._either("attention", *kernels, q, cache, layer, seqs, scale=scale, mask=mask)

    def block_scores(self, q: Array, cache: KVPages, layer: Array, seqs: Sequences, *, block: int) -> Array:
        kernels = attention.block_scores, Backend.block_scores
        return self._either("block scoring", *kernels, q, cache, layer, seqs, block=block)

    def delta_net(
        self, x: Array, params: DeltaParams, state: DeltaState, layer: Array, steps: Steps
    ) -> tuple[Array, DeltaState]:
        if not delta.fits(state):
            return Backend.delta_net(x, params, state, layer, steps)
        return self._either("DeltaNet", delta.delta_net, Backend.delta_net, x, params, state, layer, steps)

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
        """Unquantised weights go to the vendor's GEMM, unless the card's trial found the kernel faster."""
        adds = after.get("bias") is not None or after.get("residual") is not None
        dtype = jnp.dtype(jnp.float32 if adds else after.get("dtype") or x.dtype)

        def multiply(x: Array, weight: Weight, live: Array) -> Array:
            ours = weight.scales is not None or len(x) <= self.card.tiles.dense_rows
            if ours and (
                kernel := self._kernel("matmul", matmul.product, x, weight, live, None, dtype=dtype)
            ):
                return kernel()
            # For a lone row, XLA would first widen the whole matrix to float32.
            return rows.product(jnp.pad(x, ((0, int(len(x) == 1)), (0, 0))), weight, live, dtype)[: len(x)]

        # Beside 4-bit weights the rows need a kernel of their own anyway, which gates and normalises.
        if weight.format in NIBBLES:
            scale, eps = norm or (None, 0.0)
            if fused := self._kernel(
                "matmul", matmul.product, x, weight, live, scale, dtype=dtype, gated=gated, eps=eps
            ):
                return rows.around_product(lambda *_: fused(), x, weight, live=live, **after)
        return rows.around_product(multiply, x, weight, live=live, gated=gated, norm=norm, **after)

    def grouped_linear(self, x: Array, weight: Weight, counts: Array) -> Array:
        return self._either(
            "grouped matmul", matmul.grouped_linear, Backend.grouped_linear, x, weight, counts
        )

    def best_few(self, scores: Array, count: int) -> tuple[Array, Array]:
        if scores.shape[-1] > _WIDEST_CHOICE:
            return Backend.best_few(scores, count)
        return self._either("routing", routing.best_few, Backend.best_few, scores, count=count)

    def sort_by_group(self, choices: Array, groups: int) -> Sorting:
        return self._either("routing", routing.sort_by_group, Backend.sort_by_group, choices, groups=groups)

    def longest_match(self, texts: Array, slots: Array, ends: Array, ending: Array) -> Array:
        return self._either("lookup", lookup.longest_match, Backend.longest_match, texts, slots, ends, ending)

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
        """A threshold's search cannot wait for other devices, so each takes some of the rows whole."""
        if "sampling" in self.dropped:
            return Backend.sample(logits, filters, keys, live=live, split=split)
        count = len(logits)
        filters, keys = jax.tree.map(split.own_rows, (filters, keys))
        own = split.whole_rows(logits), filters, keys
        live -= split.first(len(keys))
        kernel = self._kernel("sampling", sampling.sample, *own, jnp.asarray(live), cutoffs=cutoffs)
        tokens, lowest = kernel() if kernel else Backend.sample(*own, live=live)
        return split.gather(tokens)[:count], split.gather(lowest)[:count]

    def top_logprobs(self, logits: Array, tokens: Array, *, top: int, split: Split = WHOLE) -> TopLogprobs:
        def find_best(logits: Array, own: Array, top: int) -> Best:
            kernel = top and self._kernel("logprobs", sampling.best_logits, logits, tokens, own, top=top)
            return kernel() if kernel else best_logits(logits, own, top)

        return score_tokens(logits, tokens, top, split, find_best, self.best_few)

    def has_kernel(self, op: str, format: str) -> bool:
        return op != "linear" or "float" not in format or self.card.tiles.dense_rows > 0

    def usable_pages(self, pages: int, page_elements: int, itemsize: int) -> int:
        array = jax.ShapeDtypeStruct(((pages + 1) * page_elements,), f"uint{8 * itemsize}")
        return pages if addressable(array) else (2**31 - 1) // page_elements - 1

    def drop_broken_kernels(self) -> list[str]:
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
        self, cache: Sequence[Array], destination: Sequence[Array], qkv: Array, positions: Array, heads: Heads
    ) -> Callable[[], Any] | None:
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
        """The call, if this kernel can make it. `args` are arrays, and `options` static."""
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

    def _either(
        self, name: str, kernel: Callable[..., Any], reference: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        call = self._kernel(name, kernel, *args, **options)
        return call() if call else reference(*args, **options)


@functools.cache
def _jitted(kernel: Callable[..., Any], target: Target, *options: tuple[str, Any]) -> Any:
    """So that the layers of a model share one trace and one lowering."""
    return jax.jit(functools.partial(kernel, target, **dict(options)))


@dataclass(frozen=True)
class SimulatedBackend(PallasBackend):
    """For planning on a card that is not there."""

    @property
    def wants_trial(self) -> bool:
        return False

    def memory_budget(self, share: float, devices: Sequence[jax.Device]) -> int:
        return int(self.card.memory * share)
