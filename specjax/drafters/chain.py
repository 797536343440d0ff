"""The drafting loop that EAGLE-3 and MTP share.

Row i pairs the target's state at position i with token i + 1. Past the anchor the target has no states, so
each step takes the drafter's own output from the step before.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from specjax.drafters.base import Context, Draft, Memory, Observed, Pick, Stepwise
from specjax.drafters.tapped import Guess, Tapped
from specjax.layers.attention import Pass
from specjax.layers.cache import CachePass
from specjax.layers.dense import BlockPass, TextPass, Texts
from specjax.layers.ragged import Ragged
from specjax.models import Tables
from specjax_kernels import Chosen


class Carry(NamedTuple):
    """What a step hands to the next, with a row for each slot."""

    state: Array  # First the state of the row with the anchor, and then each step's output.
    chosen: Chosen | None  # The positions that an indexer chose in the first step, if later steps keep them.


class Chain(Stepwise, Tapped):
    """A drafter whose steps feed on their own output."""

    lookahead = 1
    kept_positions = 0  # The number of positions in `Carry.chosen`.

    def fuse(self, features: Array, live: Array) -> Array:
        """Turn a row's taps into the state that the row takes as input."""
        return features

    def forward(
        self, tables: Tables, tokens: Array, state: Array, step: Pass, as_context: bool = False
    ) -> Array:
        """Run the layers. With `as_context`, only the keys and values that they store matter."""
        raise NotImplementedError

    def predict(self, tables: Tables, x: Array, live: Array) -> tuple[Array, Array]:
        """The logits, and the state that stands in for the target's at the next step."""
        raise NotImplementedError

    def new_carry(self, num_slots: int) -> Carry:
        state = jnp.zeros((num_slots, self.config.body.hidden_size), self.dtype)
        chosen = Chosen(
            jnp.zeros((num_slots, self.kept_positions), jnp.int32), jnp.zeros(num_slots, jnp.int32)
        )
        return Carry(state, chosen if self.kept_positions else None)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        """Store the keys and values of the committed rows, which costs far less than a full pass.

        The rows that `propose` wrote came from the drafter's own states, so the rows of accepted drafts are
        written again too.
        """
        step, features, following = self.kept_rows(memory, context, seen)
        rows, states = step.rows, self.fuse(features, step.live)
        self.forward(context.target.tables, following, states, step, as_context=True)
        last = rows.last_of(states, rows.counts, memory.carry.state)
        return Memory(step.commit(rows.counts), memory.carry._replace(state=last))

    def step(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int, index: Array
    ) -> tuple[Draft, Memory]:
        """Make one draft. The first step runs the last committed row again, this time in full.

        No step commits its row, so the cache's length stays as it was.
        """
        assert memory.cache is not None
        tables, length = context.target.tables, memory.cache.length
        draft = self.within_context(context, draft)
        rows = Ragged.pack(draft.counts > index, width)
        step = CachePass(self.ops, memory.cache._replace(length=length - 1 + index), rows)
        state, chosen = jax.tree.map(lambda each: each[rows.slots], memory.carry)
        step.chosen = chosen and chosen._replace(counts=chosen.counts * (index > 0))
        x = self.forward(tables, context.newest(draft, index)[rows.slots], state, step)
        logits, state = self.predict(tables, x, rows.live)
        new = Carry(state, chosen and step.chosen)
        carry = jax.tree.map(lambda each, own: each.at[rows.owners].set(own, mode="drop"), memory.carry, new)
        memory = Memory(step.commit(rows.counts)._replace(length=length), carry)
        return pick(draft, index, self.widen(logits, rows), rows), memory

    def unroll(self, tables: Tables, texts: Texts, num_drafts: int) -> list[Guess]:
        """EAGLE-3's training-time test: each step takes the true token, but the previous step's state."""
        text = TextPass(texts.positions)
        fused = self.fuse(texts.features.astype(self.dtype), text.live)
        self.forward(tables, jnp.roll(texts.tokens, -1), fused, text, as_context=True)
        blocks, state, guesses = BlockPass(text, texts.anchors - 1), fused[texts.anchors - 1], []
        for index in range(num_drafts):
            x = self.forward(tables, texts.tokens[texts.anchors + index], state, blocks.advance(1))
            logits, state = self.predict(tables, x, blocks.live)
            guesses.append(Guess(logits))
        return guesses
