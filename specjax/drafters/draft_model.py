"""Drafting with a smaller language model of the same vocabulary."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.checkpoint import load_weights
from specjax.drafters.base import Blueprint, Context, Draft, Drafter, Memory, Observed, Pick, Setup
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.cache import Cache, CachePass
from specjax.layers.cache_spec import CacheSpec
from specjax.layers.ragged import Ragged
from specjax.models import Target, build_model
from specjax_kernels import Backend


class DraftModel(nnx.Module):
    """Its carry is the hidden state of the last token that it consumed."""

    taps: tuple[int, ...] = ()
    default_depth = 4
    uses_pick = True

    def __init__(self, model: Target, ops: Backend, max_len: int) -> None:
        self.model, self.ops, self.max_len = model, ops, max_len
        self.cache_spec: CacheSpec | None = model.cache_spec._replace(max_len=max_len)

    def new_carry(self, num_slots: int) -> Array:
        return jnp.zeros((num_slots, self.model.config.hidden_size), self.model.activation_dtype)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        """Consume what the target has, and the anchor. This pass is also the first step of the next draft."""
        assert memory.cache is not None
        ran = seen.rows.counts > 0
        # Accepted drafts are in the cache already. The anchor never is: it replaced a draft, or followed all.
        valid = jnp.where(ran, jnp.minimum(memory.cache.length, context.length - 1), memory.cache.length)
        goal = jnp.where(context.cache.length + 1 == context.length, context.length, context.cache.length)
        tokens, slots = len(seen.positions), len(ran)
        wanted = jnp.where(ran & (context.length < self.max_len), jnp.maximum(goal - valid, 0), 0)
        rows = Ragged.pack(wanted, tokens + min(tokens, slots))
        step = CachePass(self.ops, memory.cache._replace(length=valid), rows)
        final = self.model(context.tokens[rows.slots, step.positions], step).final
        last = final[rows.starts + rows.counts - 1]
        return Memory(step.commit(rows.counts), jnp.where((rows.counts > 0)[:, None], last, memory.carry))

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        assert memory.cache is not None
        room = jnp.where(memory.cache.length == context.length, self.max_len - context.length, 0)
        draft = draft._replace(counts=jnp.minimum(draft.counts, room))
        rows = Ragged.pack(draft.counts > 0, width)
        draft = pick(draft, 0, self.model.logits(memory.carry[rows.slots], rows.live), rows)

        def extend(index: Array, state: tuple[Draft, Cache]) -> tuple[Draft, Cache]:
            draft, cache = state
            rows = Ragged.pack(draft.counts > index, width)
            step = CachePass(self.ops, cache, rows, settles=cache.settled)
            final = self.model(draft.tokens[rows.slots, index - 1], step).final
            return pick(draft, index, self.model.logits(final, rows.live), rows), step.commit(rows.counts)

        draft, cache = jax.lax.fori_loop(1, draft.tokens.shape[1], extend, (draft, memory.cache))
        return draft, memory._replace(cache=cache)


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

    return Blueprint(drafter, load, precision, lambda depth: [model.read_each_pass] * depth)
