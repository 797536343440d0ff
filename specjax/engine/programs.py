"""The compiled calls of one engine, and their buckets. Nothing here allocates."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from specjax.decoding import round as rounds
from specjax.decoding.round import Models, Plan
from specjax.decoding.state import Layout, State, admit, copy_recurrent, guide, new_state
from specjax.decoding.steering import Steering
from specjax.drafters import Memory
from specjax.layers.cache import Cache
from specjax_kernels import AXIS, DeltaState, spec_of

log = logging.getLogger("specjax")

Result = TypeVar("Result")


def _buckets(first: int, last: int, growth: int) -> list[int]:
    return [last] if first >= last else [first, *_buckets(first * growth, last, growth)]


def _pack(orders: Plan | Steering | None) -> np.ndarray | None:
    """As one array of words, since each transfer to the device has a fixed cost."""
    leaves = jax.tree.leaves(orders)
    return np.concatenate([leaf.view(np.int32) for leaf in leaves], axis=None) if leaves else None


def _unpack(words: Any, like: Result) -> Result:
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([leaf.size for leaf in leaves])
    pieces = [words[end - leaf.size : end] for leaf, end in zip(leaves, ends, strict=True)]
    arrays = [piece.view(leaf.dtype).reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def _state_specs(layout: Layout) -> State:
    """Each device has its own heads of every cache. All the rest is the same on each."""
    by_head = P(None, None, AXIS)
    recurrent = cast(Any, DeltaState)(by_head, P(None, None, None, AXIS))
    caches = [
        cast(Any, Cache)(by_head, P(), P(), recurrent if spec.recurrence else None, P())
        for spec in layout.caches
    ]
    cache, memory = caches[0], Memory([*caches, None][1], P())
    return cast(Any, State)(requests=P(), cache=cache, memory=memory, draft=P(), wanted=P(), allowed=P())


class Programs:
    """Both calls take the weights and the state; then `verify` takes a plan, and `propose` its steering.

    `plain` is `verify` for a plan that is not in full: with automatic N, a round without drafts.
    """

    def __init__(self, layout: Layout, models: Models) -> None:
        self._layout, self._specs = layout, _state_specs(layout)
        # Walking the modules on every call would cost more than a small model's whole step.
        self.weights, self._structure = jax.tree.flatten(models)
        self._ready: dict[tuple[str, int], Any] = {}
        growth = 8 if layout.ops.skips_padding else 2
        least = (
            min(2, layout.max_tokens)
            if layout.adaptive and not layout.ops.skips_padding
            else layout.depth + 1
        )
        self.token_buckets = _buckets(least, layout.max_tokens, growth)
        self.plain_buckets = _buckets(1, layout.num_slots, growth) if layout.automatic else []
        self.request_buckets = _buckets(1, layout.num_slots, growth) if layout.reach else []
        self.admit = self._jit(admit, (self._specs, *[P()] * 4), self._specs, donate_argnums=0)
        self.copy_recurrent = self._jit(
            copy_recurrent, (self._specs, P(), P()), self._specs, donate_argnums=0
        )
        self.guide = self._jit(guide, (self._specs, P(), P()), self._specs, donate_argnums=0)
        self.new_state = self._jit(functools.partial(new_state, layout, models.drafter), (), self._specs)

    @property
    def num_compiled(self) -> int:
        return len(self._ready)

    def run(self, name: str, width: int, state: State, orders: Plan | Steering | None) -> Any:
        args = state, _pack(orders)
        if program := self._ready.get((name, width)):
            return program(self.weights, *args)
        return self._first_use(name, width, lambda program: program(self.weights, *args))

    def build(self, name: str, width: int) -> Any:
        def flat(weights: list[jax.Array], state: State, words: jax.Array | None) -> Any:
            call = getattr(rounds, name)
            models = jax.tree.unflatten(self._structure, weights)
            return call(self._layout, width, models, state, _unpack(words, self._blank_orders(name)))

        flat.__name__, shared = name, ([spec_of(array) for array in self.weights], self._specs)
        if name != "propose":
            return self._jit(flat, (*shared, P()), (self._specs, P()), donate_argnums=1)
        return self._jit(flat, (*shared, P()), self._specs, donate_argnums=1)

    def imagined_arguments(self, name: str) -> tuple[Any, ...]:
        def place(spec: P, tree: Any) -> Any:
            sharding = self._layout.placement.sharding(spec)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

        state = jax.tree.map(place, self._specs, jax.eval_shape(self.new_state))
        return self.weights, state, _pack(self._blank_orders(name))

    def working_bytes(self) -> int:
        """What each device needs besides weights and caches, as the compiler lays out the largest calls."""
        calls = {"verify": self.token_buckets[-1:], "propose": self.request_buckets[-1:]}
        most = 0
        for name, width in ((name, width) for name, widths in calls.items() for width in widths):
            arguments = self.imagined_arguments(name)
            used = self._first_use(
                name, width, lambda call, given=arguments: call.lower(*given).compile()
            ).memory_analysis()
            # The host runs a round ahead, so there are two reports.
            most = max(
                most, used.temp_size_in_bytes + 2 * (used.output_size_in_bytes - used.alias_size_in_bytes)
            )
        state = arguments[1].with_caches(
            [cache._replace(pages=None, recurrent=None) for cache in arguments[1].caches]
        )
        return most + sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state))

    def _blank_orders(self, name: str) -> Plan | Steering | None:
        plan = Plan.blank(self._layout)
        full = plan.in_full(self._layout)
        return plan if name == "plain" else full if name == "verify" else full.steering

    def _first_use(self, name: str, width: int, use: Callable[..., Result]) -> Result:
        """A call that does not compile has not taken its state yet, and can be tried again."""
        while True:
            program = self.build(name, width)
            try:
                result = use(program)
            except Exception:
                if not (notices := self._layout.ops.drop_broken_kernels()):
                    raise
                for notice in notices:
                    log.warning("%s", notice)
            else:
                self._ready[name, width] = program
                return result

    def _jit(self, function: Callable[..., Any], in_specs: Any, out_specs: Any, **options: Any) -> Any:
        placement = self._layout.placement
        if placement.sharding(P()) is not None:
            options["out_shardings"] = jax.tree.map(placement.sharding, out_specs)
        return jax.jit(placement.per_device(function, in_specs, out_specs), **options)
