"""Placeholders for a model's weights, which give their shapes and memory before anything is loaded.

A model is first built with a `Stored` in place of each weight. Memory planning works from these placeholders,
and `weights.py` then replaces them with arrays.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp

from specjax.checkpoint.declared import Packing
from specjax.checkpoint.tensors import Index
from specjax.config.base import CALIBRATED
from specjax_kernels import BLOCK, Format, format_for_width, stored_bytes

# A weight's role decides its precision:
# - A "vector" stays float32.
# - A "matrix" takes the engine's dtype or quantisation.
# - A "sensitive" matrix is small or has a large effect, as a router does, and is never quantised.
# - A "float32" matrix is one that its model keeps in float32, whatever the type of the others.
# - A "vocabulary" matrix is the embedding or the output head. Any quantisation makes it int8.
Role = Literal["vector", "matrix", "sensitive", "float32", "vocabulary"]


class Cut(NamedTuple):
    """How a weight is split across devices for tensor parallelism.

    If there are fewer pieces than devices, neighbouring devices hold the same piece.
    """

    axis: int | None  # The axis to split. With None, each device gets a run of whole tensors.
    pieces: tuple[int, ...]  # The number of pieces that each tensor, or each section, is split into.
    sections: tuple[int, ...] = ()  # The row counts of the matrices that one tensor fuses, each split alone.


@dataclass(frozen=True)
class Stored:
    """A placeholder for a weight that is not loaded yet.

    The weight is one or more of the checkpoint's tensors, joined along their first axis. A device's share is
    the part of those tensors that the device holds.
    """

    parts: dict[str, tuple[int, ...]]  # The name and shape of each tensor.
    role: Role
    cut: Cut | None = None
    arrange: Callable[[Any], Any] | None = None  # Turns a device's share into the weight. JAX may trace it.
    groups: int = 1  # The number of matrices that the weight stacks, for `grouped_linear`.
    usage: float = 1.0  # The chance that a token needs a given one of those matrices.
    format: Format | None = None  # A format that overrides the checkpoint's and the settings'.

    @functools.cached_property
    def share_shape(self) -> tuple[int, ...]:
        """The shape of one device's share, before `arrange`."""
        shapes = [[edge.stop - edge.start for edge in index] for _, index in self.slices(0, 1)]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight on one device, after `arrange`."""
        share = jax.ShapeDtypeStruct(self.share_shape, jnp.float32)
        return (jax.eval_shape(self.arrange, share) if self.arrange else share).shape

    @property
    def can_stay_packed(self) -> bool:
        """Whether the weight can keep the checkpoint's quantised form, without being decoded first."""
        splits_blocks = self.cut is not None and self.cut.axis == 1 and self.shape[1] % BLOCK > 0
        return self.role in ("matrix", "vocabulary") and self.arrange is None and not splits_blocks

    def slices(self, device: int, devices: int) -> list[tuple[str, Index]]:
        """The tensor and the slice of each piece that a device holds.

        A vocabulary need not divide evenly, so its last slice may run past the end of the tensor.
        """
        whole = [(name, tuple(slice(0, size) for size in shape)) for name, shape in self.parts.items()]
        if self.cut is None:
            return whole
        axis, pieces, sections = self.cut
        if axis is None:
            size = len(whole) // pieces[0]
            return whole[device * size : (device + 1) * size]
        if sections:
            [(name, index)], edges = whole, itertools.pairwise([0, *itertools.accumulate(sections)])
            whole = [(name, (slice(*edge), *index[1:])) for edge in edges]
        result = []
        for (name, index), count in zip(whole, pieces, strict=True):
            size = -(-(index[axis].stop - index[axis].start) // count)
            start = index[axis].start + device * count // devices * size
            result.append((name, (*index[:axis], slice(start, start + size), *index[axis + 1 :])))
        return result


class Precision(NamedTuple):
    """The settings that decide each weight's format on the device."""

    dtype: str
    quantization: str | None
    packing: Packing | None = None  # The formats of the checkpoint's quantised tensors, which are kept.

    def format(self, stored: Stored) -> Format:
        if stored.format:
            return stored.format
        if self.packing and stored.can_stay_packed:
            declared = set(map(self.packing, stored.parts))
            formats = {format and format_for_width(format, stored.shape[1]) for format in declared}
            if len(formats) == 1 and (format := formats.pop()):
                return format
        if stored.role == "float32":
            return "float32"
        if self.quantization in (None, *CALIBRATED) or stored.role == "sensitive":
            return cast(Format, self.dtype)
        # A 4-bit output head would lose much quality and save little time.
        return "int8" if stored.role == "vocabulary" else cast(Format, self.quantization)

    def bytes(self, stored: Stored) -> int:
        """The memory that a weight takes on one device."""
        if stored.role == "vector":
            return 4 * math.prod(stored.shape)
        return stored_bytes(stored.shape, self.format(stored))


def placeholders(module: object) -> list[Stored]:
    return [leaf for leaf in jax.tree.leaves(module) if isinstance(leaf, Stored)]


def tensor_shapes(module: object) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor that `module` needs from its checkpoint."""
    return {name: shape for stored in placeholders(module) for name, shape in stored.parts.items()}


def weight_bytes(module: object, precision: Precision, tokens: float = math.inf) -> int:
    """The bytes that the weights of `module` take on each device.

    With `tokens`, it is the bytes that a pass over that many tokens is expected to read, which leaves out the
    experts that no token picks.
    """
    return sum(int(precision.bytes(x) * (1 - (1 - x.usage) ** tokens)) for x in placeholders(module))


def count_parameters(module: object) -> tuple[int, int]:
    """The number of parameters in total, and the number that one token uses."""
    usage = {name: stored.usage for stored in placeholders(module) for name in stored.parts}
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(module).items()}
    return sum(sizes.values()), round(sum(size * usage[name] for name, size in sizes.items()))
