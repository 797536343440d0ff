"""EAGLE-3: a small decoder whose row i pairs the target's states at i with token i + 1."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.drafters.base import Context, Draft, Memory, Observed, Pick
from specjax.drafters.published import DrafterConfig
from specjax.drafters.tapped import Extras, Guess, Tapped
from specjax.layers.basic import RMSNorm, Scope
from specjax.layers.cache import CachePass, PagedCache
from specjax.layers.decoder import Pass
from specjax.layers.dense import BlockPass, TextPass, Texts
from specjax.layers.ragged import Ragged
from specjax.models import Tables


class Eagle3(Tapped):
    """Its carry is the residual stream of the last row, the one that holds the anchor."""

    lookahead = 1

    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras) -> None:
        width, eps = config.body.hidden_size, config.body.rms_norm_eps
        super().__init__(config, scope, extras, first_inputs=2 * width)
        count = len(self.taps)
        self.hidden_norm = RMSNorm(scope / "layers" / 0 / "hidden_norm", width, eps)
        self.input_norm = (
            RMSNorm(scope / "input_norm", count * config.tap_width, eps) if config.norm_before_fc else None
        )
        self.fc_norm = nnx.List(
            [RMSNorm(scope / "fc_norm" / i, config.tap_width, eps) for i in range(count * config.fc_norm)]
        )

    def new_carry(self, num_slots: int) -> Array:
        return jnp.zeros((num_slots, self.config.body.hidden_size), self.dtype)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        """Rows that `propose` wrote came from guessed states, so those of accepted drafts are redone too."""
        step, features = self.kept_rows(memory, context, seen)
        rows, tables = step.rows, context.target.tables
        x = self._forward(
            tables, context.tokens[rows.slots, step.positions + 1], self._fuse(features, step.live), step
        )
        last = x[rows.starts + rows.counts - 1]
        return Memory(step.commit(rows.counts), jnp.where((rows.counts > 0)[:, None], last, memory.carry))

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        assert memory.cache is not None
        draft, tables = self.within_context(context, draft), context.target.tables

        def choose(
            draft: Draft, index: Array | int, x: Array, rows: Ragged, states: Array
        ) -> tuple[Draft, Array]:
            logits, state = self._predict(tables, x, rows.live)
            return pick(draft, index, self.widen(logits), rows), states.at[rows.owners].set(
                state, mode="drop"
            )

        def extend(index: Array, loop: tuple[Draft, Array, PagedCache]) -> tuple[Draft, Array, PagedCache]:
            draft, states, cache = loop
            rows = Ragged.pack(draft.counts > index, width)
            step = CachePass(self.ops, cache, rows)
            x = self._forward(tables, draft.tokens[rows.slots, index - 1], states[rows.slots], step)
            return *choose(draft, index, x, rows, states), step.commit(rows.counts)

        rows = Ragged.pack(draft.counts > 0, width)
        start = *choose(draft, 0, memory.carry[rows.slots], rows, memory.carry), memory.cache
        draft, _, cache = jax.lax.fori_loop(1, draft.tokens.shape[1], extend, start)
        return draft, memory._replace(cache=cache._replace(length=memory.cache.length))

    def unroll(self, tables: Tables, texts: Texts, depth: int) -> list[Guess]:
        """The training-time test: each step takes the true token, but the state that the last one made."""
        text = TextPass(texts.positions)
        fused = self._fuse(texts.features.astype(self.dtype), text.live)
        self._forward(tables, jnp.roll(texts.tokens, -1), fused, text, as_context=True)
        blocks, state, guesses = BlockPass(text, texts.anchors - 1), fused[texts.anchors - 1], []
        for index in range(depth):
            x = self._forward(tables, texts.tokens[texts.anchors + index], state, blocks.advance(1))
            logits, state = self._predict(tables, x, blocks.live)
            guesses.append(Guess(logits))
        return guesses

    def reads(self, tables: Tables, depth: int) -> list[object]:
        fuse, *step = super().reads(tables, depth)
        return [fuse, *step * depth]

    def _fuse(self, features: Array, live: Array) -> Array:
        if self.input_norm:
            features = self.ops.rms_norm(features, self.input_norm.params, live=live)
        if self.config.fc_norm:
            taps = zip(jnp.split(features, len(self.taps), axis=1), self.fc_norm, strict=True)
            features = jnp.concatenate(
                [self.ops.rms_norm(x, norm.params, live=live) for x, norm in taps], axis=1
            )
        return self.fc(features, live)

    def _forward(
        self, tables: Tables, tokens: Array, state: Array, step: Pass, as_context: bool = False
    ) -> Array:
        """With `as_context`, only the keys and values matter."""
        frequencies, live = self.frequencies.get_value(), step.live
        normed = self.ops.rms_norm(state, self.hidden_norm.params, live=live)
        x = normed if self.config.norm_before_residual else state
        for layer in self.layers:
            if layer.index == 0:
                inputs = jnp.concatenate(
                    [layer.normalise(self.embed(tables, tokens, live), live), normed], axis=1
                )
            else:
                inputs = layer.normalise(x, live)
            if as_context and layer is self.layers[-1]:
                layer.remember(inputs, step, frequencies)
            else:
                x = layer(inputs, x, step, frequencies)
        return x

    def _predict(self, tables: Tables, x: Array, live: Array) -> tuple[Array, Array]:
        """The logits, and the state that stands in for the target's at the next step."""
        final = self.ops.rms_norm(x, self.norm.params, live=live) if self.config.norm_before_head else x
        return self.head(tables, final, live), final if self.config.norm_output else x
