"""DFlash: one pass over the anchor and a block of masks, with the target's states as keys and values."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.drafters.base import Context, Draft, Memory, Observed, Pick
from specjax.drafters.formats.reading import DrafterConfig
from specjax.drafters.tapped import Extras, Guess, Tapped
from specjax.layers.attention import Pass
from specjax.layers.basic import RMSNorm, Scope
from specjax.layers.cache import CachePass
from specjax.layers.dense import BlockPass, TextPass, Texts
from specjax.layers.ragged import Ragged
from specjax.models import Tables


class DFlash(Tapped):
    """Its cache holds context only. A block's own rows lie past the length, and get overwritten."""

    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras) -> None:
        super().__init__(config, scope, extras)
        self.add_layers(scope, first_inputs=config.body.hidden_size)
        self.hidden_norm = RMSNorm(scope / "hidden_norm", config.body.hidden_size, config.body.rms_norm_eps)
        self.mask_embedding = (
            None if extras.mask_embedding is None else nnx.Variable[Any](extras.mask_embedding)
        )
        # In the fill-in layout a row predicts its own position, so the anchor's row is unused.
        self.unused_rows = int(not config.sample_from_anchor)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        step, features, _ = self.kept_rows(memory, context, seen)
        self._remember(features, step)
        return memory._replace(cache=step.commit(step.rows.counts))

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        """A block is as long as its request's draft, not as the trained one."""
        assert memory.cache is not None
        draft, tables, num_drafts = (
            self.within_context(context, draft),
            context.target.tables,
            draft.tokens.shape[1],
        )
        counts = draft.counts
        anchors = context.newest(draft, 0)
        block = Ragged.pack(counts + self.unused_rows * (counts > 0), width * (num_drafts + self.unused_rows))
        step = CachePass(self.ops, memory.cache, block)
        outs = Ragged.pack(counts, width * num_drafts)
        final = self._forward(tables, anchors[block.slots], block.offsets, step)
        final = final[block.starts[outs.slots] + self.unused_rows + outs.offsets]
        draft = self.choose(context, draft, pick, self.head(tables, final, outs.live), final, outs, width)
        return draft, memory._replace(cache=step.commit(0 * counts))

    def choose(
        self,
        context: Context,
        draft: Draft,
        pick: Pick,
        logits: Array,
        final: Array,
        outs: Ragged,
        width: int,
    ) -> Draft:
        """The drafts, from a row of logits for each. None depends on another."""
        return pick(draft, outs.offsets, self.widen(logits, outs), outs)

    def unroll(self, tables: Tables, texts: Texts, num_drafts: int) -> list[Guess]:
        text, anchors, size = TextPass(texts.positions), texts.anchors, num_drafts + self.unused_rows
        self._remember(texts.features.astype(self.dtype), text)
        blocks = BlockPass(text, anchors).advance(size)
        final = self._forward(
            tables, texts.tokens[anchors].repeat(size), jnp.tile(jnp.arange(size), len(anchors)), blocks
        )
        state, live, guesses = self.new_state(len(anchors)), jnp.int32(len(anchors)), []
        for index, y in enumerate(
            jnp.unstack(final.reshape(len(anchors), size, -1), axis=1)[self.unused_rows :]
        ):
            guess, state = self.refine(
                self.head(tables, y, live), y, texts.tokens[anchors + index], state, live
            )
            guesses.append(guess)
        return guesses

    def new_state(self, rows: int) -> Any:
        """What `refine` passes along a block."""
        return None

    def refine(
        self, logits: Array, final: Array, previous: Array, state: Any, live: Array
    ) -> tuple[Guess, Any]:
        """One position's logits, once the token before it is known. DFlash makes no use of that."""
        return Guess(logits), state

    def _remember(self, features: Array, step: Pass) -> None:
        context = self.hidden_norm(self.fc(features, step.live), step.live)
        for layer in self.layers:
            layer.mixer.remember(context, step)

    def _forward(self, tables: Tables, anchors: Array, offsets: Array, step: Pass) -> Array:
        x = self.embed(tables, jnp.where(offsets == 0, anchors, self.config.mask_token_id or 0), step.live)
        if self.mask_embedding is not None:
            x = jnp.where(offsets[:, None] == 0, x, self.mask_embedding.get_value().astype(x.dtype))
        x *= self.config.input_embedding_scale
        for layer in self.layers:
            x = layer(x, step)
        return self.norm(x, step.live)
