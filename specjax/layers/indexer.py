"""DeepSeek's sparse attention (DSA), which is latent attention over the positions that an indexer chooses.

The indexer is a small extra attention with one key for each position. It scores the whole context for each
token, and all the token's heads then attend to the `index_topk` best positions. A layer without an indexer
takes the choice of the layer before it.
"""

from __future__ import annotations

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from specjax.layers.attention import Pass
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims, Group, Place
from specjax.layers.latent import LatentAttention, LatentConfig, rotate
from specjax.layers.ragged import for_live_rows
from specjax_kernels import PAGE_SIZE, Backend, Chosen, Norm, Sequences, locate_rows, rows_within

# From this many rows on, the devices divide the indexer's rows. For fewer, the exchange would cost too much.
_DIVIDED_ROWS = 256


class IndexerConfig(LatentConfig):
    """The config fields of the indexer."""

    layer_kinds = ("indexed_attention",)

    index_topk: PositiveInt = 2048
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    indexer_rope_interleave: bool = False
    # Three ways to say which layers have an indexer. The first one that is given counts.
    indexer_types: tuple[Literal["full", "shared"], ...] | None = None
    index_topk_pattern: str | tuple[str, ...] | None = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: int = 2
    index_share_for_mtp_iteration: bool = False

    @classmethod
    def normalise_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        older = {"deepseek_sparse_attention": "indexed_attention"}
        return given | {"layer_types": [older.get(kind, kind) for kind in given.get("layer_types", ())]}

    def has_indexer(self, layer: int) -> bool:
        """Return whether a layer has an indexer of its own. An MTP layer always has."""
        if layer >= self.num_hidden_layers:
            return True
        if (kinds := self.indexer_types or self.index_topk_pattern) is not None:
            return layer >= len(kinds) or kinds[layer] in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def problems(self) -> dict[str, bool]:
        letters = set(self.index_topk_pattern or ()) <= {"F", "S", "full", "shared"}
        return super().problems() | {
            "q_lora_rank=None is not implemented, since the indexer reads the compressed queries": (
                self.q_lora_rank is None
            ),
            "index_head_dim must be at least qk_rope_head_dim": self.index_head_dim < self.qk_rope_head_dim,
            "index_topk_pattern may only have F (a layer with an indexer) and S (one without)": not letters,
            "indexer_types needs an entry for each layer": self.indexer_types is not None
            and len(self.indexer_types) != self.num_hidden_layers,
            "the first layer has no earlier indexer to share, whatever indexer_types, index_topk_pattern or "
            "index_skip_topk_offset say": not self.has_indexer(0),
        }

    def attention_bytes(self, ops: Backend, devices: int, tokens: int, max_len: int, itemsize: int) -> int:
        rows = max(min(tokens, _DIVIDED_ROWS), -(-tokens // devices))
        each = 4 * self.index_topk + self.index_n_heads * self.index_head_dim  # Choices, and the queries.
        dense = super().attention_bytes(ops, devices, tokens, min(max_len, self.index_topk), itemsize)
        return dense + 4 * tokens * each + ops.choice_bytes(rows, max_len, self.index_topk)


class Indexer(nnx.Module):
    """The indexer of one layer. Every device holds all of it."""

    def __init__(self, scope: Scope, config: IndexerConfig) -> None:
        heads, dim = config.index_n_heads, config.index_head_dim
        self.ops, self.split, self.config = scope.ops, scope.split, config
        self.q_proj = Linear(scope, config.q_lora_rank or 0, {"index_wq_b": heads * dim})
        widths = {"index_wk": dim, "index_weights_proj": heads}
        self.key_and_weights_proj = Linear(scope, config.hidden_size, widths, role="sensitive")
        self.k_norm = RMSNorm(scope / "index_k_norm", dim, 1e-6)
        self.k_bias = scope.param("vector", {"index_k_norm.bias": (dim,)})

    def project(self, x: Array, step: CachePass, norm: Norm | None) -> tuple[Array, Array]:
        """Return each row's key, and the weight of each of its heads."""
        both = self.key_and_weights_proj.share(x, step.live, norm=norm, dtype=jnp.float32)
        key, weights = jnp.split(both, [self.config.index_head_dim], axis=1)
        # The key has a layer norm, which is an RMS norm of the centred values.
        key = for_live_rows(self.ops, step.rows, lambda key: key - key.mean(axis=1, keepdims=True), key)
        key = self.k_norm(key, step.live) + self.k_bias.get_value()
        return self._rotate(key[:, None], step).astype(x.dtype), weights

    def choose(
        self, q: Array, q_norm: Norm, weights: Array, step: CachePass, place: Place, seqs: Sequences
    ) -> Chosen:
        """Choose the positions for the rows of `seqs`, from their compressed queries `q`.

        transformers also multiplies all scores by a constant, which changes no choice.
        """
        config, tokens, (cache, layer, _) = self.config, len(q), step.view(place)
        count, factor = config.index_topk, config.rope.score_factor
        q = self.q_proj(q, step.live, norm=q_norm).reshape(tokens, config.index_n_heads, -1)
        q = self._rotate(q, step)
        if factor != 1:  # YaRN scales only the rotated elements, so it changes the ranking.
            q = (q * np.where(np.arange(q.shape[2]) < config.qk_rope_head_dim, factor, 1)).astype(q.dtype)
        if self.split.count == 1 or tokens < _DIVIDED_ROWS:
            positions = self.ops.choose_positions(q, weights, cache, layer, seqs, count=count)
        else:
            q, weights = self.split.own_rows(q), self.split.own_rows(weights)
            own = rows_within(seqs, self.split.first(len(q)), len(q))
            positions = self.ops.choose_positions(q, weights, cache, layer, own, count=count)
            positions = self.split.gather(positions.ravel()).reshape(-1, count)[:tokens]
        return Chosen(positions, jnp.minimum(locate_rows(seqs, tokens)[1], count))

    def _rotate(self, heads: Array, step: Pass) -> Array:
        return rotate(self.ops, self.config, heads, step, self.config.indexer_rope_interleave)


class IndexedAttention(LatentAttention):
    """Latent attention over the positions that the layer's indexer, or an earlier layer's, chooses.

    The cache has the indexer's key in place of a key, and the rotated key and the latent together in place of
    a value. A training pass has no cache and no choice, so there the layer attends to the whole text.
    """

    config: IndexerConfig

    def __init__(self, scope: Scope, config: IndexerConfig, claims: CacheClaims, index: int) -> None:
        # An array cannot be empty, so a layer without an indexer stores a key of one element.
        key_dim = config.index_head_dim if config.has_indexer(index) else 1
        group = Group(1, key_dim, config.qk_rope_head_dim + config.kv_lora_rank)
        super().__init__(scope, config, claims, group=group)
        self.indexer = Indexer(scope, config) if config.has_indexer(index) else None
        self.is_mtp = index >= config.num_hidden_layers

    def store_kv(self, x: Array, step: Pass, norm: Norm | None = None) -> None:
        if not isinstance(step, CachePass):
            return super().store_kv(x, step, norm)
        key = self.indexer.project(x, step, norm)[0] if self.indexer else jnp.zeros((len(x), 1, 1), x.dtype)
        step.store(self.place, key, jnp.concatenate(self.compress(x, step, norm), axis=2))

    def prepare(self, x: Array, step: Pass, norm: Norm | None, q: Array, q_norm: Norm | None) -> None:
        """Store the rows, and leave their chosen positions in `step.chosen`."""
        if not (isinstance(step, CachePass) and self.indexer and q_norm):
            return self.store_kv(x, step, norm)
        key, weights = self.indexer.project(x, step, norm)
        step.store(self.place, key, jnp.concatenate(self.compress(x, step, norm), axis=2))
        seqs, given = step.view(self.place)[2], step.chosen if self.is_mtp else None
        if given is None:
            step.chosen = self.indexer.choose(q, q_norm, weights, step, self.place, seqs)
            return
        # A drafter may hand in the choice of its first step. The indexer then has no rows to score.
        keeps = given.counts.max() > 0
        seqs = seqs._replace(counts=seqs.counts * ~keeps)
        own = self.indexer.choose(q, q_norm, weights, step, self.place, seqs)
        step.chosen = Chosen(*(jnp.where(keeps, *pair) for pair in zip(given, own, strict=True)))

    def dense_rows(self, seqs: Sequences) -> Sequences:
        count, cached = self.config.index_topk, seqs.lengths - seqs.counts
        counts = (count - cached).clip(0, seqs.counts)
        return Sequences(seqs.table[:, : -(-count // PAGE_SIZE)], seqs.starts, counts, cached + counts)

    def attend(self, q: Array, step: CachePass, seqs: Sequences) -> Array:
        assert step.chosen is not None
        cache, layer, _ = step.view(self.place)
        return self.ops.chosen_attention(
            q, cache, layer, seqs, step.chosen, scale=self.scale, rank=self.sizes.rank
        )
