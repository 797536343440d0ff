"""Filling a model's placeholders from a checkpoint, one device's share of one tensor at a time."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoint.tensors import Tensors
from specjax.errors import CheckpointError
from specjax.progress import progress_bar
from specjax_kernels import Backend, Format, Placement, Weight, outline, stored_bytes

Module = TypeVar("Module")


class Cut(NamedTuple):
    """How tensors are shared out. With fewer pieces than devices, neighbours hold the same one."""

    axis: int
    pieces: tuple[int, ...]  # For each part.


@dataclass(frozen=True)
class Stored:
    """Stands for a weight that is not loaded yet: the named tensors, joined along their first axis."""

    parts: dict[str, tuple[int, ...]]
    role: Literal["vector", "matrix", "vocabulary"]
    cut: Cut | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """On one device."""
        shapes = [[edge.stop - edge.start for edge in index] for index in self.slices(0, 1).values()]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def slices(self, device: int, devices: int) -> dict[str, tuple[slice, ...]]:
        """A device's piece of each part. A vocabulary's last piece may run past the end."""
        result = {}
        for number, (name, shape) in enumerate(self.parts.items()):
            index = [slice(0, size) for size in shape]
            if self.cut:
                axis, pieces = self.cut.axis, self.cut.pieces[number]
                size, piece = -(-shape[axis] // pieces), device * pieces // devices
                index[axis] = slice(piece * size, (piece + 1) * size)
            result[name] = tuple(index)
        return result


class Precision(NamedTuple):
    dtype: str
    quantization: str | None

    def format(self, stored: Stored) -> Format:
        if self.quantization and stored.role == "vocabulary":
            return "int8"  # Four bits in the head cost far more quality than they save time.
        return cast(Format, self.quantization or self.dtype)

    def bytes(self, stored: Stored) -> int:
        if stored.role == "vector":
            return 4 * math.prod(stored.shape)
        return stored_bytes(stored.shape, self.format(stored))


def _placeholders(module: object) -> list[Stored]:
    return [leaf for leaf in jax.tree.leaves(module) if isinstance(leaf, Stored)]


def tensor_shapes(module: object) -> dict[str, tuple[int, ...]]:
    """The tensors that `module` needs."""
    return {name: shape for stored in _placeholders(module) for name, shape in stored.parts.items()}


def weight_bytes(module: object, precision: Precision) -> int:
    """The memory that `module` will take on each device."""
    return sum(map(precision.bytes, _placeholders(module)))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_tensors(module: object, name: str, found: Tensors, spare: str) -> None:
    """Refuse a checkpoint unless it has just what `module` needs, but for tensors that match `spare`."""
    wanted = tensor_shapes(module)
    advice = "Check that config.json and the weights come from the same model."
    if missing := [tensor for tensor in wanted if tensor not in found]:
        raise CheckpointError(f"{name} lacks tensors that its config calls for: {_some(missing)}. {advice}")
    if unused := [tensor for tensor in found if tensor not in wanted and not re.fullmatch(spare, tensor)]:
        raise CheckpointError(f"{name} has tensors that its config does not use: {_some(unused)}. {advice}")
    for tensor, shape in wanted.items():
        info = found[tensor]
        if info.shape != shape:
            raise CheckpointError(
                f"{tensor} of {name} has shape {info.shape}; its config gives {shape}. {advice}"
            )
        if info.dtype not in ("BF16", "F16", "F32"):
            raise CheckpointError(f"{tensor} of {name} is {info.dtype}. Use the model's unquantised release.")


def load_weights(
    module: Module,
    name: str,
    found: Tensors,
    ops: Backend,
    precision: Precision,
    spare: str,
    placement: Placement,
) -> Module:
    """Return `module` with its weights on the devices."""
    check_tensors(module, name, found, spare)

    def share(stored: Stored, device: int) -> Any:
        parts = [
            found[part].piece(index) for part, index in stored.slices(device, placement.split.count).items()
        ]
        array = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if missing := stored.shape[0] - len(array):
            array = np.pad(array, ((0, missing), (0, 0)))
        if stored.role == "vector":
            return jax.device_put(array.astype(np.float32))
        return ops.load_weight(array, precision.format(stored))

    with progress_bar(f"Loading {name}", weight_bytes(module, precision)) as advance:

        def load(leaf: object) -> object:
            if not isinstance(leaf, Stored):
                return placement.put(lambda _: jax.device_put(leaf), differs=False)
            advance(precision.bytes(leaf))
            return placement.put(functools.partial(share, leaf), differs=leaf.cut is not None)

        return jax.tree.map(load, module)


def imagine_weights(module: Module, precision: Precision, placement: Placement) -> Module:
    """Return `module` with the shapes that its weights would have on a GPU."""

    def imagine(leaf: object) -> object:
        if not isinstance(leaf, Stored):
            return placement.imagine(leaf, differs=False)
        shape: Any = leaf.shape
        vector = jax.ShapeDtypeStruct(shape, jnp.float32)
        return placement.imagine(
            vector if leaf.role == "vector" else outline(shape, precision.format(leaf)), leaf.cut is not None
        )

    return jax.tree.map(imagine, module)


def with_arrays(module: Module, arrays: dict[str, Any]) -> Module:
    """Return `module` with these arrays as its weights, for the reference ops. They may be traced."""

    def fill(leaf: object) -> object:
        if not isinstance(leaf, Stored):
            return leaf
        whole: Any = jnp.concatenate([arrays[name] for name in leaf.parts])
        return whole if leaf.role == "vector" else Weight(whole, None, whole.dtype.name, whole.shape)

    return jax.tree.map(fill, module)
