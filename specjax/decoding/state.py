"""The state that lives on the device from round to round, its sizes, and the calls by which the host edits
it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from specjax.decoding.budget import UNGRADED
from specjax.drafters import Draft, Drafter, Lookup, Memory
from specjax.layers.cache import Cache
from specjax.layers.cache_spec import CacheSpec, Group, pages_for
from specjax_kernels import WHOLE, Backend, Filters, Placement, Split

# `Requests.marks` has a bit for a stop id and one for a token of the prompt. The bits above those count how
# often the token has been generated.
STOPS, IN_PROMPT, GENERATED = 1, 2, 4
# The bias of a banned token. It is finite, so that a mask can still force the token, and so that a drafter
# whose small vocabulary has only banned tokens still has a distribution.
BANNED = -1e30

# The pools of windows and of whole contexts are sized to run out together for requests of this length.
_TYPICAL_LENGTH = 4096


class PoolSpec(NamedTuple):
    """The size of a pool of pages. Each group of like layers in each cache has one."""

    cache: int
    group: Group
    pages: int
    page_bytes: int  # The size of a page on one device.
    max_len: int


class DraftPolicy(NamedTuple):
    """How an engine makes drafts and accepts them. The defaults suit an engine without a drafter."""

    draft_method: Literal["coupled", "greedy", "probabilistic"] = "coupled"
    rejection_method: Literal["standard", "block", "synthetic"] = "standard"
    synthetic_rates: tuple[float, ...] | None = None
    automatic: bool = False  # Whether the engine chooses how many tokens to draft.
    adaptive: bool = False  # Whether the engine chooses how many of the drafts to verify.
    stepwise: bool = True  # Whether the drafter makes its drafts one by one, and not as a block.
    lookup: Lookup | None = None  # The rule by which drafts are also copied from earlier text.
    lags: bool = False  # Whether the drafter's cache may fall behind the target's while it does not draft.
    catches_up: bool = False  # Whether it fills that gap later. Otherwise it goes on without that text.


@dataclass(frozen=True)
class Layout:
    """The sizes that are compiled into an engine's round, with the backend and the policy that it runs."""

    ops: Backend
    placement: Placement
    caches: tuple[CacheSpec, ...]  # The target's, then the drafter's if it has one.
    num_pages: int  # The size of each pool whose layers keep whole contexts.
    num_slots: int
    max_tokens: int  # The most rows in one pass.
    vocab_size: int
    max_drafts: int = 0  # N, or the most that it can be.
    num_snapshots: int = 0  # The copies of recurrent state that the prefix cache can keep.
    default_drafts: int | None = None  # With automatic N: the drafts that all slots can verify at once.
    block_drafts: int | None = None  # The most that the drafter can make. A lookup may go further.
    policy: DraftPolicy = field(default_factory=DraftPolicy)
    captured_taps: tuple[int, ...] = ()  # The target's states that each round reports, for learning.

    @property
    def max_drafter_drafts(self) -> int:
        """The most drafts that the drafter itself makes in a round."""
        return self.max_drafts if self.block_drafts is None else min(self.block_drafts, self.max_drafts)

    @property
    def excerpt_size(self) -> int:
        """The tokens in an excerpt of an earlier reply: a match, the block in flight, and the next drafts."""
        lookup = self.policy.lookup
        return lookup.longest + 2 * self.max_drafts + 1 if lookup and lookup.corpus_tokens else 0

    @property
    def max_len(self) -> int:
        return self.caches[0].max_len

    @functools.cached_property
    def pools(self) -> list[PoolSpec]:
        return [
            PoolSpec(index, group, self._pages_in(spec, group), spec.page_bytes(group), spec.max_len)
            for index, spec in enumerate(self.caches)
            for group in spec.groups
        ]

    def _pages_in(self, spec: CacheSpec, group: Group) -> int:
        """Return the size of a group's pool. A sliding window needs fewer pages than a whole context."""
        pages, least = self.num_pages, pages_for(self.max_len)
        # If every layer has a window, no other pool needs the memory.
        if group.window and not all(other.window for cache in self.caches for other in cache.groups):
            decoding = pages_for(group.window + 2 * (self.max_drafts + 1)) + 1
            least = decoding + pages_for(self.max_tokens)
            share = decoding / pages_for(min(self.max_len, _TYPICAL_LENGTH))
            pages = min(pages, max(least, min(int(pages * share), least + 2 * self.num_slots * decoding)))
        usable = pages
        # This runs twice, because a count that suits the second array may no longer suit the first.
        for shape in 2 * group.shapes(1):
            usable = self.ops.usable_pages(usable, math.prod(shape), spec.dtype.itemsize)
        return usable if usable >= min(pages, least) else pages

    @property
    def pool_bytes(self) -> int:
        return sum((pool.pages + 1) * pool.page_bytes for pool in self.pools)

    @property
    def state_bytes(self) -> int:
        """The memory that the recurrent layers' state takes."""
        each = sum(spec.state_bytes(self.max_drafts) for spec in self.caches)
        return (self.num_slots + self.num_snapshots) * each

    @property
    def lookahead(self) -> int:
        """How many tokens after a page's end its content depends on, in any cache."""
        return max(spec.lookahead for spec in self.caches)

    @property
    def sampling_split(self) -> Split:
        """How logits are split over devices. Rejection sampling needs whole distributions on each."""
        return WHOLE if self.policy.draft_method == "probabilistic" else self.placement.split

    def for_sampling(self, logits: Array) -> Array:
        """Return a device's logits, split as `sampling_split` says."""
        split = self.placement.split
        if split == self.sampling_split:
            return split.hide_padding(logits, self.vocab_size)
        return split.gather(logits)[:, : self.vocab_size]

    @property
    def max_logit_rows(self) -> int:
        """The most rows of logits in a pass: a block for every slot, and enough to score prompts quickly."""
        return min(self.max_tokens, max(self.num_slots * ((self.default_drafts or self.max_drafts) + 1), 64))

    def keeps_logits(self, width: int) -> bool:
        """Return whether a pass of `width` rows writes its logits into the state's memory.

        On a CPU, XLA allocates a call's working memory anew each time, and glibc reuses no block above 32 MB.
        With the logits in that block, most passes would take a page fault for every 4 KB that they touch.
        """
        is_wide = width > 64 or width >= self.max_logit_rows
        return is_wide and self.ops.skips_padding and self.placement.split.count == 1

    @property
    def pages_per_round(self) -> int:
        """The most pages that a round adds to one pool's tables.

        A window gets a prompt's pages chunk by chunk, and the pages of one chunk may have had to wait a
        round.
        """
        slides = any(pool.group.window for pool in self.pools)
        for_prompts = 2 * (pages_for(self.max_tokens) + self.num_slots) if slides else 0
        return self.num_slots * pages_for(self.max_drafts + 1) + for_prompts


class Penalties(NamedTuple):
    repetition: Float[Array, " S"]
    frequency: Float[Array, " S"]
    presence: Float[Array, " S"]


class Requests(NamedTuple):
    """The running requests, with a row for each slot. Settings are arrays, so none causes a compilation."""

    tokens: Int[Array, "S max_len"]  # The prompt, then the output.
    length: Int[Array, " S"]
    min_length: Int[Array, " S"]  # Stop ids are masked below this length.
    max_length: Int[Array, " S"]
    running: Bool[Array, " S"]
    keys: UInt32[Array, "S 2"]
    filters: Filters
    penalties: Penalties
    marks: Int[Array, "S V"]
    bias: Float[Array, "S V"]
    adjusts: Bool[Array, " S"]  # Whether the request has a logit bias or a penalty.
    guided: Bool[Array, " S"]  # Whether the host sends the request a mask for each row.
    scores_output: Bool[Array, " S"]
    scores_prompt: Bool[Array, " S"]


class State(NamedTuple):
    """Everything on the device that a round changes. Each call takes it, donated, and returns the new one."""

    requests: Requests
    cache: Cache
    memory: Memory
    draft: Draft  # The drafts that the next pass verifies.
    wanted: Int[Array, " S"]  # How many tokens the drafter is to propose next.
    draft_step: Int[Array, ""]  # The calls of `propose` since the last pass.
    allowed: UInt32[Array, "S N+1 V/32"]  # For each row of a block, a bit for each token a grammar allows.
    # The memory of a wide pass's logits, raw and adjusted. See `Layout.keeps_logits`.
    logits: tuple[Float[Array, "max_logit_rows V"], ...] = ()

    @property
    def caches(self) -> list[Cache]:
        return [self.cache] if self.memory.cache is None else [self.cache, self.memory.cache]

    def with_caches(self, caches: list[Cache]) -> State:
        return self._replace(cache=caches[0], memory=self.memory._replace(cache=[*caches, None][1]))

    def with_tables(self, change: Callable[[Array, Any], Array], orders: Iterable[Any]) -> State:
        """Apply `change` to each pool's page table, together with that pool's entry in `orders`."""
        remaining = iter(orders)
        return self.with_caches(
            [
                cache._replace(tables=tuple(change(table, next(remaining)) for table in cache.tables))
                for cache in self.caches
            ]
        )


def new_state(layout: Layout, drafter: Drafter | None) -> State:
    """Return the state of an engine that has no requests."""
    slots, vocab = layout.num_slots, layout.vocab_size

    def zeros(dtype: Any, *shape: int) -> Array:
        return jnp.zeros((slots, *shape), dtype)

    count, real, flag = zeros(jnp.int32), zeros(jnp.float32), zeros(bool)
    requests = Requests(
        tokens=zeros(jnp.int32, layout.max_len),
        length=count,
        min_length=count,
        max_length=count,
        running=flag,
        keys=zeros(jnp.uint32, 2),
        filters=Filters(real, count, real, real),
        penalties=Penalties(real, real, real),
        marks=zeros(jnp.int32, vocab),
        bias=zeros(jnp.float32, vocab),
        adjusts=flag,
        guided=flag,
        scores_output=flag,
        scores_prompt=flag,
    )
    keeps_probs = drafter is not None and drafter.uses_pick and layout.policy.draft_method == "probabilistic"
    probs = zeros(jnp.float32, layout.max_drafter_drafts, vocab) if keeps_probs else None
    caches = [
        Cache.empty(
            layout.ops,
            spec,
            slots,
            [pool.pages for pool in layout.pools if pool.cache == index],
            layout.max_drafts,
            layout.num_snapshots,
        )
        for index, spec in enumerate(layout.caches)
    ]
    memory = Memory(None, None if drafter is None else drafter.new_carry(slots))
    # Without a drafter there is still one column, since XLA cannot index an empty axis.
    columns = max(layout.max_drafts, 1)
    tokens = zeros(jnp.int32, columns)
    draft = Draft(tokens, count, probs, zeros(jnp.float32, columns) + 1, tokens + UNGRADED)
    allowed = zeros(jnp.uint32, layout.max_drafts + 1, -(-vocab // 32))
    kept = layout.keeps_logits(layout.max_tokens)
    logits = layout.ops.new_scratch((layout.max_logit_rows, vocab)) if kept else ()
    return State(requests, caches[0], memory, draft, count, jnp.int32(0), allowed, logits).with_caches(caches)


def admit(state: State, slot: Array, request: Requests, tables: list[Array], cached: Array) -> State:
    """Put one request into `slot`. `cached` has the number of positions that each cache holds already."""
    state = state.with_tables(lambda table, row: table.at[slot].set(row), tables)
    caches = [
        cache._replace(length=cache.length.at[slot].set(held), settled=cache.settled.at[slot].set(held))
        for cache, held in zip(state.caches, cached, strict=True)
    ]
    return state._replace(
        requests=jax.tree.map(lambda rows, row: rows.at[slot].set(row), state.requests, request),
        memory=state.memory._replace(
            carry=jax.tree.map(lambda rows: rows.at[slot].set(0), state.memory.carry)
        ),
        draft=state.draft._replace(
            counts=state.draft.counts.at[slot].set(0), grades=state.draft.grades.at[slot].set(UNGRADED)
        ),
    ).with_caches(caches)


class Guidance(NamedTuple):
    """A slot's next block as its grammar or other rules have edited it, with a mask for each row."""

    tokens: Int[Array, " N"]
    grades: Int[Array, " N"]
    size: Int[Array, ""]
    intact: Int[Array, ""]  # The leading drafts that are still the drafter's.
    allowed: UInt32[Array, "N+1 V/32"]
    active: Bool[Array, ""]  # Whether the masks apply. If not, the host sends none for later blocks.

    @classmethod
    def blank(cls, layout: Layout) -> Guidance:
        """Return an empty block of NumPy arrays, for the host to fill in."""
        columns, words = max(layout.max_drafts, 1), -(-layout.vocab_size // 32)
        tokens, grades = np.zeros(columns, np.int32), np.full(columns, UNGRADED, np.int32)
        allowed = np.zeros((layout.max_drafts + 1, words), np.uint32)
        return cast(Any, cls)(tokens, grades, np.int32(0), np.int32(0), allowed, np.False_)


def guide(state: State, slot: Array, block: Guidance) -> State:
    """Replace a slot's drafts by a block that the host has edited."""
    draft, memory = state.draft, state.memory
    if (cache := memory.cache) is not None:  # The drafter has to forget the drafts that were replaced.
        length = cache.length.at[slot].min(state.requests.length[slot] + block.intact)
        memory = memory._replace(cache=cache._replace(length=length))
    draft = draft._replace(
        tokens=draft.tokens.at[slot].set(block.tokens),
        counts=draft.counts.at[slot].set(block.size),
        grades=draft.grades.at[slot].set(block.grades),
    )
    requests = state.requests._replace(guided=state.requests.guided.at[slot].set(block.active))
    allowed = state.allowed.at[slot].set(block.allowed)
    return state._replace(requests=requests, memory=memory, draft=draft, allowed=allowed)


def copy_recurrent(state: State, source: Array, destination: Array) -> State:
    """Copy a row of recurrent state, from a slot to a snapshot or back."""

    def copy(rows: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(rows, rows[:, source], destination, axis=1)

    return state.with_caches(
        [cache._replace(recurrent=jax.tree.map(copy, cache.recurrent)) for cache in state.caches]
    )
