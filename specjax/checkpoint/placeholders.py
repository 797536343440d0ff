"""What a model holds in place of its weights until they are loaded, and what those will cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp

from specjax.checkpoint.quantised import Packing
from specjax.checkpoint.tensors import Index
from specjax_kernels import BLOCK, Format, stored_bytes

# A vector stays float32. A sensitive matrix is small or decides much, and is never quantised.
# A float32 matrix is one that its model keeps in that type, whatever the type of the others.
Role = Literal["vector", "matrix", "sensitive", "float32", "vocabulary"]


class Cut(NamedTuple):
    """How tensors are shared out. With fewer pieces than devices, neighbours hold the same one."""

    axis: int | None  # None deals out whole tensors, in runs.
    pieces: tuple[int, ...]  # For each tensor or section.
    sections: tuple[int, ...] = ()  # The rows of each, where one tensor holds several that are cut apart.


@dataclass(frozen=True)
class Stored:
    """Stands for a weight that is not loaded yet: the named tensors, joined along their first axis."""

    parts: dict[str, tuple[int, ...]]
    role: Role
    cut: Cut | None = None
    arrange: Callable[[Any], Any] | None = None  # Makes the weight from a device's share. It may be traced.
    groups: int = 1  # The matrices in that weight, for `grouped_linear`.
    usage: float = 1.0  # The chance that a token needs a given one of them.

    @functools.cached_property
    def share_shape(self) -> tuple[int, ...]:
        shapes = [[edge.stop - edge.start for edge in index] for _, index in self.slices(0, 1)]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the weight on one device."""
        share = jax.ShapeDtypeStruct(self.share_shape, jnp.float32)
        return (jax.eval_shape(self.arrange, share) if self.arrange else share).shape

    @property
    def can_stay_packed(self) -> bool:
        splits_blocks = self.cut is not None and self.cut.axis == 1 and self.shape[1] % BLOCK > 0
        return self.role in ("matrix", "vocabulary") and self.arrange is None and not splits_blocks

    def slices(self, device: int, devices: int) -> list[tuple[str, Index]]:
        """A device's pieces. A vocabulary's last piece may run past the end."""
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
    dtype: str
    quantization: str | None
    packing: Packing | None = None  # What is quantised in the checkpoint stays as it is.

    def format(self, stored: Stored) -> Format:
        if self.packing and stored.can_stay_packed:
            formats = set(map(self.packing, stored.parts))
            if len(formats) == 1 and (format := formats.pop()):
                return format
        if stored.role == "float32":
            return "float32"
        if not self.quantization or stored.role == "sensitive":
            return cast(Format, self.dtype)
        # Four bits in the head cost far more quality than they save time.
        return "int8" if stored.role == "vocabulary" else cast(Format, self.quantization)

    def bytes(self, stored: Stored) -> int:
        if stored.role == "vector":
            return 4 * math.prod(stored.shape)
        return stored_bytes(stored.shape, self.format(stored))


def placeholders(module: object) -> list[Stored]:
    return [leaf for leaf in jax.tree.leaves(module) if isinstance(leaf, Stored)]


def tensor_shapes(module: object) -> dict[str, tuple[int, ...]]:
    """The tensors that `module` needs."""
    return {name: shape for stored in placeholders(module) for name, shape in stored.parts.items()}


def weight_bytes(module: object, precision: Precision, tokens: float = math.inf) -> int:
    """The memory that `module` will take on each device, or as much of it as a pass over `tokens` reads."""
    return sum(int(precision.bytes(x) * (1 - (1 - x.usage) ** tokens)) for x in placeholders(module))


def count_parameters(module: object) -> tuple[int, int]:
    """All of them, and those that one token uses."""
    usage = {name: stored.usage for stored in placeholders(module) for name in stored.parts}
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(module).items()}
    return sum(sizes.values()), round(sum(size * usage[name] for name, size in sizes.items()))
