"""The gated MLP of a decoder layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.layers.basic import Linear, Scope
from specjax.layers.config import DecoderConfig
from specjax_kernels import Norm

# An activation. Its input holds the gate projection followed by the up projection. Where a `Gate` is
# optional, None means SwiGLU.
Gate = Callable[[Array], Array]


@dataclass(frozen=True)
class ClampedSwiglu:
    """A `Gate`: SwiGLU with its inputs clamped to `limit`.

    With `interleaved`, the columns of its input alternate between the gate and the up projection.
    """

    alpha: float
    limit: float
    interleaved: bool = False

    def __call__(self, both: Array) -> Array:
        both = both.clip(max=self.limit)
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else jnp.split(both, 2, axis=1)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up.clip(min=-self.limit) + 1)


class GatedMLP(nnx.Module):
    """An MLP whose gate and up projections run as one matrix. Its hidden width is split over the devices."""

    def __init__(
        self, scope: Scope, config: DecoderConfig, hidden: int | None = None, gate: Gate | None = None
    ) -> None:
        width, hidden, bias = config.hidden_size, hidden or config.intermediate_size, config.mlp_bias
        self.gate, pieces = gate, (scope.split.count,) * 2
        self.gate_up_proj = Linear(
            scope, width, {"gate_proj": hidden, "up_proj": hidden}, bias, pieces=pieces
        )
        self.down_proj = Linear(scope, hidden, {"down_proj": width}, bias, sums=True)

    def __call__(self, x: Array, norm: Norm, live: Array) -> Array:
        """Return `x + mlp(norm(x))`."""
        return self.down_proj(self._hidden(x, live, norm), live, gated=self.gate is None, residual=x)

    def share(self, x: Array, live: Array, norm: Norm | None = None) -> Array:
        """Return this device's partial result of `mlp(norm(x))`, for a caller that does the all-reduce.

        The caller can add other partial results first, so that one all-reduce serves them all.
        """
        return self.down_proj.share(self._hidden(x, live, norm), live, gated=self.gate is None)

    def _hidden(self, x: Array, live: Array, norm: Norm | None) -> Array:
        both = self.gate_up_proj(x, live, norm=norm)
        return self.gate(both) if self.gate else both
