"""An example of a whole drafting method in one file. `METHODS.append(METHOD)` registers it.

The drafter has one linear map for each draft position. Each map turns the taps of the last token that the
target consumed into a final state, and the target's own head scores that state.
"""

import jax.numpy as jnp
from pydantic import PositiveInt

from specjax.drafters.formats.reading import DrafterConfig
from specjax.drafters.published import PublishedFormat
from specjax.drafters.tapped import Tapped
from specjax.layers.basic import Linear
from specjax.layers.ragged import Ragged


class HeadsConfig(DrafterConfig):
    method = "heads"
    architecture = "HeadsDraftModel"  # A checkpoint is recognised by this entry of its config.

    num_heads: PositiveInt = 1  # A config key of its own.

    @property
    def block_drafts(self):
        return self.num_heads


class Heads(Tapped):
    """The carry holds each slot's taps at its last committed row."""

    def __init__(self, config, scope, extras):
        super().__init__(config, scope, extras)
        self.inputs = len(self.taps) * config.tap_width
        # This reads the tensor "maps.weight".
        self.maps = Linear(scope, self.inputs, {"maps": config.num_heads * config.body.hidden_size})

    def reads(self, tables, num_drafts):
        return [self.maps, tables.head]

    def new_carry(self, num_slots):
        return jnp.zeros((num_slots, self.inputs), self.dtype)

    def observe(self, memory, context, seen):
        taps = jnp.concatenate(seen.hidden.taps, axis=1).astype(self.dtype)
        return memory._replace(carry=seen.rows.last_of(taps, seen.kept, memory.carry))

    def propose(self, memory, context, draft, pick, width):
        heads = self.config.num_heads
        draft = draft._replace(counts=draft.counts.clip(max=heads))
        rows = Ragged.pack(draft.counts, width * draft.tokens.shape[1])  # One row for each draft.
        states = self.maps(memory.carry[rows.slots], rows.live).reshape(len(rows.slots), heads, -1)
        logits = self.head(context.target.tables, states[jnp.arange(len(states)), rows.offsets], rows.live)
        return pick(draft, rows.offsets, self.widen(logits, rows), rows), memory


METHOD = PublishedFormat(HeadsConfig, Heads).method()
