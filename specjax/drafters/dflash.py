"""DFlash: a drafter that makes a whole block of drafts in one pass.

The pass runs over the anchor followed by mask tokens. The target's hidden states enter every layer as keys
and values.
"""

from __future__ import annotations

import logging
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from pydantic import NonNegativeInt, PositiveInt

from specjax.checkpoint import Checkpoint
from specjax.checkpoint.pickled import list_pickled
from specjax.drafters.base import Context, Draft, Memory, Observed, Pick
from specjax.drafters.formats.reading import MASK_FILE, Arrays, DrafterConfig, architecture_of, unsupported
from specjax.drafters.initial_weights import rms
from specjax.drafters.method import Recipe
from specjax.drafters.published import PublishedFormat
from specjax.drafters.tapped import Extras, Guess, Tapped
from specjax.errors import CheckpointError
from specjax.layers.attention import Pass
from specjax.layers.basic import RMSNorm, Scope
from specjax.layers.cache import CachePass
from specjax.layers.config import DecoderConfig
from specjax.layers.dense import BlockPass, TextPass, Texts
from specjax.layers.ragged import Ragged
from specjax.models import Tables

log = logging.getLogger("specjax")


class BlockConfig(DrafterConfig):
    """The keys that DFlash shares with the methods that build on it."""

    block_size: PositiveInt = 16
    # True means anchor-first: a row predicts the next position. False means fill-in: it predicts its own.
    sample_from_anchor: bool = False
    mask_token_id: NonNegativeInt | None = None

    @classmethod
    def complete(cls, name: str, raw: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
        if keys.get("projector_type", "dspark") != "dspark":
            raise unsupported(name, f"projector_type {keys['projector_type']!r}")
        if not keys.get("use_aux_hidden_state", True):
            raise unsupported(name, "use_aux_hidden_state=False")
        anchor_first = "DSpark" in architecture_of(raw) and not keys.get("dspark_bonus_anchor")
        is_speculators = raw.get("speculators_model_type")
        defaults = {"block_size": 8} if is_speculators else {"sample_from_anchor": anchor_first}
        return defaults | keys | {"qk_norm": True, "body": _with_trained_rope(keys["body"], keys)}

    @classmethod
    def training_keys(cls, layout: str, unused_token: int) -> dict[str, Any]:
        block = {"sample_from_anchor": layout != "zlab", "mask_token_id": unused_token}
        return {"num_hidden_layers": 5, "sliding_window_non_causal": False, **block}

    @classmethod
    def implied_keys(cls, keys: dict[str, Any], num_drafts: int) -> dict[str, Any]:
        # vLLM would make the layers without a window causal unless it finds this key.
        full = {"sliding_window_non_causal": True} if keys["sliding_window"] is None else {}
        return {"block_size": num_drafts + (not keys["sample_from_anchor"]), **full}

    def problems(self) -> dict[str, bool]:
        vocab, mask = self.body.vocab_size, self.mask_token_id
        return super().problems() | {
            "it does not say which target layers to read": not self.taps and not self.follows_transformers,
            f"mask_token_id is {mask}, not an id below {vocab}": mask is None or mask >= vocab,
            "a block_size of 1 leaves no room for a draft": self.block_drafts == 0,
        }

    def default_taps(self, num_layers: int) -> tuple[int, ...]:
        """Z-Lab spreads one tap for each of the drafter's layers evenly over the target."""
        if (count := self.body.num_hidden_layers) == 1:
            return (num_layers // 2 + 1,)
        return tuple(round(1 + index * (num_layers - 4) / (count - 1)) + 1 for index in range(count))

    @property
    def block_drafts(self) -> int:
        return self.block_size - (not self.sample_from_anchor)


class DFlashConfig(BlockConfig):
    method = "dflash"
    architecture = "DFlashDraftModel"

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """DeepSpec publishes a DFlash as a DSpark without the two heads."""
        return any(name in architecture_of(checkpoint.config) for name in ("DFlash", "DSpark"))

    def zlab_keys(self) -> dict[str, Any]:
        own = {"mask_token_id": self.mask_token_id, "target_layer_ids": [tap - 1 for tap in self.taps or ()]}
        return {"architectures": [self.architecture], "block_size": self.block_size, "dflash_config": own}

    def warn_if_vllm_cannot_run(self, name: str) -> None:
        if self.sample_from_anchor:
            log.warning(
                f"{name} is a DFlash with sample_from_anchor, which vLLM refuses or runs with hardly a draft "
                "accepted. For vLLM, train one without it; --init starts from this one's weights."
            )


def _with_trained_rope(body: DecoderConfig, keys: dict[str, Any]) -> DecoderConfig:
    """Restore YaRN's usual scale for Z-Lab's Kimi K2.5 drafter.

    That drafter was trained with the scale, but the `mscale` keys of its config would cancel it.
    """
    rope = body.rope
    is_kimi = (
        (keys.get("target_layer_ids"), keys.get("num_target_layers")) == ([1, 12, 24, 35, 47, 58], 61)
        and (body.hidden_size, body.vocab_size) == (7168, 163840)
        and (rope.rope_type, rope.factor, rope.mscale, rope.mscale_all_dim) == ("yarn", 64, 1, 1)
    )
    if not is_kimi or architecture_of(keys) != "DFlashDraftModel" or rope.attention_factor is not None:
        return body
    scaled = rope.model_copy(update={"attention_factor": 1 + 0.1 * math.log(rope.factor)})
    return body.model_copy(update={"rope": scaled})


def _mask_embedding(checkpoint: Checkpoint | None, width: int) -> nnx.Variable[Any] | None:
    """The vector that replaces the mask token's embedding, if the checkpoint has a file for it."""
    if not (path := checkpoint and checkpoint.optional_file(MASK_FILE)):
        return None
    found = [info.read() for info in list_pickled(path).values()]
    if [vector.size for vector in found] != [width]:
        raise CheckpointError(f"{path} should hold one vector of {width} numbers. Download it again.")
    return nnx.Variable(found[0].astype(np.float32).reshape(width))


class DFlash(Tapped):
    """The DFlash module, whose cache holds only the keys and values made from the target's states.

    A block's own rows are stored past the cache's length, where the next round overwrites them.
    """

    def __init__(self, config: BlockConfig, scope: Scope, extras: Extras) -> None:
        super().__init__(config, scope, extras)
        self.add_layers(scope, first_inputs=config.body.hidden_size)
        self.hidden_norm = RMSNorm(scope / "hidden_norm", config.body.hidden_size, config.body.rms_norm_eps)
        self.mask_embedding = _mask_embedding(extras.checkpoint, config.body.hidden_size)
        # In the fill-in layout a row predicts its own position, so the anchor's row is unused.
        self.unused_rows = int(not config.sample_from_anchor)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        step, features, _ = self.kept_rows(memory, context, seen)
        self._store_kv(features, step)
        return memory._replace(cache=step.commit(step.rows.counts))

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        """Draft with one pass. A request's block is as long as its drafts need, not as the trained block."""
        assert memory.cache is not None
        draft, tables = self.within_context(context, draft), context.target.tables
        counts, num_drafts, anchors = draft.counts, draft.tokens.shape[1], context.newest(draft, 0)
        block = Ragged.pack(counts + self.unused_rows * (counts > 0), width * (num_drafts + self.unused_rows))
        step = CachePass(self.ops, memory.cache, block)
        outs = Ragged.pack(counts, width * num_drafts)
        final = self._forward(tables, anchors[block.slots], block.offsets, step)
        final = final[block.starts[outs.slots] + self.unused_rows + outs.offsets]
        draft = self.choose(context, draft, pick, final, outs, width)
        return draft, memory._replace(cache=step.commit(0 * counts))

    def choose(
        self, context: Context, draft: Draft, pick: Pick, final: Array, outs: Ragged, width: int
    ) -> Draft:
        """Pick the drafts from the final state of each position. No draft depends on another."""
        logits = self.head(context.target.tables, final, outs.live)
        return pick(draft, outs.offsets, self.widen(logits, outs), outs)

    def unroll(self, tables: Tables, texts: Texts, num_drafts: int) -> list[Guess]:
        text, anchors, size = TextPass(texts.positions), texts.anchors, num_drafts + self.unused_rows
        self._store_kv(texts.features.astype(self.dtype), text)
        blocks = BlockPass(text, anchors).advance(size)
        offsets = jnp.tile(jnp.arange(size), len(anchors))
        final = self._forward(tables, texts.tokens[anchors].repeat(size), offsets, blocks)
        by_position = jnp.unstack(final.reshape(len(anchors), size, -1), axis=1)[self.unused_rows :]
        state, live, guesses = self.new_state(len(anchors)), jnp.int32(len(anchors)), []
        for index, rows in enumerate(by_position):
            previous = texts.tokens[anchors + index]
            guess, state = self.refine(self.head(tables, rows, live), rows, previous, state, live)
            guesses.append(guess)
        return guesses

    def adjust_initial_weights(self, params: Arrays, scales: Arrays, embedding: np.ndarray) -> None:
        """A block's residual stream starts as raw embeddings, so the layers write to it at their scale."""
        size = rms(embedding[:: max(len(embedding) // 4096, 1)])
        scales |= {name: size for name in params if name.endswith(("o_proj.weight", "down_proj.weight"))}

    def new_state(self, rows: int) -> Any:
        """The state that `refine` passes from one position of a block to the next."""
        return None

    def refine(
        self, logits: Array, final: Array, previous: Array, state: Any, live: Array
    ) -> tuple[Guess, Any]:
        """Adjust one position's logits once the token before it is known. DFlash leaves them as they are."""
        return Guess(logits), state

    def run_layers(self, x: Array, offsets: Array, step: Pass) -> Array:
        """Run the decoder layers. `offsets` gives each row's place in its block."""
        for layer in self.layers:
            x = layer(x, step)
        return x

    def _store_kv(self, features: Array, step: Pass) -> None:
        """Store the keys and values that every layer makes from the fused taps."""
        context = self.hidden_norm(self.fc(features, step.live), step.live)
        for layer in self.layers:
            layer.mixer.store_kv(context, step)

    def _forward(self, tables: Tables, anchors: Array, offsets: Array, step: Pass) -> Array:
        x = self.embed(tables, jnp.where(offsets == 0, anchors, self.config.mask_token_id or 0), step.live)
        if self.mask_embedding is not None:
            x = jnp.where(offsets[:, None] == 0, x, self.mask_embedding.get_value().astype(x.dtype))
        x *= self.config.input_embedding_scale
        return self.norm(self.run_layers(x, offsets, step), step.live)


_FORMAT = PublishedFormat(DFlashConfig, DFlash)
_FILL_IN = (("sample_from_anchor", False),)  # vLLM runs no other kind of DFlash.
RECIPE = Recipe(_FORMAT.initial_drafter, num_drafts=7, decay=math.exp(-1 / 4), recorded_defaults=_FILL_IN)
METHOD = _FORMAT.method(recipe=RECIPE, also_runs_as=("dspark",))  # vLLM runs DeepSpec's DFlash as a DSpark.
