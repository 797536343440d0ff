"""The protocol between the round and a drafting method.

A round calls `observe` after the target's pass, then `propose`. Between them they cover every kind:

- one with its own model feeds it the new tokens, then loops over single steps;
- one that pairs the target's states with the next token (EAGLE-3, MTP) reads `Observed.hidden`;
- a block drafter (DFlash, DSpark) stores context in `observe` and proposes in one pass;
- one that shares the target's cache (Gemma's assistant) reads `Context.cache` and has none;
- a lookup searches `Context.tokens` and remembers nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array
from jaxtyping import Float, Int

from specjax.checkpoint import Checkpoint, Precision
from specjax.config import SpeculativeConfig
from specjax.layers.cache import CacheSpec, PagedCache
from specjax.layers.ragged import Ragged
from specjax.models import Hidden, Target
from specjax_kernels import Backend


class Draft(NamedTuple):
    tokens: Int[Array, "S N"]
    counts: Int[Array, " S"]  # Positions from here on are padding.
    probs: Float[Array, "S N V"] | None  # Kept only for rejection sampling; None stands for certainty.
    confidence: Float[Array, "S N"]  # Of each token, if those before it stand. 1 without a head for it.


class Memory(NamedTuple):
    """What a drafter keeps from round to round."""

    cache: PagedCache | None  # Its length is the drafter's own, and may lag behind the target's.
    carry: Any  # Arrays with a row for each slot, which is zeroed when a request takes the slot.


class Context(NamedTuple):
    """The committed state. The last token of each slot is its anchor: sampled, but not yet consumed."""

    target: Target
    cache: PagedCache
    tokens: Int[Array, "S max_len"]
    length: Int[Array, " S"]


class Observed(NamedTuple):
    """A pass of the target, prefill and verify alike. Of each slot's rows, the first `kept` stand."""

    rows: Ragged
    positions: Int[Array, " T"]
    hidden: Hidden
    kept: Int[Array, " S"]


# pick(draft, step, logits, rows) fills position `step` of the slots in `rows`, from logits over the
# target's vocabulary. It applies each request's sampling settings and noise.
Pick = Callable[[Draft, Array | int, Array, Ragged], Draft]


class Setup(NamedTuple):
    """What a drafter is built from."""

    config: SpeculativeConfig
    target: Target  # Not loaded yet. A drafter borrows weights through `Context`, and never holds them.
    files: Checkpoint  # The target's.
    ops: Backend
    dtype: str  # As the user gave it, so perhaps "auto".
    quantization: str | None

    def precision(self, stored_dtype: str) -> Precision:
        return Precision(stored_dtype if self.dtype == "auto" else self.dtype, self.quantization)


class Drafter(Protocol):
    """A pytree whose leaves are its weights."""

    taps: tuple[int, ...]  # The target's hidden states that `observe` needs.
    cache_spec: CacheSpec | None
    default_depth: int  # N, when the user leaves it out.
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


class Blueprint(NamedTuple):
    """A drafter that has been checked against its target, before its weights are read."""

    drafter: Drafter
    weight_bytes: int
    load: Callable[[], Drafter]
