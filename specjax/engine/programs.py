"""The compiled programs of one engine. Nothing here allocates device memory.

Shapes are fixed at compilation, so each call is compiled for a few sizes, its buckets. A round runs in the
smallest bucket that holds it.
"""

from __future__ import annotations

import bisect
import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import psutil
from jax.sharding import PartitionSpec as P

from specjax.decoding import round as rounds
from specjax.decoding.plan import Plan
from specjax.decoding.round import Models
from specjax.decoding.state import Layout, State, admit, copy_recurrent, guide, new_state
from specjax.drafters import Memory
from specjax.engine.startup.program_cache import ProgramCache
from specjax.layers.cache import Cache
from specjax_kernels import AXIS, DeltaState, spec_of

log = logging.getLogger("specjax")

_FREE_ROWS = 64  # Up to here a GPU's pass takes as long as reading the weights, so padding costs little.
_CATCH_UP_ROWS = 1024
_MOST_COMPILERS = 8  # Each takes a few GB of the host's memory.


class Call(NamedTuple):
    """One compiled program: a function of the round, and its bucket."""

    name: str  # The name of a function in `decoding.round`.
    width: int


def _buckets(first: int, last: int, growth: Callable[[int], int]) -> list[int]:
    return [last] if first >= last else [first, *_buckets(first * growth(first), last, growth)]


def _fitting(buckets: Sequence[int], count: int) -> int:
    """Return the smallest bucket that holds `count`, or the largest if none does."""
    return buckets[min(bisect.bisect_left(buckets, count), len(buckets) - 1)]


def pack(plan: Plan) -> np.ndarray:
    """Pack a plan into one array of words, since each transfer to the device has a fixed cost."""
    return np.concatenate([leaf.view(np.int32) for leaf in jax.tree.leaves(plan)], axis=None)


def _unpack(words: Any, like: Plan) -> Plan:
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([leaf.size for leaf in leaves])
    pieces = [words[end - leaf.size : end] for leaf, end in zip(leaves, ends, strict=True)]
    arrays = [piece.view(leaf.dtype).reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def _state_specs(layout: Layout) -> State:
    """Return how the state is sharded.

    Each device has its own heads of every cache, and a copy of the rest.
    """
    by_head = P(None, None, AXIS)
    recurrent = cast(Any, DeltaState)(by_head, P(None, None, None, AXIS))
    caches = [
        cast(Any, Cache)(by_head, P(), P(), recurrent if spec.recurrence else None, P())
        for spec in layout.caches
    ]
    shared = State._make([P()] * len(State._fields))
    return shared._replace(cache=caches[0], memory=Memory([*caches, None][1], P()))


class Programs:
    """Compiles and runs the calls of `decoding.round`.

    Each call takes the weights, the state and the packed plan, and returns the new state. With it, `verify`
    and `plain` return a report, and `catch_up` returns the lengths of the caches.
    """

    def __init__(self, layout: Layout, models: Models) -> None:
        self._layout, self._specs = layout, _state_specs(layout)
        # Walking the modules on every call would cost more than a small model's whole step.
        self.weights, self._structure = jax.tree.flatten(models)
        self._ready: dict[Call, Any] = {}
        self._saved = ProgramCache(layout, self._structure, self.weights)
        self._steps_on_host = rounds.steps_on_host(layout, models)
        self.token_buckets, self.plain_buckets, self.request_buckets = self._choose_buckets()
        catches_up = Plan.blank(layout).backlog is not None
        most = min(_CATCH_UP_ROWS, layout.max_tokens)
        self.catch_up_buckets = _buckets(_FREE_ROWS, most, lambda _: most) if catches_up else []
        self.admit = self._jit(admit, (self._specs, *[P()] * 4), self._specs, donate_argnums=0)
        self.copy_recurrent = self._jit(
            copy_recurrent, (self._specs, P(), P()), self._specs, donate_argnums=0
        )
        self.guide = self._jit(guide, (self._specs, P(), P()), self._specs, donate_argnums=0)
        self.new_state = self._jit(functools.partial(new_state, layout, models.drafter), (), self._specs)

    @property
    def num_compiled(self) -> int:
        return len(self._ready)

    @property
    def all_calls(self) -> list[Call]:
        widths = {
            "verify": self.token_buckets,
            "plain": self.plain_buckets,
            "catch_up": self.catch_up_buckets,
            "propose": self.request_buckets,
        }
        return [Call(name, width) for name, buckets in widths.items() for width in buckets]

    def calls_for(self, plan: Plan, tokens: int, drafting: int) -> list[Call]:
        """Return a round's calls: a pass over at most `tokens` rows, then drafts for at most `drafting`
        slots.
        """
        if self._layout.policy.automatic and plan.budget is None:
            return [Call("plain", _fitting(self.plain_buckets, tokens))]
        calls = [Call("verify", _fitting(self.token_buckets, tokens))]
        if backlog := 0 if plan.backlog is None else int(plan.backlog.sum()):
            width = _fitting(self.catch_up_buckets, backlog)
            calls += [Call("catch_up", width)] * -(-backlog // width)
        if drafting and self.request_buckets:
            steps = int(plan.max_drafts.max()) if self._steps_on_host else 1
            calls += [Call("propose", _fitting(self.request_buckets, drafting))] * steps
        return calls

    def lone_request(self, prompt: int = 0) -> list[Call]:
        """Return the calls for one request at the default N: while it decodes, or for its prompt's last
        chunk.
        """
        layout, plan = self._layout, Plan.blank(self._layout)
        max_drafts, prompt = layout.default_drafts or layout.max_drafts, min(prompt, layout.max_tokens)
        plan.max_drafts[0] = min(max_drafts, layout.max_drafter_drafts)
        if plan.backlog is not None:
            plan.backlog[0] = prompt
        return self.calls_for(plan, prompt or max_drafts + 1, drafting=int(plan.max_drafts[0] > 0))

    def run(self, call: Call, state: State, words: Any) -> tuple[State, Any]:
        return (self._ready.get(call) or self.compiled(call))(self.weights, state, words)

    def compiled(self, call: Call) -> Any:
        self.compile([call])
        return self._ready[call]

    def compile(
        self,
        calls: Sequence[Call],
        advance: Callable[[int], None] = lambda count: None,
        fall_back: bool = True,
    ) -> None:
        """Load or compile the calls that are not ready yet.

        Tracing holds Python's lock but XLA does not, so they compile side by side. With `fall_back`, a kernel
        that does not compile gives way to its reference.
        """
        ops, cores = self._layout.ops, min(psutil.cpu_count() or 1, _MOST_COMPILERS)

        def finish(call: Call, compile: Callable[[], Any]) -> None:
            self._ready[call] = compile()
            advance(1)

        while missing := [call for call in dict.fromkeys(calls) if call not in self._ready]:
            dropped = set(ops.dropped)  # Another replica may drop the broken kernel first.
            try:
                with ThreadPoolExecutor(cores) as pool:
                    jobs = [pool.submit(finish, call, self._prepare(call)) for call in missing]
                for job in jobs:
                    job.result()
            except Exception:
                for notice in ops.drop_broken_kernels() if fall_back else ():
                    log.warning("%s", notice)
                if ops.dropped == dropped:
                    raise

    def build(self, name: str, width: int) -> Any:
        """Return the jitted function of one call, which has not been lowered yet."""

        def flat(weights: list[jax.Array], state: State, words: jax.Array) -> Any:
            models = jax.tree.unflatten(self._structure, weights)
            plan = _unpack(words, self._blank_plan(name))
            return getattr(rounds, name)(self._layout, width, models, state, plan)

        flat.__name__, specs = name, ([spec_of(array) for array in self.weights], self._specs, P())
        # The state's logits are written and never read, and JAX would not donate an argument that it drops.
        keep = name in ("verify", "plain") and self._layout.keeps_logits(width)
        return self._jit(flat, specs, (self._specs, P()), donate_argnums=1, keep_unused=keep)

    def abstract_arguments(self, name: str) -> tuple[Any, ...]:
        return self.weights, self._abstract_state, self._place(P(), pack(self._blank_plan(name)))

    def working_bytes(self) -> int:
        """Return the memory that each device needs besides weights and caches, as the compiler reports it."""
        largest = list({call.name: call for call in self.all_calls if call.name != "plain"}.values())
        self.compile(largest)
        # The host runs a round ahead, so there are two reports.
        most = max(
            used.temp_size_in_bytes + 2 * (used.output_size_in_bytes - used.alias_size_in_bytes)
            for used in (self._ready[call].memory_analysis() for call in largest)
        )
        state = self._abstract_state
        state = state.with_caches(
            [cache._replace(pages=cast(Any, None), recurrent=None) for cache in state.caches]
        )
        return most + sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state))

    def _prepare(self, call: Call) -> Callable[[], Any]:
        """Load a call's program, or else lower it. Return the step that remains, which yields the program."""
        if program := self._saved.load(call):
            return lambda: program
        return self._saved.lower(call, self.build(*call), *self.abstract_arguments(call.name))

    def _choose_buckets(self) -> tuple[list[int], list[int], list[int]]:
        """Return the buckets for the tokens of `verify`, the tokens of `plain`, and the requests of
        `propose`.
        """
        layout, block = self._layout, self._layout.max_drafts + 1

        def buckets(first: int, last: int, rows_each: int = 1) -> list[int]:
            if layout.ops.skips_padding:
                return _buckets(first, last, lambda _: 8)
            while first * rows_each < 4:  # Attention's smallest tile has room for about as many tokens.
                first *= 2
            return _buckets(first, last, lambda width: 4 if 2 * width * rows_each <= _FREE_ROWS else 2)

        adapts = layout.policy.adaptive and not layout.ops.skips_padding
        rows_each = 1 if layout.policy.stepwise else layout.max_drafter_drafts + 1
        return (
            buckets(1 if adapts else block, layout.max_tokens),
            buckets(1, layout.num_slots) if layout.policy.automatic else [],
            buckets(1, layout.num_slots, rows_each) if layout.max_drafter_drafts else [],
        )

    def _blank_plan(self, name: str) -> Plan:
        return Plan.blank(self._layout, plain=name == "plain")

    @functools.cached_property
    def _abstract_state(self) -> State:
        return jax.tree.map(self._place, self._specs, jax.eval_shape(self.new_state))

    def _place(self, spec: P, tree: Any) -> Any:
        sharding = self._layout.placement.sharding(spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

    def _jit(self, function: Callable[..., Any], in_specs: Any, out_specs: Any, **options: Any) -> Any:
        placement = self._layout.placement
        if placement.sharding(P()) is not None:
            options["out_shardings"] = jax.tree.map(placement.sharding, out_specs)
        per_device = placement.per_device(function, in_specs, out_specs)
        return jax.jit(per_device, compiler_options=self._layout.ops.compiler_options, **options)
