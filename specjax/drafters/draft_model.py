"""Drafting with a smaller language model that has the target's tokenizer."""

from __future__ import annotations

import logging
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from specjax.checkpoint import load_weights
from specjax.checkpoint.vocabulary import vocabulary_mismatch
from specjax.drafters import base
from specjax.drafters.base import Context, Draft, Drafter, DrafterSpec, Memory, Observed, Pick, Setup
from specjax.drafters.method import Method
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.cache import CachePass
from specjax.layers.ragged import Ragged
from specjax.models import Target, build_model
from specjax_kernels import Backend

_CATCH_UP_ROWS = 128  # A pass that catches up has room for at least this many rows.
# On a GPU a step is padded to this many rows anyway, so a small batch makes up a short lag at no cost.
_STEP_ROWS = 32

log = logging.getLogger("specjax")


class DraftModel(base.Stepwise, Drafter):
    """A whole language model with its own cache, which it can fill from the tokens alone."""

    def __init__(self, model: Target, ops: Backend, max_len: int) -> None:
        self.model, self.ops, self.max_len = model, ops, max_len
        self.cache_spec = model.cache_spec._replace(max_len=max_len)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        assert memory.cache is not None
        ran, length = seen.rows.counts > 0, memory.cache.length
        # The accepted drafts that a step consumed are in the cache already. The anchor never is, because it
        # either replaced a draft or followed the last one.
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
        """Make one draft. The first step takes the anchor, and the last few tokens that the cache lacks."""
        assert memory.cache is not None
        cache, most = memory.cache, 2 if self.ops.branches else max(_STEP_ROWS // width, 2)
        room = jnp.where(cache.length + most >= context.length, self.max_len - context.length, 0)
        draft = draft._replace(counts=draft.counts.clip(0, room.clip(0)))
        outs = Ragged.pack(draft.counts > index, width)
        rows = Ragged.pack(outs.counts * (context.length + index - cache.length), most * width)
        step = CachePass(self.ops, cache, rows, settles=context.length)
        tokens = context.token_at(draft, rows.slots, step.positions)
        final = self.model(tokens, step).final[(rows.starts + rows.counts - 1)[outs.slots]]
        draft = pick(draft, index, self._logits(final, outs.live), outs)
        return draft, Memory(step.commit(rows.counts), None)

    def _logits(self, final: Array, live: Array) -> Array:
        """The logits over the target's ids. Those for which the checkpoint has no row get -inf."""
        logits, head = self.model.logits(final, live), self.model.tables.head
        if (own := self.model.config.vocab_size) >= head.size:
            return logits
        return jnp.where(head.split.ids(logits.shape[1]) < own, logits, -jnp.inf)

    def _missing(self, memory: Memory, context: Context, follows: Array) -> Array:
        """How many positions each slot must catch up on. A lag of one token is left to the next step."""
        assert memory.cache is not None
        goal = context.cache.length
        lag = goal - memory.cache.length
        is_behind = follows & (lag > (goal + 1 == context.length)) & (context.length < self.max_len)
        return jnp.where(is_behind, lag, 0)


def prepare(setup: Setup) -> DrafterSpec:
    if setup.config.model is None:
        raise InputError('The draft_model method needs a "model": a smaller one with the same tokenizer.')
    checkpoint = setup.open(setup.config.model)
    precision = setup.precision(checkpoint.dtype, checkpoint)
    config = build_model(checkpoint, Scope(setup.ops, precision.dtype)).config
    ours, theirs = config.vocab_size, setup.target.config.vocab_size
    if mismatch := vocabulary_mismatch(checkpoint, ours, setup.files, theirs):
        advice = 'Choose a drafter from the same family, or "method": "ngram".'
        message = f"The drafter {checkpoint.name} {mismatch}. {advice}"
        if ours != theirs:
            raise InputError(message)
        log.warning(message)  # Such a pair runs, as in vLLM, and the text is still the target's.
    # With the target's number of rows, a token has the same place in both models' logits on every device.
    rows = None if ours == theirs else theirs
    model = build_model(checkpoint, replace(setup.scope(precision, config.parallel_sizes), vocab_rows=rows))
    max_len = min(model.cache_spec.max_len, setup.config.max_model_len or model.cache_spec.max_len)
    drafter = DraftModel(model, setup.ops, max_len)

    def load() -> Drafter:
        tensors, spare = checkpoint.tensors_for(model), model.spare_tensors
        return load_weights(
            drafter, checkpoint.name, tensors, setup.ops, precision, spare, setup.placement, checkpoint
        )

    return DrafterSpec(
        drafter, load, precision, lambda num_drafts: [model.read_each_pass] * num_drafts, catches_up=True
    )


METHOD = Method("draft_model", prepare)
