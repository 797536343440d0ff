"""The Gated DeltaNet layer, which is the linear attention of Qwen3.5."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from specjax.checkpoint import Cut
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims, Recurrence
from specjax.layers.config import DecoderConfig
from specjax_kernels import DeltaParams, Norm


class DeltaConfig(DecoderConfig):
    """The config fields of a model with DeltaNet layers."""

    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    @property
    def divided(self) -> dict[str, int]:
        return super().divided | {"DeltaNet key heads": self.linear_num_key_heads}

    def problems(self) -> dict[str, bool]:
        uneven = self.linear_num_value_heads % self.linear_num_key_heads > 0
        return super().problems() | {"linear_num_key_heads must divide linear_num_value_heads": uneven}


def _as_taps(weight: Any) -> Any:
    return weight[:, 0].T


def _as_rates(logs: Any) -> Any:
    return -jnp.exp(logs)


class GatedDeltaNet(nnx.Module):
    """The projections and the output norm around the `delta_net` op, for the heads that one device holds.

    `specjax_kernels.reference.delta` explains the op and how its state copes with rejected drafts.
    """

    def __init__(self, scope: Scope, config: DeltaConfig, claims: CacheClaims) -> None:
        heads, dim, value_dim = (
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        width, taps, devices = config.hidden_size, config.linear_conv_kernel_dim, scope.split.count
        sections = *[config.linear_num_key_heads * dim] * 2, heads * value_dim
        channels, by_head = sum(sections), (devices,)
        own_width, dtype = (channels + 2 * heads) // devices, scope.ops.activation_dtype(scope.dtype)
        self.layer = claims.claim_recurrent(
            Recurrence(heads // devices, dim, value_dim, taps, own_width, dtype)
        )

        self.in_proj_qkv = Linear(
            scope, width, {"in_proj_qkv": channels}, pieces=3 * by_head, sections=sections
        )
        self.in_proj_z = Linear(scope, width, {"in_proj_z": sections[2]}, pieces=by_head)
        gates = {"in_proj_b": heads, "in_proj_a": heads}
        self.in_proj_ba = Linear(scope, width, gates, pieces=2 * by_head, role="sensitive")
        convolution = {"conv1d.weight": (channels, 1, taps)}
        self.taps = scope.param("vector", convolution, Cut(0, 3 * by_head, sections), arrange=_as_taps)
        self.rates = scope.param("vector", {"A_log": (heads,)}, Cut(0, by_head), arrange=_as_rates)
        self.biases = scope.param("vector", {"dt_bias": (heads,)}, Cut(0, by_head))
        self.norm = RMSNorm(replace(scope, centred_norms=False) / "norm", value_dim, config.rms_norm_eps)
        self.out_proj = Linear(scope, sections[2], {"out_proj": width}, sums=True)

    def __call__(self, x: Array, step: CachePass, norm: Norm, residual: Array) -> Array:
        qkv, gates, z = (
            part(x, step.live, norm=norm) for part in (self.in_proj_qkv, self.in_proj_ba, self.in_proj_z)
        )
        params = DeltaParams(self.taps.get_value(), self.rates.get_value(), self.biases.get_value())
        mixed = self.norm(step.recur(self.layer, jnp.concatenate([qkv, gates], axis=1), params), step.live)
        return self.out_proj(
            jnp.concatenate([z, mixed.reshape(z.shape)], axis=1), step.live, gated=True, residual=residual
        )
