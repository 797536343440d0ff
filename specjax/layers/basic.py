"""Linear maps, embeddings and norms, built with placeholders for the checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.checkpoint import Stored
from specjax_kernels import Backend, Norm


@dataclass(frozen=True)
class Scope:
    """Where a module's tensors lie in the checkpoint, and what it runs on."""

    ops: Backend
    dtype: str
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Scope:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def param(
        self, role: Literal["vector", "matrix", "vocabulary"], shapes: Mapping[str, tuple[int, ...]]
    ) -> nnx.Param[Any]:
        return nnx.Param(Stored({self.prefix + name: shape for name, shape in shapes.items()}, role))


class RMSNorm(nnx.Module):
    """Only the parameters: the op that consumes the normalised rows applies them."""

    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight = scope.param("vector", {"weight": (width,)})
        self.eps = eps

    @property
    def params(self) -> Norm:
        return Norm(self.weight.get_value(), self.eps)


class Linear(nnx.Module):
    """One or more projections of the same input (name -> width), run as one matrix."""

    def __init__(self, scope: Scope, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> None:
        self.ops = scope.ops
        self.weight = scope.param("matrix", {f"{name}.weight": (n, inputs) for name, n in outputs.items()})
        biases = {f"{name}.bias": (n,) for name, n in outputs.items()}
        self.bias = scope.param("vector", biases) if bias else None

    def __call__(
        self,
        x: Array,
        live: Array,
        *,
        gated: bool = False,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> Array:
        bias = None if self.bias is None else self.bias.get_value()
        weight = self.weight.get_value()
        return self.ops.linear(x, weight, live=live, gated=gated, norm=norm, bias=bias, residual=residual)


class Vocabulary(nnx.Module):
    """A row for each token: an embedding table, an output head, or both."""

    def __init__(self, scope: Scope, size: int, width: int) -> None:
        self.ops, self.dtype = scope.ops, scope.ops.activation_dtype(scope.dtype)
        self.weight = scope.param("vocabulary", {"weight": (size, width)})

    def embed(self, tokens: Array, live: Array) -> Array:
        return self.ops.embed(tokens, self.weight.get_value(), self.dtype, live=live)

    def logits(self, hidden: Array, live: Array) -> Array:
        return self.ops.linear(hidden, self.weight.get_value(), live=live, dtype=jnp.float32)
