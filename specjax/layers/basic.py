"""Linear layers, embeddings and norms.

A layer is built with placeholders (`Stored`) that name the checkpoint's tensors, and the weights are loaded
into it afterwards.

The layers are written for one device of a tensor-parallel mesh. Between a column-parallel projection and the
row-parallel projection that follows it, each device has its own columns of the activations. Everywhere else
all devices have the same activations.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.checkpoint import Cut, Role, Stored
from specjax_kernels import WHOLE, Backend, Format, Norm, Split


@dataclass(frozen=True)
class Scope:
    """What a layer is built with: the prefix of its tensors' names, its ops, its dtypes and its sharding.

    `scope / "name"` is the scope of a submodule.
    """

    ops: Backend
    dtype: str
    kv_cache_dtype: str = "auto"
    split: Split = WHOLE  # How heads and MLPs are split over the devices.
    # How the vocabulary is split. A drafter uses the target's split, so that all logits are split alike.
    vocab_split: Split = WHOLE
    prefix: str = ""
    centred_norms: bool = False  # Whether the checkpoint stores each norm's weight minus 1.
    vocab_rows: int | None = None  # The target's vocab_size, for a draft model whose own is another.

    def __truediv__(self, name: str | int) -> Scope:
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def cache_dtype(self) -> jnp.dtype:
        return self.ops.cache_dtype(self.dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype)

    def param(
        self, role: Role, shapes: Mapping[str, tuple[int, ...]], cut: Cut | None = None, **details: Any
    ) -> nnx.Param[Any]:
        """Return a placeholder for the weight that is joined from the tensors named in `shapes`.

        `cut` says how the tensors are split over the devices. `details` are further fields of `Stored`.
        """
        parts = {self.prefix + name: shape for name, shape in shapes.items()}
        return nnx.Param(Stored(parts, role, cut if cut and max(cut.pieces) > 1 else None, **details))


def _plus_one(weight: Any) -> Any:
    return weight + 1


class RMSNorm(nnx.Module):
    """An RMS norm. If a matmul follows, pass `params` to it instead, so that one op does both."""

    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight = scope.param(
            "vector", {"weight": (width,)}, arrange=_plus_one if scope.centred_norms else None
        )
        self.ops, self.eps = scope.ops, eps

    @property
    def params(self) -> Norm:
        return Norm(self.weight.get_value(), self.eps)

    def __call__(self, x: Array, live: Array) -> Array:
        """Normalise the last axis of `x`, which is `[rows, width]` or `[rows, heads, width]`."""
        rows, live = x.reshape(-1, x.shape[-1]), live if x.ndim == 2 else live * x.shape[1]
        return self.ops.rms_norm(rows, self.params, live=live).reshape(x.shape)


class Linear(nnx.Module):
    """One or more projections of the same input, which run as one matrix.

    `outputs` maps each projection's name to its width.

    `pieces` makes the layer column-parallel. It gives the number of shards for the outputs of each
    projection, or for each of the `sections` of a single projection. `sums` makes the layer row-parallel: the
    inputs are split, and the devices add up their results.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        *,
        pieces: tuple[int, ...] | None = None,
        sections: tuple[int, ...] = (),
        sums: bool = False,
        role: Role = "matrix",
    ) -> None:
        self.ops, self.split = scope.ops, scope.split if sums else WHOLE
        by_output = Cut(0, pieces, sections) if pieces else None
        matrices = {f"{name}.weight": (n, inputs) for name, n in outputs.items()}
        self.weight = scope.param(role, matrices, Cut(1, (self.split.count,)) if sums else by_output)
        biases = {f"{name}.bias": (n,) for name, n in outputs.items()}
        self.bias = scope.param("vector", biases, by_output) if bias else None

    def __call__(
        self,
        x: Array,
        live: Array,
        *,
        gated: bool = False,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> Array:
        """Return `norm(gate(x)) @ weight.T + bias + residual`.

        If `gated` is set, `gate` is SwiGLU over the two halves of `x`. A row-parallel layer takes no `norm`.
        """
        bias = None if self.bias is None else self.bias.get_value()
        weight = self.weight.get_value()
        if self.split.count == 1:
            return self.ops.linear(x, weight, live=live, gated=gated, norm=norm, bias=bias, residual=residual)
        total = self.split.sum(self.share(x, live, gated=gated))
        return sum((term for term in (bias, residual) if term is not None), total).astype(x.dtype)

    def share(self, x: Array, live: Array, **options: Any) -> Array:
        """Return this device's product, without the bias and before any sum over the devices."""
        weight = self.weight.get_value()
        if weight.order is not None:  # A share of reordered columns has inputs from every device.
            halves = jnp.split(x, 1 + options.get("gated", False), axis=1)
            x = jnp.concatenate([self.split.gather(half) for half in halves], axis=1)
        return self.ops.linear(x, weight, live=live, **options)


class Vocabulary(nnx.Module):
    """A matrix with a row for each token: an embedding table, an output head, or both.

    Each device holds a contiguous shard of the tokens. With `scope.vocab_rows`, the checkpoint's `size` rows
    are cut to that number, or padded to it with zeros, as they load.
    """

    def __init__(self, scope: Scope, size: int, width: int, format: Format | None = None) -> None:
        self.ops, self.dtype = scope.ops, scope.ops.activation_dtype(scope.dtype)
        self.size, self.split = scope.vocab_rows or size, scope.vocab_split
        cut = Cut(0, (self.split.count,))
        self.weight = scope.param("vocabulary", {"weight": (size, width)}, cut, format=format)
        if self.size != size:  # A section that runs past the tensor's end is padded, as the last shard is.
            self.weight.set_value(replace(self.weight.get_value(), cut=cut._replace(sections=(self.size,))))

    def embed(self, tokens: Array, live: Array) -> Array:
        table = self.weight.get_value()
        if self.split.count == 1:
            return self.ops.embed(tokens, table, self.dtype, live=live)
        index = self.split.local(tokens, rows := table.shape[0])
        found = self.ops.embed(jnp.minimum(index, rows - 1), table, self.dtype, live=live)
        return self.split.sum(jnp.where(index[:, None] < rows, found, 0))

    def logits(self, hidden: Array, live: Array) -> Array:
        """Return the float32 logits of this device's shard of the vocabulary."""
        logits = self.ops.linear(hidden, self.weight.get_value(), live=live, dtype=jnp.float32)
        return self.split.hide_padding(logits, self.size)
