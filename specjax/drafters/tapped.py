"""What the drafters that read the target's states share: taps, a cache that follows its, and a vocabulary."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from specjax.drafters.base import Context, Draft, Memory, Observed, Pick
from specjax.drafters.formats.reading import DrafterConfig
from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Linear, RMSNorm, Scope, Vocabulary
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims, CacheSpec
from specjax.layers.decoder import DecoderLayer
from specjax.layers.dense import Texts
from specjax.layers.latent import LatentAttention, LatentConfig
from specjax.layers.mlp import GatedMLP
from specjax.layers.ragged import Ragged, for_live_rows
from specjax.models import Tables


class Extras(NamedTuple):
    """What shapes a drafter, besides its config."""

    max_len: int
    target_layers: int
    own_embedding: bool = False
    own_head: bool = False
    token_ids: np.ndarray | None = None  # The target's id for each row of a reduced head.
    mask_embedding: np.ndarray | None = None
    top_k: int | None = None


class Guess(NamedTuple):
    """One draft position, for every anchor."""

    logits: Float[Array, "A draft_vocab"]
    confidence: Float[Array, " A"] | None = None  # Before the sigmoid.


class Tapped(nnx.Module):
    uses_pick = True
    lookahead = 0
    cache_spec: CacheSpec | None

    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras) -> None:
        body, width = config.body, config.body.hidden_size
        self.config, self.ops, self.max_len = config, scope.ops, extras.max_len
        self.dtype, self.vocab_split = scope.ops.activation_dtype(scope.dtype), scope.vocab_split
        self.taps: tuple[int, ...] = config.taps or ()
        self.normed_tap = extras.target_layers if config.last_tap_is_normed else None
        self.default_drafts = min(config.speculative_tokens or config.block_drafts or 3, 63)
        self.embed_tokens = (
            Vocabulary(scope / "embed_tokens", body.vocab_size, width) if extras.own_embedding else None
        )
        self.lm_head = Vocabulary(scope / "lm_head", config.head_rows, width) if extras.own_head else None
        self.token_ids = None if extras.token_ids is None else nnx.Variable[Any](extras.token_ids)

    def add_layers(self, scope: Scope, first_inputs: int) -> None:
        """Dense layers of its own config. Their keys and values can be made without their queries."""
        config, body, claims = self.config, self.config.body, CacheClaims()
        self.fc = Linear(scope, len(self.taps) * config.tap_width, {"fc": body.hidden_size})
        self.layers: nnx.List[Any] = nnx.List()
        for index, mask in enumerate(config.masks):
            layer, inputs = scope / "layers" / index, body.hidden_size if index else first_inputs
            attention: Attention | LatentAttention
            if isinstance(body, LatentConfig):
                attention = LatentAttention(layer / "self_attn", body, claims, mask, inputs)
            else:
                place, parts = claims.claim(pages_of(scope, body)), ("q", "kv")
                attention = Attention(
                    layer / "self_attn",
                    body,
                    place,
                    mask,
                    qk_norm=config.qk_norm,
                    inputs=inputs,
                    projections=parts,
                )
            self.layers.append(DecoderLayer(layer, body, attention, GatedMLP(layer / "mlp", body)))
        self.norm = RMSNorm(scope / "norm", body.hidden_size, body.rms_norm_eps)
        self.cache_spec = claims.spec(scope.cache_dtype, self.max_len, self.lookahead)

    def new_carry(self, num_slots: int) -> Any:
        return None

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        raise NotImplementedError

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        raise NotImplementedError

    def unroll(self, tables: Tables, texts: Texts, num_drafts: int) -> list[Guess]:
        """What `propose` would see at each anchor if all its earlier drafts were right."""
        raise NotImplementedError

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        """The modules that a round of `num_drafts` drafts reads whole, with repeats."""
        return [self.fc, self.layers, self.lm_head or tables.head]

    def embed(self, tables: Tables, tokens: Array, live: Array) -> Array:
        return (self.embed_tokens or tables.embedding).embed(tokens, live)

    def head(self, tables: Tables, final: Array, live: Array) -> Array:
        logits = (self.lm_head or tables.head).logits(final, live)
        logits *= self.config.logit_scale * self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        return (
            self.vocab_split.hide_padding(cap * jnp.tanh(logits / cap), self.config.head_rows)
            if cap > 0
            else logits
        )

    def widen(self, logits: Float[Array, "R draft_vocab"], rows: Ragged) -> Float[Array, "R V"]:
        if self.token_ids is None:
            return logits
        split = self.vocab_split
        width = -(-self.config.body.vocab_size // split.count)
        # Its tokens do not fall evenly into the runs.
        whole = split.gather(logits)[:, : self.config.head_rows]
        places = split.local(self.token_ids.get_value(), width)

        def spread(values: Array) -> Array:
            blank = jnp.full((len(values), width), -jnp.inf)
            return blank.at[:, places].set(values, unique_indices=split.count == 1, mode="drop")

        return for_live_rows(self.ops, rows, spread, whole)

    def kept_rows(self, memory: Memory, context: Context, seen: Observed) -> tuple[CachePass, Array, Array]:
        """A pass over the target's committed rows, their taps side by side, and the token after each."""
        assert memory.cache is not None
        rows = Ragged.pack(seen.kept * seen.follows * (context.length < self.max_len), len(seen.positions))
        states = zip(self.taps, seen.hidden.taps, strict=True)
        features = jnp.concatenate(
            [seen.hidden.final if tap == self.normed_tap else x for tap, x in states], axis=1
        )
        source = seen.rows.starts[rows.slots] + rows.offsets
        following = context.tokens[rows.slots, seen.positions[source] + 1]
        return CachePass(self.ops, memory.cache, rows), features[source].astype(self.dtype), following

    def within_context(self, context: Context, draft: Draft) -> Draft:
        return draft._replace(counts=draft.counts.clip(0, jnp.maximum(self.max_len - context.length, 0)))
