"""Drafting with a smaller language model of the same vocabulary."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.checkpoint import load_weights
from specjax.drafters.base import Blueprint, Context, Draft, Drafter, Memory, Observed, Pick, Setup, each_step
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.cache import Cache, CachePass
from specjax.layers.cache_spec import CacheSpec
from specjax.layers.ragged import Ragged
from specjax.models import Target, build_model
from specjax_kernels import Backend

_CATCH_UP_ROWS = 128  # In one pass, at least.


class DraftModel(nnx.Module):
    taps: tuple[int, ...] = ()
    default_depth = 4
    uses_pick = True

    def __init__(self, model: Target, ops: Backend, max_len: int) -> None:
        self.model, self.ops, self.max_len = model, ops, max_len
        self.cache_spec: CacheSpec | None = model.cache_spec._replace(max_len=max_len)

    def new_carry(self, num_slots: int) -> None:
        return None

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        """Consume what the target has, unless that is one token, which the first draft step takes along."""
        assert memory.cache is not None
        ran, goal = seen.rows.counts > 0, context.cache.length
        # Accepted drafts are in the cache already. The anchor never is: it replaced a draft, or followed all.
        valid = jnp.where(ran, jnp.minimum(memory.cache.length, context.length - 1), memory.cache.length)
        behind = goal - valid > (goal + 1 == context.length)
        follows = ran & behind & seen.follows & (context.length < self.max_len)

        def missing(cache: Cache) -> Array:
            return jnp.where(follows, goal - cache.length, 0)

        def consume(cache: Cache) -> Cache:
            rows = Ragged.pack(missing(cache), max(len(seen.positions), _CATCH_UP_ROWS))
            step = CachePass(self.ops, cache, rows)
            self.model(context.tokens[rows.slots, step.positions], step)
            return step.commit(rows.counts)

        start = memory.cache._replace(length=valid)
        return Memory(jax.lax.while_loop(lambda cache: missing(cache).any(), consume, start), None)

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        assert memory.cache is not None
        room = jnp.where(memory.cache.length + 2 >= context.length, self.max_len - context.length, 0)

        def extend(index: Array, draft: Draft, cache: Cache) -> tuple[Draft, Cache]:
            outs = Ragged.pack(draft.counts > index, width)
            rows = Ragged.pack(outs.counts * (context.length + index - cache.length), 2 * width)
            step = CachePass(self.ops, cache, rows, settles=context.length)
            tokens = context.token_at(draft, rows.slots, step.positions)
            final = self.model(tokens, step).final[(rows.starts + rows.counts - 1)[outs.slots]]
            return pick(draft, index, self.model.logits(final, outs.live), outs), step.commit(rows.counts)

        draft, cache = each_step(
            extend, draft._replace(counts=draft.counts.clip(0, room.clip(0))), memory.cache
        )
        return draft, Memory(cache, None)


def prepare(setup: Setup) -> Blueprint:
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

    return Blueprint(drafter, load, precision, lambda depth: [model.read_each_pass] * depth, catches_up=True)
