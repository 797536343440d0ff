"""Drafting with a smaller language model of the same vocabulary."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.checkpoint import load_weights
from specjax.drafters.base import (
    Context,
    Draft,
    Drafter,
    DrafterSpec,
    Memory,
    Observed,
    Pick,
    Setup,
    Stepwise,
)
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheSpec
from specjax.layers.ragged import Ragged
from specjax.models import Target, build_model
from specjax_kernels import Backend

_CATCH_UP_ROWS = 128  # In one pass, at least.
_STEP_ROWS = 32  # On a GPU a step has these anyway, so a small batch makes up for a short lag in passing.


class DraftModel(Stepwise, nnx.Module):
    taps: tuple[int, ...] = ()
    default_drafts = 4
    uses_pick = True

    def __init__(self, model: Target, ops: Backend, max_len: int) -> None:
        self.model, self.ops, self.max_len = model, ops, max_len
        self.cache_spec: CacheSpec | None = model.cache_spec._replace(max_len=max_len)

    def new_carry(self, num_slots: int) -> None:
        return None

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        assert memory.cache is not None
        ran, length = seen.rows.counts > 0, memory.cache.length
        # Accepted drafts are in the cache already. The anchor never is: it replaced a draft, or followed all.
        valid = jnp.where(ran, jnp.minimum(length, context.length - 1), length)
        memory = Memory(memory.cache._replace(length=valid), None)
        if not self.ops.branches:
            return memory
        follows, width = ran & seen.follows, max(len(seen.positions), _CATCH_UP_ROWS)
        return jax.lax.while_loop(
            lambda memory: self._missing(memory, context, follows).any(),
            lambda memory: self.catch_up(memory, context, follows, width),
            memory,
        )

    def catch_up(self, memory: Memory, context: Context, follows: Array, width: int) -> Memory:
        assert memory.cache is not None
        rows = Ragged.pack(self._missing(memory, context, follows), width)
        step = CachePass(self.ops, memory.cache, rows)
        self.model(context.tokens[rows.slots, step.positions], step)
        return Memory(step.commit(rows.counts), None)

    def step(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int, index: Array
    ) -> tuple[Draft, Memory]:
        """The first step takes the anchor, and the few tokens before it that the cache lacks."""
        assert memory.cache is not None
        cache, most = memory.cache, 2 if self.ops.branches else max(_STEP_ROWS // width, 2)
        room = jnp.where(cache.length + most >= context.length, self.max_len - context.length, 0)
        draft = draft._replace(counts=draft.counts.clip(0, room.clip(0)))
        outs = Ragged.pack(draft.counts > index, width)
        rows = Ragged.pack(outs.counts * (context.length + index - cache.length), most * width)
        step = CachePass(self.ops, cache, rows, settles=context.length)
        tokens = context.token_at(draft, rows.slots, step.positions)
        final = self.model(tokens, step).final[(rows.starts + rows.counts - 1)[outs.slots]]
        return pick(draft, index, self.model.logits(final, outs.live), outs), Memory(
            step.commit(rows.counts), None
        )

    def _missing(self, memory: Memory, context: Context, follows: Array) -> Array:
        """What the target has consumed beyond it, unless that is one token, which a step takes along."""
        assert memory.cache is not None
        goal = context.cache.length
        lag = goal - memory.cache.length
        return jnp.where(
            follows & (lag > (goal + 1 == context.length)) & (context.length < self.max_len), lag, 0
        )


def prepare(setup: Setup) -> DrafterSpec:
    if setup.config.model is None:
        raise InputError('The draft_model method needs a "model": a smaller one with the same vocabulary.')
    checkpoint = setup.open(setup.config.model)
    precision = setup.precision(checkpoint.dtype, checkpoint)
    sizes = build_model(checkpoint, Scope(setup.ops, precision.dtype)).config.parallel_sizes
    model = build_model(checkpoint, setup.scope(precision, sizes))
    ours, theirs = model.config.vocab_size, setup.target.config.vocab_size
    if ours != theirs:
        raise InputError(
            f"The drafter {checkpoint.name} has vocab_size {ours}, but the target has {theirs}. "
            'Choose a drafter from the same family, or "method": "ngram".'
        )
    max_len = min(model.cache_spec.max_len, setup.config.max_model_len or model.cache_spec.max_len)
    drafter = DraftModel(model, setup.ops, max_len)

    def load() -> Drafter:
        tensors = checkpoint.tensors_for(model)
        return load_weights(
            drafter, checkpoint.name, tensors, setup.ops, precision, model.spare_tensors, setup.placement
        )

    return DrafterSpec(
        drafter, load, precision, lambda num_drafts: [model.read_each_pass] * num_drafts, catches_up=True
    )
