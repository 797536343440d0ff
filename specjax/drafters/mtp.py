"""Native multi-token prediction: one more layer of the target's kind, with its embedding and head."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import ValidationError

from specjax.checkpoint import Checkpoint, Tensors
from specjax.config.base import explain
from specjax.drafters.base import DrafterSpec, Setup
from specjax.drafters.chain import Chain
from specjax.drafters.formats.reading import (
    FORMAT_KEY,
    FORMAT_VERSION,
    DrafterConfig,
    check_version,
    fit_to_target,
)
from specjax.drafters.loading import build_spec
from specjax.drafters.tapped import Extras
from specjax.errors import CheckpointError, InputError
from specjax.layers.attention import Pass
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.models import FINAL, Tables, Target
from specjax.models.deepseek import Deepseek

log = logging.getLogger("specjax")

ARCHITECTURE = "MTPDraftModel"  # Of a folder that holds the layer alone.


class Names(NamedTuple):
    """Where a family keeps the layer."""

    prefix: str
    block: str
    token_norm: str
    state_norm: str
    fc: str
    norm: str
    count_key: str
    blanks_first_token: bool = False  # As vLLM does for DeepSeek. transformers does not.

    @classmethod
    def of(cls, target: Target) -> Names:
        if isinstance(target, Deepseek):
            prefix = f"model.layers.{target.config.num_hidden_layers}."
            return cls(
                prefix, "", "enorm", "hnorm", "eh_proj", "shared_head.norm", "num_nextn_predict_layers", True
            )
        return cls(
            "mtp.",
            "layers.0.",
            "pre_fc_norm_embedding",
            "pre_fc_norm_hidden",
            "fc",
            "norm",
            "mtp_num_hidden_layers",
        )


class Mtp(Chain):
    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras, target: Target) -> None:
        super().__init__(config, scope, extras)
        self.names, claims = Names.of(target), CacheClaims()
        scope, width, eps = (
            replace(scope, prefix=self.names.prefix),
            config.tap_width,
            config.body.rms_norm_eps,
        )
        block = target.extra_layer(replace(scope, prefix=scope.prefix + self.names.block), claims)
        self.layers = nnx.List([block])
        self.cache_spec = claims.spec(scope.cache_dtype, extras.max_len, self.lookahead)
        self.token_norm = RMSNorm(scope / self.names.token_norm, width, eps)
        self.state_norm = RMSNorm(scope / self.names.state_norm, width, eps)
        self.fc = Linear(scope, 2 * width, {self.names.fc: width})
        self.norm = RMSNorm(scope / self.names.norm, width, eps)

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        return super().reads(tables, num_drafts) * num_drafts

    def forward(
        self, tables: Tables, tokens: Array, state: Array, step: Pass, as_context: bool = False
    ) -> Array:
        [block], live = self.layers, step.live
        embedded = self.embed(tables, tokens, live)
        if self.names.blanks_first_token:
            embedded = jnp.where(step.positions[:, None] > 0, embedded, 0)
        x = self.fc(
            jnp.concatenate([self.token_norm(embedded, live), self.state_norm(state, live)], axis=1), live
        )
        if not as_context:
            return block(x, step)
        block.mixer.remember(x, step, block.input_layernorm.params)
        return x

    def predict(self, tables: Tables, x: Array, live: Array) -> tuple[Array, Array]:
        final = self.norm(x, live)
        return self.head(tables, final, live), final


def suits(target: Target) -> bool:
    return type(target).extra_layer is Target.extra_layer


def new_config(name: str, target: Target, num_drafts: int, head_rows: int) -> dict[str, Any]:
    """The config.json of a layer that is trained for the target `name`."""
    return {
        "architectures": [ARCHITECTURE],
        FORMAT_KEY: FORMAT_VERSION,
        "dtype": "bfloat16",
        "target_name": name,
        "target_hidden_size": target.config.hidden_size,
        "num_target_layers": target.config.num_hidden_layers,
        "vocab_size": target.config.vocab_size,
        "draft_vocab_size": head_rows,
        "speculative_tokens": num_drafts,
    }


def read_config(name: str, raw: dict[str, Any], target: Target) -> DrafterConfig:
    """`raw` is such a config, or that of a whole model which has the layer."""
    if raw.get("architectures") != [ARCHITECTURE]:
        raw = {"target_hidden_size": raw.get("hidden_size"), "vocab_size": raw.get("vocab_size")}
    check_version(name, raw)
    body = target.config.model_copy(update={"vocab_size": raw.get("vocab_size")})
    try:
        config = DrafterConfig.model_validate(
            raw | {"method": "mtp", "body": body, "qk_norm": False, "masks": (), "taps": None}
        )
    except ValidationError as error:
        raise CheckpointError(f"Cannot run the config.json of {name}: {explain(error)}") from None
    return fit_to_target(name, config.model_copy(update={"taps": (FINAL,)}), target.config)


def layer_tensors(checkpoint: Checkpoint, target: Target) -> Tensors:
    """Empty if there are none."""
    if checkpoint.config.get("architectures") == [ARCHITECTURE]:
        return dict(checkpoint.tensors)
    return checkpoint.tensors_under(Names.of(target).prefix)


def prepare(setup: Setup) -> DrafterSpec:
    given, target = setup.config, setup.target
    checkpoint = setup.files if given.model in (None, setup.files.name) else setup.open(given.model)
    alone = checkpoint.config.get("architectures") == [ARCHITECTURE]
    count = 1 if alone else checkpoint.text_config.get(Names.of(target).count_key)
    others = '"eagle3", "dflash" or "dspark" with a "model" trained for this target, "draft_model" or "ngram"'
    if not suits(target):
        raise InputError(
            f"specjax runs no MTP layer for {setup.files.name}. Gemma 4 has an assistant: "
            f'give that as the "model". Other methods that work are {others}.'
        )
    tensors = layer_tensors(checkpoint, target) if count != 0 else {}
    if not (count if checkpoint.dummy else tensors):
        raise InputError(
            f"{checkpoint.name} has no MTP tensors. If it is a quantised copy that dropped them, give the "
            f'original as the "model" in speculative_config. Other methods that work are {others}; '
            "`specjax train --method mtp` makes a layer."
        )
    if isinstance(count, int) and count > 1:
        log.warning("%s has %d MTP layers. The first makes every draft.", checkpoint.name, count)
    config = read_config(checkpoint.name, checkpoint.text_config, target)

    def build(scope: Scope, extras: Extras) -> Mtp:
        return Mtp(config, replace(scope, centred_norms=target.centred_norms), extras, target)

    spare = r".*\.(embed_tokens|shared_head\.head)\.weight|mtp\.layers\.[1-9].*"
    return build_spec(setup, checkpoint, config, tensors, build, spare)
