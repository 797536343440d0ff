"""The interface between the round and a drafter.

A round calls `observe` after the target's pass, and then `propose`. These two calls cover every kind:

- A draft model takes single steps, and catches up if its cache is behind the target's.
- EAGLE-3 and MTP pair the target's hidden states, from `Observed.hidden`, with the next token.
- DFlash and DSpark store the context in `observe`, and propose a whole block in one pass.
- Gemma's assistant has no cache of its own, and reads the target's from `Context.cache`.

The lookup needs neither call. Its `DrafterSpec` has a `Lookup`, which the round applies itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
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

if TYPE_CHECKING:
    from specjax.drafters.versions import Versions


class Draft(NamedTuple):
    """The drafts of every slot. In shapes, S counts slots, N drafts, V the vocabulary and T a pass's rows."""

    tokens: Int[Array, "S N"]
    counts: Int[Array, " S"]  # Each slot's number of drafts. Later positions are padding.
    # The distributions that the drafts came from, kept only for rejection sampling. None means certainty.
    probs: Float[Array, "S N V"] | None
    # Each draft's chance of acceptance if those before it are accepted. It is 1 without a confidence head.
    confidence: Float[Array, "S N"]
    grades: Int[Array, "S N"]  # The round sets these; see `decoding.draft_budget`.


class Memory(NamedTuple):
    """What a drafter keeps from round to round."""

    cache: Cache | None  # Its length is the drafter's own, and may lag behind the target's.
    carry: Any  # Arrays with a row for each slot. A row is zeroed when a request takes the slot.


class Context(NamedTuple):
    """The target, its cache and the committed text of every slot, as a drafter sees them.

    The last token of each text is the anchor, which the target has sampled but not yet consumed.
    """

    target: Target
    cache: Cache
    tokens: Int[Array, "S max_len"]
    length: Int[Array, " S"]

    def token_at(self, draft: Draft, slots: Array, positions: Array) -> Array:
        """The tokens at `positions`, in each slot's text followed by its drafts."""
        beyond = positions - self.length[slots]
        return jnp.where(beyond < 0, self.tokens[slots, positions], draft.tokens[slots, beyond.clip(0)])

    def newest(self, draft: Draft, step: Array | int) -> Int[Array, " S"]:
        """The token that draft `step` follows."""
        return self.token_at(draft, jnp.arange(len(self.length)), self.length + step - 1)


class Observed(NamedTuple):
    """A pass of the target, prefill and verify alike. The first `kept` rows of each slot are committed."""

    rows: Ragged
    positions: Int[Array, " T"]
    hidden: Hidden
    kept: Int[Array, " S"]
    follows: Bool[Array, " S"] | bool = True  # False for a slot whose drafter cache skips this pass.


class Candidates(NamedTuple):
    """The C tokens to which each of R rows is limited, in place of logits over the vocabulary."""

    ids: Int[Array, "R C"]
    mass: Float[Array, " R"]  # The chance that the target's token is one of them.
    # Given P tokens that might come just before each row, this returns the candidates' logits after each.
    logits_after: Callable[[Int[Array, "R P"]], Float[Array, "R P C"]]


class Pick(Protocol):
    """The round's sampler for drafts, which it passes to a drafter."""

    def __call__(
        self,
        draft: Draft,
        step: Array | int,
        logits: Array | Candidates,
        rows: Ragged,
        confidence: Array | None = None,
    ) -> Draft:
        """Fill position `step` of the slots in `rows`, using each request's sampling settings and noise.

        `logits` cover this device's share of the target's vocabulary, and `confidence` comes from a
        confidence head. The count of a slot is lowered if further drafts would cost more than they gain. A
        drafter whose drafts do not depend on each other gives a `step` for each row, and so fills whole
        blocks at once. So does a drafter that gives `Candidates`, although each of its drafts depends on the
        one before.
        """


class Stepwise:
    """A mixin for a drafter that runs once for each draft. On a GPU the host launches each `step`."""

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
        """Run one pass over at most `width` positions that the drafter's cache still lacks."""


class Lookup(NamedTuple):
    """The rule for drafting by lookup, which copies what followed an earlier match of the text's ending."""

    shortest: int  # The sizes of the endings to match, in tokens.
    longest: int
    corpus_tokens: int = 0  # These two limit the store of earlier replies, which is searched too.
    corpus_replies: int = 0


class Setup(NamedTuple):
    """What a drafter is built from."""

    config: SpeculativeConfig
    engine: EngineConfig
    target: Target  # It has no weights yet. A drafter borrows them through `Context`, and never holds them.
    files: Checkpoint  # The target's checkpoint.
    target_scope: Scope
    placement: Placement

    @property
    def ops(self) -> Backend:
        return self.target_scope.ops

    def open(self, name: str) -> Checkpoint:
        """Open the drafter's checkpoint at the revision that the settings give."""
        return Checkpoint.open(name, self.config.revision, self.files.dummy).with_rope_of(self.files)

    def precision(self, stored_dtype: str, checkpoint: Checkpoint) -> Precision:
        """The drafter's dtype and quantisation. `stored_dtype` applies if the engine's dtype is "auto"."""
        dtype = stored_dtype if self.engine.dtype == "auto" else self.engine.dtype
        return Precision(dtype, self._inherited("quantization"), checkpoint.packing)

    def scope(self, precision: Precision, sizes: list[int]) -> Scope:
        """The scope in which to build the drafter. `sizes` are the numbers of devices that it can span.

        A drafter that is not split runs whole on each device, without exchanges between them.
        """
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
        """The drafter's own value of a setting if the user gave one, and otherwise the target's."""
        return getattr(self.config if setting in self.config.model_fields_set else self.engine, setting)


class Drafter(nnx.Module):
    """What the round needs of a drafter. The defaults describe one that keeps nothing and drafts nothing.

    A drafter holds only its weights. Whatever changes from round to round is in its `Memory`.
    """

    taps: tuple[int, ...] = ()  # The target's hidden states that `observe` needs.
    cache_spec: CacheSpec | None = None
    default_drafts = 4  # The drafter's default N. With automatic N, a full batch has room to verify as many.
    uses_pick = True  # False if the text alone decides the drafts, so that nothing is sampled.

    def new_carry(self, num_slots: int) -> Any:
        """The first value of `Memory.carry`."""
        return None

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        """Take in a pass of the target. Afterwards the cache's length covers committed tokens only."""
        return memory

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        """Fill in up to `draft.counts` tokens for each slot, and lower the counts to the numbers made.

        At most `width` slots have a count above 0.
        """
        return draft._replace(counts=0 * draft.counts), memory


class DrafterSpec(NamedTuple):
    """A drafter that has been checked against its target, before its weights are read."""

    drafter: Drafter
    load: Callable[[], Drafter]
    precision: Precision = Precision("float32", None)
    # Given N, this lists the modules whose weights a round's drafting reads, as often as it reads them.
    reads: Callable[[int], object] = lambda num_drafts: ()
    # The drafts in the trained block. It is None if the drafter drafts one by one and can stop anywhere.
    block_drafts: int | None = None
    catches_up: bool = False  # Whether it can fill its cache later, from the tokens alone.
    lookup: Lookup | None = None
    versions: Versions | None = None  # It is set for a drafter that can be trained further.
