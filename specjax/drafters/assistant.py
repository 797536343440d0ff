"""Gemma 4's assistant: a drafter of a few layers that make only queries, and attend to the target's cache."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from specjax.checkpoint import Checkpoint, load_weights
from specjax.config.base import explain
from specjax.drafters import base
from specjax.drafters.base import Context, Draft, Drafter, DrafterSpec, Memory, Observed, Pick, Setup
from specjax.drafters.formats.reading import SHAPES_ONLY
from specjax.drafters.method import Contents, Method
from specjax.errors import CheckpointError, InputError
from specjax.layers.basic import Linear, RMSNorm, Scope, Vocabulary
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.gemma import GemmaConfig, GemmaLayer, scales_by_place
from specjax.layers.ragged import Ragged
from specjax.models import Target

SPARE = r"masked_embedding\..*|lm_head\.weight|model\.embed_tokens\.weight"
_ORDER = "masked_embedding.token_ordering"


class AssistantConfig(BaseModel, frozen=True):
    text_config: GemmaConfig
    backbone_hidden_size: PositiveInt = 1536
    use_ordered_embeddings: bool = False
    num_centroids: PositiveInt = 2048
    centroid_intermediate_top_k: PositiveInt = 32
    tie_word_embeddings: bool = True
    suppress_tokens: tuple[NonNegativeInt, ...] = ()  # These come from the assistant's generation config.


class CentroidHead(nnx.Module):
    """A head that picks the best clusters of tokens, and scores only the tokens in those clusters.

    Its rows are sorted by cluster, so that scoring is one grouped matrix product.
    """

    def __init__(self, scope: Scope, config: AssistantConfig, table: str, order: np.ndarray) -> None:
        width, clusters = config.text_config.hidden_size, config.num_centroids
        self.ops, self.split = scope.ops, scope.vocab_split
        self.count = min(config.centroid_intermediate_top_k, clusters)
        self.centroids = Linear(scope / "masked_embedding", width, {"centroids": clusters}, role="sensitive")
        shape, usage = {f"{table}.weight": (len(order), width)}, self.count / clusters
        self.weight = scope.param(
            "vocabulary", shape, arrange=lambda x: x[order], groups=clusters, usage=usage
        )
        self.members = nnx.Variable[Any](order.reshape(clusters, -1))

    def logits(self, final: Array, live: Array) -> Array:
        members, row = self.members.get_value(), jnp.arange(len(final))[:, None]
        _, chosen = self.ops.best_few(self.centroids.share(final, live, dtype=jnp.float32), self.count)
        groups = jnp.where(row < live, chosen, len(members))
        rows, counts, places = self.ops.sort_by_group(groups, len(members))
        scores = self.ops.grouped_linear(final[rows], self.weight.get_value(), counts)[places]
        blank = jnp.full((len(final), -(-members.size // self.split.count)), -jnp.inf)
        ids = self.split.local(members[chosen], blank.shape[1])
        return blank.at[row[..., None], ids].set(scores.astype(blank.dtype), mode="drop")


class Assistant(base.Stepwise, Drafter):
    """The assistant's module. Every step attends from the last position that the target has consumed.

    Its carry is the state that the next step takes: first the target's final state at that position, and then
    each step's output.
    """

    def __init__(
        self, scope: Scope, config: AssistantConfig, claims: CacheClaims, order: np.ndarray, max_len: int
    ) -> None:
        body, wide = config.text_config, config.backbone_hidden_size

        self.ops, self.split, self.config, self.max_len = scope.ops, scope.vocab_split, config, max_len
        self.dtype = scope.ops.activation_dtype(scope.dtype)
        table = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
        self.pre_projection = Linear(scope, 2 * wide, {"pre_projection": body.hidden_size})
        self.layers = nnx.List(
            GemmaLayer(scope / "model.layers" / i, body, claims, i) for i in range(body.num_hidden_layers)
        )
        self.norm = RMSNorm(scope / "model.norm", body.hidden_size, body.rms_norm_eps)
        self.post_projection = Linear(scope, body.hidden_size, {"post_projection": wide})
        self.head = (
            CentroidHead(scope, config, table, order)
            if config.use_ordered_embeddings
            else Vocabulary(scope / table, body.vocab_size, body.hidden_size)
        )

    def new_carry(self, num_slots: int) -> Array:
        return jnp.zeros((num_slots, self.config.backbone_hidden_size), self.dtype)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        return memory._replace(carry=seen.rows.last_of(seen.hidden.final, seen.kept, memory.carry))

    def step(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int, index: Array
    ) -> tuple[Draft, Memory]:
        draft = draft._replace(counts=draft.counts * (context.length < self.max_len))
        rows = Ragged.pack(draft.counts > index, width)
        step = CachePass(self.ops, context.cache._replace(length=context.cache.length - 1), rows)
        step.scales = scales_by_place(context.target.layers)
        tokens, live = context.newest(draft, index)[rows.slots], rows.live
        embedded = context.target.tables.embedding.embed(tokens, live) * self.config.backbone_hidden_size**0.5
        x = self.pre_projection(jnp.concatenate([embedded, memory.carry[rows.slots]], axis=1), live)
        for layer in self.layers:
            x = layer(x, step)
        final = self.norm(x, live)
        logits = self.head.logits(final, live)
        if suppressed := self.config.suppress_tokens:
            ids = self.split.local(jnp.array(suppressed), logits.shape[1])
            logits = logits.at[:, ids].set(-jnp.inf, mode="drop")
        carry = memory.carry.at[rows.owners].set(self.post_projection(final, live), mode="drop")
        return pick(draft, index, logits, rows), memory._replace(carry=carry)


def read_config(checkpoint: Checkpoint) -> AssistantConfig:
    """Read the assistant's config, with every layer marked as one that shares the target's cache."""
    text = checkpoint.text_config
    shared = {"num_kv_shared_layers": text.get("num_hidden_layers"), "hidden_size_per_layer_input": 0}
    suppressed = checkpoint.generation_config.get("suppress_tokens") or ()
    own = {"text_config": text | shared, "suppress_tokens": suppressed}
    try:
        return AssistantConfig.model_validate(checkpoint.config | own)
    except ValidationError as error:
        raise CheckpointError(f"Cannot run the config.json of {checkpoint.name}: {explain(error)}") from None


def check_fit(name: str, config: AssistantConfig, target: Target) -> None:
    """Refuse a target whose width, vocabulary or caches are not those that the assistant reads."""

    def facts(body: GemmaConfig, width: int) -> dict[str, Any]:
        kinds = {kind: (body.of_layer(i), body.window(i)) for i, kind in enumerate(body.layer_types)}
        heads = {
            f"{kind} (KV heads, head size, window)": (x.kv_heads, x.head_size, window)
            for kind, (x, window) in kinds.items()
        }
        return {"hidden_size": width, "vocab_size": body.vocab_size, **heads}

    if not isinstance(target.config, GemmaConfig):
        raise InputError(
            f"{name} is an assistant for Gemma 4, which this target is not. Choose another drafter."
        )
    theirs = facts(target.config, target.config.hidden_size)
    for key, ours in facts(config.text_config, config.backbone_hidden_size).items():
        if ours != theirs.get(key):
            raise InputError(
                f"The assistant {name} is for a target with {key} {ours}, but this one has "
                f"{theirs.get(key)}. Use the assistant of this very model."
            )


def token_order(checkpoint: Checkpoint, config: AssistantConfig) -> np.ndarray:
    """The token ids in the order of the head's rows, which a centroid head sorts by cluster."""
    ids = np.arange(config.text_config.vocab_size, dtype=np.int32)
    if not config.use_ordered_embeddings:
        return ids
    absent = ids if checkpoint.dummy else ids[:0]
    order = checkpoint.tensors[_ORDER].read() if _ORDER in checkpoint.tensors else absent
    if len(ids) % config.num_centroids or not np.array_equal(np.sort(order), ids):
        raise CheckpointError(
            f"{_ORDER} of {checkpoint.name} should hold each id once, in {config.num_centroids} equal runs. "
            "Download it again."
        )
    return order.astype(np.int32)


def prepare(setup: Setup) -> DrafterSpec:
    assert setup.config.model is not None
    checkpoint, target, split = setup.open(setup.config.model), setup.target, setup.placement.split
    config = read_config(checkpoint)
    check_fit(checkpoint.name, config, target)
    config.text_config.check_split(checkpoint.name, split.count)
    if setup.config.draft_tensor_parallel_size not in (None, split.count):
        raise InputError(
            "An assistant reads the target's cache, so it is split like the target. "
            "Remove draft_tensor_parallel_size."
        )
    precision = setup.precision(setup.files.dtype, checkpoint)
    order = token_order(checkpoint, config)
    max_len = setup.config.max_model_len or target.cache_spec.max_len
    drafter = Assistant(setup.target_scope, config, CacheClaims.of(target.cache_spec), order, max_len)

    def load() -> Drafter:
        tensors = checkpoint.tensors_for(drafter)
        return load_weights(drafter, checkpoint.name, tensors, setup.ops, precision, SPARE, setup.placement)

    return DrafterSpec(drafter, load, precision, lambda num_drafts: [drafter] * num_drafts)


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "gemma4_assistant"


def contents(checkpoint: Checkpoint, target: Target | None) -> Contents:
    config, claims = read_config(checkpoint), CacheClaims()
    body = config.text_config
    if target is not None:
        check_fit(checkpoint.name, config, target)
    for index in range(body.num_hidden_layers):  # These stand in for the target's caches.
        claims.claim(body.pages(SHAPES_ONLY, index))
    module = Assistant(SHAPES_ONLY, config, claims, token_order(checkpoint, config), 1)
    needs = {
        "model_type": "gemma4",
        "hidden_size": config.backbone_hidden_size,
        "vocab_size": body.vocab_size,
    }
    return Contents("a Gemma 4 assistant", "Hugging Face", module, checkpoint.tensors, SPARE, needs)


# vLLM has one name for an assistant and for a target's own MTP layer. The checkpoint tells them apart.
METHOD = Method("mtp", prepare, recognises, contents, also_runs_as=("draft_model",))
