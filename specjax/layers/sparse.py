"""MiniMax's block-sparse attention.

A small extra attention, the indexer, scores each block of the context. Each KV head of each token then
attends only to its best blocks. Here a block is `index_block_size` consecutive positions.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import NonNegativeInt, PositiveInt

from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims, Group
from specjax.layers.config import DecoderConfig
from specjax_kernels import PAGE_SIZE, Heads, KVPages, Mask, Sequences


class SparseConfig(DecoderConfig):
    """The config fields of the indexer."""

    index_n_heads: PositiveInt = 4
    index_head_dim: PositiveInt = 128
    index_block_size: PositiveInt = 128
    index_topk_blocks: PositiveInt = 16
    index_local_blocks: NonNegativeInt = 1

    def problems(self) -> dict[str, bool]:
        rotated = 2 * len(self.rope.frequencies(self.head_size))
        return super().problems() | {
            "index_n_heads other than the KV heads are not implemented": self.index_n_heads != self.kv_heads,
            f"index_block_size must be a multiple of {PAGE_SIZE}": self.index_block_size % PAGE_SIZE > 0,
            f"index_head_dim must be even and at least {rotated}": self.index_head_dim % 2 > 0
            or self.index_head_dim < rotated,
        }


class SparseAttention(Attention):
    """Attention with an indexer.

    The indexer's keys have a cache group of their own. It is laid out as a latent cache, with the first half
    of each index key stored as the key and the second half as the value.
    """

    def __init__(self, scope: Scope, config: SparseConfig, claims: CacheClaims) -> None:
        super().__init__(scope, config, claims.claim(pages_of(scope, config)), qk_norm=True)
        dim, pieces = config.index_head_dim, (min(config.kv_heads, scope.split.count), 1)
        self.config, self.index_place = config, claims.claim(Group(1, dim // 2, dim // 2))
        widths = {"index_q_proj": config.kv_heads * dim, "index_k_proj": dim}
        self.projections.append(Linear(scope, config.hidden_size, widths, pieces=pieces, role="sensitive"))
        self.index_q_norm = RMSNorm(scope / "index_q_norm", dim, config.rms_norm_eps)
        self.index_k_norm = RMSNorm(scope / "index_k_norm", dim, config.rms_norm_eps)

    def mix(self, fused: Array, step: CachePass) -> Array:
        """Attend to the chosen blocks with the ordinary paged attention op.

        Each KV head of each token becomes a sequence of its own, whose pages are the chosen blocks. The
        blocks then lie closer together than in the text, which does not matter because RoPE has already been
        applied to the keys.
        """
        fused, index = jnp.split(fused, [(self.heads + 2 * self.kv_heads) * self.dim], axis=1)
        q = self.queries(fused, step)
        blocks, lengths = self._choose(index, step)
        cache, layer, sequences = step.view(self.place)

        per_block, count = self.config.index_block_size // PAGE_SIZE, lengths.size
        columns = (blocks[..., None] * per_block + jnp.arange(per_block)).reshape(*lengths.shape, -1)
        pages = sequences.table[step.rows.slots[:, None, None], columns]
        table = (pages * self.kv_heads + jnp.arange(self.kv_heads)[:, None]).reshape(count, -1)
        counts = step.rows.mask.repeat(self.kv_heads).astype(jnp.int32)
        each = Sequences(
            table, jnp.minimum(jnp.arange(count), step.live * self.kv_heads), counts, lengths.ravel()
        )
        by_head = KVPages(*(array.reshape(len(array), -1, 1, *array.shape[3:]) for array in cache))
        rows, scales = q.reshape(count, -1, self.dim), step.scales[self.place]
        return self.ops.paged_attention(
            rows, by_head, layer, each, scales=scales, scale=self.scale, mask=Mask(lone=True)
        )

    def _choose(self, index: Array, step: CachePass) -> tuple[Array, Array]:
        """Return the chosen blocks in the order of the text, and how many of their positions are visible."""
        config, dim, size = self.config, self.config.index_head_dim, self.config.index_block_size
        heads = Heads(
            dim, 1, self.rope.frequencies(self.dim), (self.index_q_norm.params, self.index_k_norm.params)
        )
        # The op needs a value head too, so the key is repeated.
        fused = jnp.concatenate([index, index[:, -dim:]], axis=1)
        q, k, _ = self.ops.heads_of(fused, step.positions, heads, live=step.live)
        if self.rope.score_factor != 1:  # YaRN scales only the rotated elements, so it changes the ranking.
            rotates = np.arange(dim) < 2 * len(heads.frequencies)
            q = (q * np.where(rotates, self.rope.score_factor, 1)).astype(q.dtype)
        step.store(self.index_place, *jnp.split(k, 2, axis=2))
        scores = self.ops.block_scores(q, *step.view(self.index_place), block=size)
        seen = step.positions[:, None, None] + 1
        back = (seen - 1) // size - jnp.arange(scores.shape[2])
        scores = jnp.where(back < 0, -jnp.inf, jnp.where(back < config.index_local_blocks, jnp.inf, scores))
        _, best = self.ops.best_few(scores, min(config.index_topk_blocks, scores.shape[2]))
        # The indices all differ, so their ranks sort them.
        ranks = (best[..., None] > best[..., None, :]).sum(axis=3)
        blocks = jnp.where(ranks[..., None] == jnp.arange(best.shape[2]), best[..., None], 0).sum(axis=2)
        return blocks, (seen - blocks * size).clip(0, size).sum(axis=2)
