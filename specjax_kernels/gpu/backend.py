"""Which calls go to a Pallas kernel, and the way back to the reference when one does not compile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from specjax_kernels.backend import Backend
from specjax_kernels.cards import CARDS, Card
from specjax_kernels.gpu import attention, delta, matmul
from specjax_kernels.gpu.launch import Target, addressable
from specjax_kernels.paging import CAUSAL, KVPages, Mask, Sequences
from specjax_kernels.reference import attention as reference_attention
from specjax_kernels.reference import delta as reference_delta
from specjax_kernels.reference import rows
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps
from specjax_kernels.weights import Weight

_FEW_ROWS = 256  # Beyond, widening a matrix once and calling the vendor's GEMM costs less.


@dataclass(frozen=True)
class PallasBackend(Backend):
    description: str = "Pallas"
    on_host: bool = False
    card: Card = CARDS["r9700"]
    interpret: bool = False
    dropped: set[str] = field(default_factory=set, compare=False)  # Kernels whose reference runs instead.
    _traced: dict[Any, Callable[[], Any]] = field(default_factory=dict, compare=False)

    @property
    def bandwidth(self) -> float | None:
        return self.card.bandwidth or None

    def paged_attention(
        self, q: Array, cache: KVPages, layer: Array, seqs: Sequences, *, scale: float, mask: Mask = CAUSAL
    ) -> Array:
        kernels = attention.paged_attention, reference_attention.paged_attention
        return self._either("attention", *kernels, q, cache, layer, seqs, scale=scale, mask=mask)

    def block_scores(self, q: Array, cache: KVPages, layer: Array, seqs: Sequences, *, block: int) -> Array:
        kernels = attention.block_scores, reference_attention.block_scores
        return self._either("block scoring", *kernels, q, cache, layer, seqs, block=block)

    def delta_net(
        self, x: Array, params: DeltaParams, state: DeltaState, layer: Array, steps: Steps
    ) -> tuple[Array, DeltaState]:
        if not delta.fits(state):
            return reference_delta.delta_net(x, params, state, layer, steps)
        return self._either(
            "DeltaNet", delta.delta_net, reference_delta.delta_net, x, params, state, layer, steps
        )

    def linear(self, x: Array, weight: Weight, **options: Any) -> Array:
        """Unquantised weights are left to the vendor's GEMM."""
        if weight.scales is None or len(x) > _FEW_ROWS:
            return rows.linear(x, weight, **options)
        multiply = functools.partial(self._either, "matmul", matmul.product, rows.product)
        return rows.around_product(multiply, x, weight, **options)

    def grouped_linear(self, x: Array, weight: Weight, counts: Array) -> Array:
        return self._either("grouped matmul", matmul.grouped_linear, rows.grouped_linear, x, weight, counts)

    def has_kernel(self, op: str, format: str) -> bool:
        return op != "linear" or "float" not in format

    def usable_pages(self, pages: int, page_elements: int, itemsize: int) -> int:
        array = jax.ShapeDtypeStruct(((pages + 1) * page_elements,), f"uint{8 * itemsize}")
        return pages if addressable(array) else (2**31 - 1) // page_elements - 1

    def drop_broken_kernels(self) -> list[str]:
        notices = []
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

    def _either(
        self,
        name: str,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        *args: Any,
        **options: Any,
    ) -> Any:
        if name in self.dropped or not all(map(addressable, jax.tree.leaves(args))):
            return reference(*args, **options)
        target = Target(self.card, self.interpret)
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), args)
        call = _jitted(kernel, target, *options.items())
        self._traced[name, call, shapes] = lambda: call.lower(*shapes).compile()
        return call(*args)


@functools.cache
def _jitted(kernel: Callable[..., Any], target: Target, *options: tuple[str, Any]) -> Any:
    """So that the layers of a model share one trace and one lowering."""
    return jax.jit(functools.partial(kernel, target, **dict(options)))


@dataclass(frozen=True)
class ImaginedBackend(PallasBackend):
    """For planning on a card that is not there."""

    def memory_budget(self, share: float, devices: Sequence[jax.Device]) -> int:
        return int(self.card.memory * share)
