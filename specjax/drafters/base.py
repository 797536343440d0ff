"""The protocol between the round and a drafting method.

A round calls `observe` after the target's pass, then `propose`. Between them they cover every kind:

- one with its own model takes single steps, and catches up if it is behind;
- one that pairs the target's states with the next token (EAGLE-3, MTP) reads `Observed.hidden`;
- a block drafter (DFlash, DSpark) stores context in `observe` and proposes in one pass;
- one that shares the target's cache (Gemma's assistant) reads `Context.cache` and has none.

A lookup needs neither: its `DrafterSpec` has a `Lookup`, which the round applies itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from specjax.checkpoint import Checkpoint, Precision
from specjax.config import EngineConfig, SpeculativeConfig
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.cache import Cache
from specjax.layers.cache_spec import CacheSpec
from specjax.layers.ragged import Ragged
from specjax.models import Hidden, Target
from specjax_kernels import Backend, Placement, Split


class Draft(NamedTuple):
    tokens: Int[Array, "S N"]
    counts: Int[Array, " S"]  # Positions from here on are padding.
    probs: Float[Array, "S N V"] | None  # Kept only for rejection sampling; None stands for certainty.
    confidence: Float[Array, "S N"]  # Of each token, if those before it stand. 1 without a head for it.
    grades: Int[Array, "S N"]  # See `decoding.draft_budget`. They are the round's to set.


class Memory(NamedTuple):
    """What a drafter keeps from round to round."""

    cache: Cache | None  # Its length is the drafter's own, and may lag behind the target's.
    carry: Any  # Arrays with a row for each slot, which is zeroed when a request takes the slot.


class Context(NamedTuple):
    """The committed state. The last token of each slot is its anchor: sampled, but not yet consumed."""

    target: Target
    cache: Cache
    tokens: Int[Array, "S max_len"]
    length: Int[Array, " S"]

    def token_at(self, draft: Draft, slots: Array, positions: Array) -> Array:
        """In the text with its drafts after it."""
        beyond = positions - self.length[slots]
        return jnp.where(beyond < 0, self.tokens[slots, positions], draft.tokens[slots, beyond.clip(0)])

    def newest(self, draft: Draft, step: Array | int) -> Int[Array, " S"]:
        """The token that draft `step` follows."""
        return self.token_at(draft, jnp.arange(len(self.length)), self.length + step - 1)


class Observed(NamedTuple):
    """A pass of the target, prefill and verify alike. Of each slot's rows, the first `kept` stand."""

    rows: Ragged
    positions: Int[Array, " T"]
    hidden: Hidden
    kept: Int[Array, " S"]
    follows: Bool[Array, " S"] | bool = True  # Where this is False, the drafter leaves its cache behind.


class Pick(Protocol):
    def __call__(
        self, draft: Draft, step: Array | int, logits: Array, rows: Ragged, confidence: Array | None = None
    ) -> Draft:
        """Fill position `step` of the slots in `rows`, by each request's sampling settings and noise.

        `logits` are over this device's run of the target's vocabulary, and `confidence` is a head's. It
        lowers the count of a slot for which further drafts would not pay. A drafter whose drafts do not
        depend on each other gives a `step` for each row, and so fills whole blocks at once.
        """


class Stepwise:
    """For a drafter that runs once for each draft. On a GPU the host launches each `step`."""

    def step(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int, index: Array
    ) -> tuple[Draft, Memory]:
        """Make draft `index` for the slots whose count exceeds it, and lower counts that cannot be met."""
        raise NotImplementedError

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        def extend(index: Array, draft: Draft, memory: Memory) -> tuple[Draft, Memory]:
            return self.step(memory, context, draft, pick, width, index)

        return each_step(extend, draft, memory)


def each_step(extend: Callable[[Array, Draft, Any], tuple[Draft, Any]], draft: Draft, carry: Any) -> Any:
    """Repeat `draft, carry = extend(step, draft, carry)` while a slot wants another draft."""
    start: Any = (0, draft, carry)
    return jax.lax.while_loop(
        lambda loop: loop[0] < loop[1].counts.max(), lambda loop: (loop[0] + 1, *extend(*loop)), start
    )[1:]


class CatchesUp(Protocol):
    """A drafter that can fill its cache from the tokens alone. On a GPU the host launches each pass."""

    def catch_up(self, memory: Memory, context: Context, follows: Bool[Array, " S"], width: int) -> Memory:
        """One pass, over at most `width` of the positions that the target has consumed and it has not."""


class Lookup(NamedTuple):
    shortest: int
    longest: int
    corpus_tokens: int = 0  # Of earlier replies, which are searched too.
    corpus_replies: int = 0


class Setup(NamedTuple):
    """What a drafter is built from."""

    config: SpeculativeConfig
    engine: EngineConfig
    target: Target  # Not loaded yet. A drafter borrows weights through `Context`, and never holds them.
    files: Checkpoint  # The target's.
    target_scope: Scope
    placement: Placement

    @property
    def ops(self) -> Backend:
        return self.target_scope.ops

    def open(self, name: str) -> Checkpoint:
        return Checkpoint.open(name, self.config.revision, self.files.dummy)

    def precision(self, stored_dtype: str, checkpoint: Checkpoint) -> Precision:
        dtype = stored_dtype if self.engine.dtype == "auto" else self.engine.dtype
        return Precision(dtype, self._inherited("quantization"), checkpoint.packing)

    def scope(self, precision: Precision, sizes: list[int]) -> Scope:
        """`sizes` divide the drafter. One that is not split runs whole on each device, without exchanges."""
        asked, devices = self.config.draft_tensor_parallel_size, self.placement.split.count
        possible = [size for size in sorted({1, devices}) if size in sizes]
        if asked is not None and asked not in possible:
            raise InputError(
                f"draft_tensor_parallel_size={asked} does not work: it must be 1 or the target's size, and "
                f"divide the drafter's heads. Sizes that do: {', '.join(map(str, possible))}."
            )
        split, cache = Split(asked or possible[-1]), self._inherited("kv_cache_dtype")
        return replace(self.target_scope, dtype=precision.dtype, kv_cache_dtype=cache, split=split)

    def _inherited(self, setting: str) -> Any:
        return getattr(self.config if setting in self.config.model_fields_set else self.engine, setting)


class Drafter(Protocol):
    """A pytree whose leaves are its weights."""

    taps: tuple[int, ...]  # The target's hidden states that `observe` needs.
    cache_spec: CacheSpec | None
    default_drafts: int  # A fair N. With automatic N, a full batch has room to verify as many.
    uses_pick: bool  # False if its drafts are certain, given the text.

    def new_carry(self, num_slots: int) -> Any: ...

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        """Take in a pass. Afterwards the cache's length covers committed tokens only."""

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        """Fill in up to `draft.counts` tokens, and lower the counts to those made.

        At most `width` slots have a count above 0.
        """


class DrafterSpec(NamedTuple):
    """A drafter that has been checked against its target, before its weights are read."""

    drafter: Drafter
    load: Callable[[], Drafter]
    precision: Precision = Precision("float32", None)
    reads: Callable[[int], object] = (
        lambda num_drafts: ()
    )  # The modules that N drafts read whole, with repeats.
    block_drafts: int | None = (
        None  # The drafts in its block. None if it drafts one by one, and can stop anywhere.
    )
    catches_up: bool = False  # Whether it can fill its cache later, from the tokens alone.
    lookup: Lookup | None = None
