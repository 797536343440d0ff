"""EAGLE-3: a small decoder that drafts from several of the target's hidden states and the next token."""

from __future__ import annotations

from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import Field

from specjax.checkpoint import Checkpoint
from specjax.drafters.chain import Chain
from specjax.drafters.formats.reading import DrafterConfig, architecture_of, as_object, unsupported
from specjax.drafters.method import Recipe
from specjax.drafters.published import PublishedFormat
from specjax.drafters.tapped import Extras
from specjax.layers.attention import Pass
from specjax.layers.basic import RMSNorm, Scope
from specjax.models import Tables


class Eagle3Config(DrafterConfig):
    method = "eagle3"
    architecture = "Eagle3Speculator"
    taps_key = "eagle_aux_hidden_state_layer_ids"
    latent_types = "deepseek_v2", "deepseek_v3", "kimi_k2"

    norm_before_residual: bool = False  # Whether the first layer's residual is the normed state.
    norm_before_fc: bool = False  # Whether one norm covers all the taps before they are fused.
    fc_norm: bool = False  # Whether each tap has a norm of its own before they are fused.
    norm_output: bool = False  # Whether the next step gets the state after the final norm.
    # If this is false, there is no `fc`, and the only tap is the target's state after its final norm.
    use_aux_hidden_state: bool = Field(True, exclude=True)
    adds_one: bool = Field(False, exclude=True)  # Whether the taps are the ids in `eagle_config`, plus 1.

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        raw = checkpoint.config
        if "Eagle3" in architecture_of(raw) or raw.get("draft_vocab_size"):
            return True
        # Some configs describe a plain Llama of one layer. Only the tensors' names tell those apart.
        names = checkpoint.tensors_of_either_format() if raw.get("num_hidden_layers") == 1 else {}
        return any(name.startswith("midlayer.") for name in names)

    @classmethod
    def complete(cls, name: str, raw: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
        if "ttt_length" in keys and keys["body"].num_hidden_layers > 1:
            raise unsupported(name, "DeepSpec's EAGLE-3 with more than one layer")
        defaults = {"norm_before_residual": bool(raw.get("speculators_model_type"))}  # This follows vLLM.
        ids = as_object(raw.get("eagle_config")).get(cls.taps_key) or ()
        fixed = {"is_causal": True, "adds_one": keys["taps"] == [layer + 1 for layer in ids]}
        if not keys.get("use_aux_hidden_state", True):
            fixed |= {"taps": None, "follows_transformers": True, "norm_before_fc": False, "fc_norm": False}
        return defaults | keys | fixed

    @classmethod
    def training_keys(cls, layout: str, unused_token: int) -> dict[str, Any]:
        norms = {"norm_before_residual": True, "norm_output": True, "norm_before_fc": False, "fc_norm": False}
        return {"num_hidden_layers": 1, **norms}

    def default_taps(self, num_layers: int) -> tuple[int, ...]:
        return (2, num_layers // 2, num_layers - 3) if self.use_aux_hidden_state else (num_layers,)

    def with_taps(self, num_layers: int) -> Self:
        """Ids that include the number of layers cannot name layers, so they are taps already.

        NVIDIA's third drafter for gpt-oss is written that way.
        """
        if self.adds_one and self.taps and max(self.taps) == num_layers + 1:
            return self.model_copy(update={"taps": tuple(tap - 1 for tap in self.taps), "adds_one": False})
        return super().with_taps(num_layers)

    @property
    def spare_tensors(self) -> str:
        return super().spare_tensors + ("" if self.use_aux_hidden_state else r"|(fc|input_norm)\..*")


class Eagle3(Chain):
    """The first layer attends over the token's embedding and the fused taps, side by side."""

    def __init__(self, config: Eagle3Config, scope: Scope, extras: Extras) -> None:
        super().__init__(config, scope, extras)
        width, eps, count = config.body.hidden_size, config.body.rms_norm_eps, len(self.taps)
        self.add_layers(scope, first_inputs=2 * width)
        if not config.use_aux_hidden_state:
            self.fc = None  # type: ignore[assignment]
        self.hidden_norm = RMSNorm(scope / "layers" / 0 / "hidden_norm", width, eps)
        self.input_norm = (
            RMSNorm(scope / "input_norm", count * config.tap_width, eps) if config.norm_before_fc else None
        )
        self.fc_norm = nnx.List(
            [RMSNorm(scope / "fc_norm" / i, config.tap_width, eps) for i in range(count * config.fc_norm)]
        )

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        fuse, *step = super().reads(tables, num_drafts)
        return [fuse, *step * num_drafts]

    def fuse(self, features: Array, live: Array) -> Array:
        if self.input_norm:
            features = self.input_norm(features, live)
        if self.config.fc_norm:
            taps = zip(jnp.split(features, len(self.taps), axis=1), self.fc_norm, strict=True)
            features = jnp.concatenate([norm(x, live) for x, norm in taps], axis=1)
        return self.fc(features, live) if self.fc else features

    def forward(
        self, tables: Tables, tokens: Array, state: Array, step: Pass, as_context: bool = False
    ) -> Array:
        normed, live = self.hidden_norm(state, step.live), step.live
        x = normed if self.config.norm_before_residual else state
        for index, layer in enumerate(self.layers):
            inputs = layer.input_layernorm(x if index else self.embed(tables, tokens, live), live)
            inputs = inputs if index else jnp.concatenate([inputs, normed], axis=1)
            if as_context and layer is self.layers[-1]:
                layer.mixer.store_kv(inputs, step)
            else:
                x = layer(x, step, inputs)
        return x

    def predict(self, tables: Tables, x: Array, live: Array) -> tuple[Array, Array]:
        final = self.norm(x, live)
        return self.head(tables, final, live), final if self.config.norm_output else x


_FORMAT = PublishedFormat(Eagle3Config, Eagle3)
METHOD = _FORMAT.method(recipe=Recipe(_FORMAT.initial_drafter))
