"""The pre-norm decoder layer that most families use."""

from __future__ import annotations

from typing import Any

from flax import nnx
from jax import Array
from jaxtyping import Float

from specjax.layers.attention import Pass
from specjax.layers.basic import RMSNorm, Scope
from specjax.layers.config import DecoderConfig


class DecoderLayer(nnx.Module):
    """A mixer and then an MLP, each with a norm before it and a residual connection around it.

    The mixer is the part that combines positions, such as attention or DeltaNet. `mixer` is called like
    `Attention`, and `mlp` like `GatedMLP`.
    """

    def __init__(self, scope: Scope, config: DecoderConfig, mixer: Any, mlp: Any) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.mixer, self.mlp = mixer, mlp
        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, eps)
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, eps)

    def __call__(
        self, x: Float[Array, "T D"], step: Pass, inputs: Array | None = None
    ) -> Float[Array, "T D"]:
        """Run the layer. If `inputs` is given, the mixer reads it instead of the normalised `x`."""
        if inputs is None:
            x = self.mixer(x, step, self.input_layernorm.params, x)
        else:
            x = self.mixer(inputs, step, None, x)
        return self.mlp(x, self.post_attention_layernorm.params, step.live)
