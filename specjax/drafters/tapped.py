"""The base class of the drafters that read taps, which are hidden states of the target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from specjax.checkpoint import Checkpoint
from specjax.config import SpeculativeConfig
from specjax.drafters.base import Context, Draft, Drafter, Memory, Observed
from specjax.drafters.formats.reading import Arrays, DrafterConfig
from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Linear, RMSNorm, Scope, Vocabulary
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.decoder import DecoderLayer
from specjax.layers.dense import Texts
from specjax.layers.latent import LatentAttention, LatentConfig
from specjax.layers.mlp import GatedMLP
from specjax.layers.ragged import Ragged, for_live_rows
from specjax.models import Tables
from specjax_kernels import Format


class Extras(NamedTuple):
    """What shapes a drafter besides its config: the engine's limits, and what its checkpoint holds."""

    max_len: int
    target_layers: int
    own_embedding: bool = False
    own_head: bool = False
    token_ids: np.ndarray | None = None  # The target's id for each row of a reduced head.
    checkpoint: Checkpoint | None = None  # The drafter's files, if it is being loaded from them.
    settings: SpeculativeConfig = SpeculativeConfig()
    head_format: Format | None = None  # The format of its own head, if that differs from its other tables'.


class Selection(NamedTuple):
    """The C candidates that a selector chooses from, for each of A anchors."""

    ids: Int[Array, "A C"]  # The tokens with the highest logits, best first.
    score: Callable[[Int[Array, "A C"]], Float[Array, "A C"]]  # The selector's logits for any such tokens.


class Guess(NamedTuple):
    """The drafter's output at one draft position, for each of A anchors."""

    logits: Float[Array, "A draft_vocab"]
    confidence: Float[Array, " A"] | None = None  # A logit, to which the sigmoid is yet to be applied.
    selection: Selection | None = None

    @property
    def best(self) -> Int[Array, " A"]:
        """The greedy draft."""
        if self.selection is None:
            return self.logits.argmax(axis=1)
        ids, score = self.selection
        return ids[jnp.arange(len(ids)), score(ids).argmax(axis=1)]


class Tapped(Drafter):
    """A drafter that reads taps. It borrows the target's embedding and head unless it has its own."""

    config: Any  # The method's subclass of `DrafterConfig`.
    lookahead = 0  # How many tokens after its own position a row of the cache depends on.
    starts_at_zero: tuple[str, ...] = ("down_proj.weight",)  # Endings of the matrices that training zeroes.
    by_head_row: tuple[str, ...] = ()  # The trained tensors that have a row for each row of the head.

    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras) -> None:
        body, width = config.body, config.body.hidden_size
        self.config, self.ops, self.max_len = config, scope.ops, extras.max_len
        self.dtype, self.vocab_split = scope.ops.activation_dtype(scope.dtype), scope.vocab_split
        self.taps: tuple[int, ...] = config.taps or ()
        self.normed_tap = extras.target_layers if config.follows_transformers else None
        self.default_drafts = min(config.speculative_tokens or config.block_drafts or 3, 63)
        self.embed_tokens = (
            Vocabulary(scope / "embed_tokens", body.vocab_size, width) if extras.own_embedding else None
        )
        head = scope / "lm_head", config.head_rows, width, extras.head_format
        self.lm_head = Vocabulary(*head) if extras.own_head else None
        self.token_ids = None if extras.token_ids is None else nnx.Variable[Any](extras.token_ids)

    def add_layers(self, scope: Scope, first_inputs: int) -> None:
        """Add `fc`, which fuses the taps, the config's dense layers, the final norm and the cache.

        The first layer's attention takes `first_inputs` values a row. Every layer can make its keys and
        values without its queries.
        """
        config, body, claims = self.config, self.config.body, CacheClaims()
        self.fc = Linear(scope, len(self.taps) * config.tap_width, {"fc": body.hidden_size})
        self.layers: nnx.List[Any] = nnx.List()
        for index, mask in enumerate(config.masks):
            layer, inputs = scope / "layers" / index, body.hidden_size if index else first_inputs
            attention: Attention | LatentAttention
            if isinstance(body, LatentConfig):
                attention = LatentAttention(layer / "self_attn", body, claims, mask, inputs)
            else:
                options: dict[str, Any] = {"qk_norm": config.qk_norm, "projections": ("q", "kv")}
                place = claims.claim(pages_of(scope, body))
                attention = Attention(layer / "self_attn", body, place, mask, inputs=inputs, **options)
            self.layers.append(DecoderLayer(layer, body, attention, GatedMLP(layer / "mlp", body)))
        self.norm = RMSNorm(scope / "norm", body.hidden_size, body.rms_norm_eps)
        self.cache_spec = claims.spec(scope.cache_dtype, self.max_len, self.lookahead)

    def adjust_initial_weights(self, params: Arrays, scales: Arrays, embedding: np.ndarray) -> None:
        """Change, in place, the parameters and scales that `initial_weights` has chosen for training."""

    def unroll(self, tables: Tables, texts: Texts, num_drafts: int) -> list[Guess]:
        """The training pass: the guesses at each anchor if all the earlier drafts were right."""
        raise NotImplementedError

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        """The modules that a round of `num_drafts` drafts reads whole, with repeats."""
        return [self.fc, self.layers, self.lm_head or tables.head]

    def embed(self, tables: Tables, tokens: Array, live: Array) -> Array:
        return (self.embed_tokens or tables.embedding).embed(tokens, live)

    def head(self, tables: Tables, final: Array, live: Array) -> Array:
        """The logits over the drafter's own vocabulary, scaled and capped as its config says."""
        logits = (self.lm_head or tables.head).logits(final, live)
        logits *= self.config.logit_scale * self.config.output_multiplier
        if (cap := self.config.final_logit_softcapping) > 0:
            logits = self.vocab_split.hide_padding(cap * jnp.tanh(logits / cap), self.config.head_rows)
        return logits

    def widen(self, logits: Float[Array, "R draft_vocab"], rows: Ragged) -> Float[Array, "R V"]:
        """Spread the logits of a reduced head over the target's vocabulary. Other tokens get -inf."""
        if self.token_ids is None:
            return logits
        split = self.vocab_split
        width = -(-self.config.body.vocab_size // split.count)
        # The head's tokens are not spread evenly over the devices' shares, so each device needs them all.
        whole = split.gather(logits)[:, : self.config.head_rows]
        places = split.local(self.token_ids.get_value(), width)

        def spread(values: Array) -> Array:
            blank = jnp.full((len(values), width), -jnp.inf)
            return blank.at[:, places].set(values, unique_indices=split.count == 1, mode="drop")

        return for_live_rows(self.ops, rows, spread, whole)

    def kept_rows(self, memory: Memory, context: Context, seen: Observed) -> tuple[CachePass, Array, Array]:
        """A cache pass over the rows that the target committed, their taps, and the token after each row."""
        assert memory.cache is not None
        rows = Ragged.pack(seen.kept * seen.follows * (context.length < self.max_len), len(seen.positions))
        states = zip(self.taps, seen.hidden.taps, strict=True)
        taps = [seen.hidden.final if tap == self.normed_tap else x for tap, x in states]
        features = jnp.concatenate(taps, axis=1)
        source = seen.rows.starts[rows.slots] + rows.offsets
        following = context.tokens[rows.slots, seen.positions[source] + 1]
        return CachePass(self.ops, memory.cache, rows), features[source].astype(self.dtype), following

    def within_context(self, context: Context, draft: Draft) -> Draft:
        """Lower the counts so that no draft lies past the drafter's `max_len`."""
        return draft._replace(counts=draft.counts.clip(0, jnp.maximum(self.max_len - context.length, 0)))
