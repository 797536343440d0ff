"""Mixture-of-experts layers and their routers.

The experts are split by expert parallelism: each device holds a contiguous range of whole experts, and the
devices add up their results.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int
from pydantic import AliasChoices, Field, PositiveInt

from specjax.checkpoint import Cut
from specjax.layers.basic import Linear, Scope
from specjax.layers.config import DecoderConfig
from specjax.layers.mlp import Gate, GatedMLP
from specjax_kernels import Backend, Norm


class ExpertsConfig(DecoderConfig):
    """The config fields of a mixture of experts. The families have different names for the first two."""

    num_experts: int = Field(
        0, ge=0, validation_alias=AliasChoices("num_experts", "n_routed_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts_per_tok", "top_k_experts")
    )
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1

    @property
    def divided(self) -> dict[str, int]:
        return super().divided | ({"experts": self.num_experts} if self.num_experts else {})

    def problems(self) -> dict[str, bool]:
        reachable = self.num_experts // self.n_group * self.topk_group
        return super().problems() | {
            f"num_experts_per_tok exceeds the {reachable} experts that a token can reach": self.num_experts
            > 0
            and reachable < self.num_experts_per_tok,
            "n_group must divide the experts, and be at least topk_group": self.num_experts % self.n_group > 0
            or self.topk_group > self.n_group,
        }


def _add_up(terms: Array) -> Array:
    """Sum along the second axis, in an order that does not depend on the batch."""
    first, *rest = jnp.unstack(terms, axis=1)
    return sum(rest, first)


def _swiglu(both: Array) -> Array:
    gate, up = jnp.split(both, 2, axis=1)
    return jax.nn.silu(gate) * up


def route_by_softmax(ops: Backend, logits: Float[Array, "T E"], config: ExpertsConfig) -> tuple[Array, Array]:
    """Return each row's top-k experts and their softmax weights."""
    best, ids = ops.best_few(logits, config.num_experts_per_tok)
    weights = jnp.exp(best - best[:, :1])
    total = _add_up(weights) if config.norm_topk_prob else jnp.exp(logits - best[:, :1]).sum(axis=1)
    return ids, weights / total[:, None]


def route_by_sigmoid(
    ops: Backend, logits: Float[Array, "T E"], bias: Array, config: ExpertsConfig
) -> tuple[Array, Array]:
    """Return each row's experts and their weights, as DeepSeek-V3's router chooses them.

    The bias affects which experts are chosen, but not their weights. The choice is limited to the
    `topk_group` groups whose best two experts have the highest total score.
    """
    scores = jax.nn.sigmoid(logits)
    biased = (scores + bias).reshape(len(scores), config.n_group, -1)
    if config.topk_group < config.n_group:
        _, groups = ops.best_few(
            ops.best_few(biased, min(2, biased.shape[2]))[0].sum(axis=2), config.topk_group
        )
        biased = jnp.where(
            (groups[..., None] == jnp.arange(config.n_group)).any(axis=1)[..., None], biased, -jnp.inf
        )
    _, ids = ops.best_few(biased.reshape(scores.shape), config.num_experts_per_tok)
    weights = jnp.take_along_axis(scores, ids, axis=1)
    if config.norm_topk_prob:
        weights /= _add_up(weights)[:, None] + 1e-20
    return ids, weights * config.routed_scaling_factor


class Experts(nnx.Module):
    """The routed experts that one device holds, as two stacks of matrices for `grouped_linear`.

    With `bias`, each expert adds a bias after both of its matrices.
    """

    def __init__(
        self, scope: Scope, config: ExpertsConfig, gate: Gate | None = None, bias: bool = False
    ) -> None:
        count, width, hidden = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.ops, self.split, self.gate, self.count = (
            scope.ops,
            scope.split,
            gate or _swiglu,
            count // scope.split.count,
        )
        cut, usage = Cut(None, (scope.split.count,)), config.num_experts_per_tok / count

        def matrices(shape: tuple[int, int], *kinds: str) -> nnx.Param[Any]:
            shapes = {f"{index}.{kind}_proj.weight": shape for index in range(count) for kind in kinds}
            return scope.param("matrix", shapes, cut, groups=self.count, usage=usage)

        def biases(size: int, kind: str) -> nnx.Param[Any]:
            shapes = {f"{index}.{kind}_proj.bias": (size,) for index in range(count)}
            return scope.param("vector", shapes, cut, usage=usage)

        self.gate_up_proj, self.down_proj = (
            matrices((hidden, width), "gate", "up"),
            matrices((width, hidden), "down"),
        )
        self.gate_up_bias = biases(2 * hidden, "gate_up") if bias else None
        self.down_bias = biases(width, "down") if bias else None

    def __call__(self, x: Array, ids: Int[Array, "T k"], weights: Float[Array, "T k"], live: Array) -> Array:
        """Return the weighted sum of the chosen experts' outputs, over the experts on this device."""
        own = jnp.where(jnp.arange(len(x))[:, None] < live, self.split.local(ids, self.count), self.count)
        rows, counts, places = self.ops.sort_by_group(own, self.count)
        both = self.ops.grouped_linear(x[rows], self.gate_up_proj.get_value(), counts)
        if self.gate_up_bias is not None:
            # Each sorted row finds its expert among its token's choices. A scatter would cost a launch.
            is_here = places[rows] == jnp.arange(len(rows))[:, None]
            both += self._of_experts(self.gate_up_bias, _add_up(jnp.where(is_here, own[rows], 0)))
        hidden = self.gate(both).astype(x.dtype)
        results = self.ops.grouped_linear(hidden, self.down_proj.get_value(), counts)[places]
        if self.down_bias is not None:
            results += self._of_experts(self.down_bias, own)
        return _add_up(jnp.where(own[..., None] < self.count, results, 0) * weights[..., None]).astype(
            x.dtype
        )

    def _of_experts(self, biases: nnx.Param[Any], experts: Array) -> Array:
        return biases.get_value().reshape(self.count, -1)[experts]


class MixtureMLP(nnx.Module):
    """A router and its experts, with an optional `shared` expert that every token uses.

    `biased` selects DeepSeek's sigmoid router. `shared_gate` puts Qwen3.5's sigmoid gate on the shared
    expert.
    """

    def __init__(
        self,
        scope: Scope,
        config: ExpertsConfig,
        shared: GatedMLP | None = None,
        *,
        biased: bool = False,
        shared_gate: bool = False,
        gate: Gate | None = None,
        float32_router: bool = False,
    ) -> None:
        self.ops, self.split, self.config, self.shared = scope.ops, scope.split, config, shared
        self.float32_router = float32_router
        outputs = {"gate": config.num_experts} | ({"shared_expert_gate": 1} if shared_gate else {})
        self.router = Linear(
            scope, config.hidden_size, outputs, role="float32" if float32_router else "sensitive"
        )
        self.bias = (
            scope.param("vector", {"gate.e_score_correction_bias": (config.num_experts,)}) if biased else None
        )
        self.experts = Experts(scope / "experts", config, gate)

    def __call__(self, x: Array, norm: Norm, live: Array) -> Array:
        """Return `x + mlp(norm(x))`."""
        normed, config = self.ops.rms_norm(x, norm, live=live), self.config
        routed = normed.astype(jnp.float32) if self.float32_router else normed
        logits, shared_gate = jnp.split(
            self.router.share(routed, live, dtype=jnp.float32), [config.num_experts], axis=1
        )
        if self.bias is None:
            total = self.experts(normed, *route_by_softmax(self.ops, logits, config), live)
        else:
            total = self.experts(
                normed, *route_by_sigmoid(self.ops, logits, self.bias.get_value(), config), live
            )
        if self.shared:
            shared = self.shared.share(normed, live)
            total += (shared * jax.nn.sigmoid(shared_gate)).astype(x.dtype) if shared_gate.size else shared
        return x + self.split.sum(total)
