"""EAGLE-3: a small decoder over three or more of the target's states, and the next token."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.drafters.chain import Chain
from specjax.drafters.formats.reading import DrafterConfig
from specjax.drafters.tapped import Extras
from specjax.layers.attention import Pass
from specjax.layers.basic import RMSNorm, Scope
from specjax.models import Tables


class Eagle3(Chain):
    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras) -> None:
        super().__init__(config, scope, extras)
        width, eps, count = config.body.hidden_size, config.body.rms_norm_eps, len(self.taps)
        self.add_layers(scope, first_inputs=2 * width)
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
        return self.fc(features, live)

    def forward(
        self, tables: Tables, tokens: Array, state: Array, step: Pass, as_context: bool = False
    ) -> Array:
        normed, live = self.hidden_norm(state, step.live), step.live
        x = normed if self.config.norm_before_residual else state
        for index, layer in enumerate(self.layers):
            inputs = layer.input_layernorm(x if index else self.embed(tables, tokens, live), live)
            inputs = inputs if index else jnp.concatenate([inputs, normed], axis=1)
            if as_context and layer is self.layers[-1]:
                layer.mixer.remember(inputs, step)
            else:
                x = layer(x, step, inputs)
        return x

    def predict(self, tables: Tables, x: Array, live: Array) -> tuple[Array, Array]:
        final = self.norm(x, live)
        return self.head(tables, final, live), final if self.config.norm_output else x
