"""Native multi-token prediction (MTP): one more layer of the target's kind, with its embedding and head.

The target's family says what that layer is and how its tensors are named, in `Target.mtp_layer` and
`Target.mtp_names`.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import ValidationError

from specjax.checkpoint import Checkpoint, Tensors
from specjax.config.base import explain
from specjax.drafters.base import DrafterSpec, Setup
from specjax.drafters.chain import Chain
from specjax.drafters.formats import reading
from specjax.drafters.formats.reading import SHAPES_ONLY, Arrays, DrafterConfig
from specjax.drafters.initial_weights import matching_tensors
from specjax.drafters.loading import build_spec
from specjax.drafters.method import Contents, InitialDrafter, Method, Recipe, TrainingSetup
from specjax.drafters.tapped import Extras
from specjax.drafters.versions import FileLayout
from specjax.errors import CheckpointError, InputError
from specjax.layers.attention import Pass
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.models import FINAL, MtpNames, Tables, Target

log = logging.getLogger("specjax")

ARCHITECTURE = "MTPDraftModel"  # This marks a trained layer in a folder of its own.
_OTHERS = '"eagle3", "dflash" or "dspark" with a "model" trained for this target, "draft_model" or "ngram"'


class Mtp(Chain):
    """The MTP module, whose input is a projection of the token's embedding and the target's final state."""

    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras, target: Target) -> None:
        super().__init__(config, scope, extras)
        self.names = names = _names(target)
        scope, claims = replace(scope, prefix=names.prefix), CacheClaims()
        width, eps = config.tap_width, config.body.rms_norm_eps
        self.layers = nnx.List([target.mtp_layer(replace(scope, prefix=names.prefix + names.block), claims)])
        self.cache_spec = claims.spec(scope.cache_dtype, extras.max_len, self.lookahead)
        self.token_norm = RMSNorm(scope / names.token_norm, width, eps)
        self.state_norm = RMSNorm(scope / names.state_norm, width, eps)
        self.fc = Linear(scope, 2 * width, {names.fc: width})
        self.norm = RMSNorm(scope / names.norm, width, eps)
        if getattr(target.config, "index_share_for_mtp_iteration", False):
            self.kept_positions = target.config.index_topk

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        return super().reads(tables, num_drafts) * num_drafts

    def forward(
        self, tables: Tables, tokens: Array, state: Array, step: Pass, as_context: bool = False
    ) -> Array:
        [block], live = self.layers, step.live
        embedded = self.embed(tables, tokens, live)
        if self.names.blanks_first_token:
            embedded = jnp.where(step.positions[:, None] > 0, embedded, 0)
        both = [self.token_norm(embedded, live), self.state_norm(state, live)]
        x = self.fc(jnp.concatenate(both, axis=1), live)
        if not as_context:
            return block(x, step)
        block.mixer.store_kv(x, step, block.input_layernorm.params)
        return x

    def predict(self, tables: Tables, x: Array, live: Array) -> tuple[Array, Array]:
        final = self.norm(x, live)
        return self.head(tables, final, live), final


def _names(target: Target) -> MtpNames:
    if (names := target.mtp_names()) is None:
        raise InputError(
            "specjax has no MTP layer for this target's family. Gemma 4 has an assistant: give that as the "
            f'"model" in speculative_config. Other methods that work are {_OTHERS}.'
        )
    return names


def _holds_layer_alone(checkpoint: Checkpoint) -> bool:
    return reading.architecture_of(checkpoint.config) == ARCHITECTURE


def _config_alone(target_name: str, target: Target) -> dict[str, Any]:
    """The config.json of a layer in a folder of its own."""
    return {
        "architectures": [ARCHITECTURE],
        reading.FORMAT_KEY: reading.FORMAT_VERSION,
        "dtype": "bfloat16",
        "target_name": target_name,
        "target_hidden_size": target.config.hidden_size,
        "num_target_layers": target.config.num_hidden_layers,
        "vocab_size": target.config.vocab_size,
    }


def _read_config(name: str, raw: dict[str, Any], target: Target) -> DrafterConfig:
    """Read the config of a trained layer, or that of a whole model which has the layer."""
    if reading.architecture_of(raw) != ARCHITECTURE:
        raw = {"target_hidden_size": raw.get("hidden_size"), "vocab_size": raw.get("vocab_size")}
    reading.check_version(name, raw)
    body = target.config.model_copy(update={"vocab_size": raw.get("vocab_size")})
    fixed = {"body": body, "qk_norm": False, "masks": (), "taps": None}
    try:
        config = DrafterConfig.model_validate(raw | fixed)
    except ValidationError as error:
        raise CheckpointError(f"Cannot run the config.json of {name}: {explain(error)}") from None
    return config.fit_to(name, target).model_copy(update={"taps": (FINAL,)})


def _layer_tensors(checkpoint: Checkpoint, target: Target) -> Tensors:
    """The layer's tensors, if there are any. Only the shards that have them are downloaded."""
    return checkpoint.tensors_under("" if _holds_layer_alone(checkpoint) else _names(target).prefix)


def prepare(setup: Setup) -> DrafterSpec:
    given, target, names = setup.config, setup.target, _names(setup.target)
    checkpoint = setup.files if given.model in (None, setup.files.name) else setup.open(given.model)
    count = 1 if _holds_layer_alone(checkpoint) else checkpoint.text_config.get(names.count_key)
    tensors = _layer_tensors(checkpoint, target) if count != 0 else {}
    if not (count if checkpoint.dummy else tensors):
        raise InputError(
            f"{checkpoint.name} has no MTP tensors. If it is a quantised copy that dropped them, give the "
            f'original as the "model" in speculative_config. Other methods that work are {_OTHERS}; '
            "`specjax train --method mtp` makes a layer."
        )
    if isinstance(count, int) and count > 1:
        log.warning("%s has %d MTP layers. The first makes every draft.", checkpoint.name, count)
    config = _read_config(checkpoint.name, checkpoint.text_config, target)

    def build(scope: Scope, extras: Extras) -> Mtp:
        return Mtp(config, replace(scope, centred_norms=target.centred_norms), extras, target)

    alone = checkpoint.config if _holds_layer_alone(checkpoint) else _config_alone(setup.files.name, target)
    layout = FileLayout(alone, partial(_layer_tensors, target=target), {})
    return build_spec(setup, checkpoint, config, layout, build, names.spare)


def _unloaded_layer(checkpoint: Checkpoint, target: Target) -> Mtp:
    config = _read_config(checkpoint.name, checkpoint.text_config, target)
    return Mtp(config, replace(SHAPES_ONLY, centred_norms=target.centred_norms), Extras(1, 0), target)


def layer_in(checkpoint: Checkpoint, target: Target) -> Mtp | None:
    """The layer that a target's own checkpoint holds, with placeholders for its weights, or None."""
    if (names := target.mtp_names()) is None:
        return None
    stored = any(name.startswith(names.prefix) for name in checkpoint.tensors)
    has_layer = checkpoint.text_config.get(names.count_key) if checkpoint.dummy else stored
    return _unloaded_layer(checkpoint, target) if has_layer else None


def contents(checkpoint: Checkpoint, target: Target | None) -> Contents:
    name = str(reading.declared_target(checkpoint.config))
    layer = _unloaded_layer(checkpoint, target or reading.open_target(name))
    return Contents("an MTP layer", "specjax train", layer, checkpoint.tensors, reading.SPARE, {"name": name})


def initial_drafter(setup: TrainingSetup) -> InitialDrafter:
    """A layer to train, which starts from `--init` or from the target's own layer if there is one."""
    settings, files, target, vocab = setup.settings, setup.files, setup.target, setup.target.config.vocab_size
    for name in settings.model_dump(include={"taps", "drafter_config", "format"}, exclude_defaults=True):
        raise InputError(f"An MTP layer has the target's shape and reads its final state. Remove {name}.")
    raw = _config_alone(settings.model, target) | {
        "draft_vocab_size": min(settings.draft_vocab_size or vocab, vocab),
        "speculative_tokens": setup.num_drafts,
    }
    drafter = Mtp(_read_config(files.name, raw, target), setup.scope, setup.extras, target)
    source = Checkpoint.open(settings.init) if settings.init else files

    def shift_norms(weights: Arrays, step: int) -> Arrays:
        """Training uses plain norms, while some families store a norm's weight less 1."""
        norms = [name for name in weights if "norm" in name and target.centred_norms]
        return weights | {name: weights[name] + step for name in norms}

    def finish(weights: Arrays, ids: object) -> Arrays:
        return shift_norms(weights, -1)

    inherited = shift_norms(matching_tensors(_layer_tensors(source, target), drafter), 1)
    origin, fine_tunes = source.name if inherited else settings.init, bool(inherited) and source is files
    return InitialDrafter(drafter, raw, None, origin, inherited, finish, fine_tunes)


METHOD = Method(
    "mtp",
    prepare,
    _holds_layer_alone,
    contents,
    recipe=Recipe(initial_drafter),
    aliases=("deepseek_mtp", "gemma4_mtp", "qwen3_5_mtp", "qwen3_next_mtp"),
    also_runs_as=("draft_model",),
)
