"""Tensor parallelism: the mesh of devices that share one copy of a model.

`Placement` is the host's view, which puts arrays and functions on the mesh. `Split` is the view from one
device, for code that runs under `shard_map`. A single device is a mesh of one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

AXIS = "tensor"


@dataclass(frozen=True)
class Split:
    """The slicing and the collectives for an array that is split over `count` devices, under `shard_map`.

    The last axis is cut into equal, contiguous shards, one for each device. The last shard is padded if the
    axis does not divide evenly. `width` is always the size of one shard.
    """

    count: int = 1

    def first(self, width: int) -> Array | int:
        """Return the global index at which this device's shard starts."""
        return jax.lax.axis_index(AXIS) * width if self.count > 1 else 0

    def ids(self, width: int) -> Array:
        """Return the global indices of this device's shard."""
        return self.first(width) + jnp.arange(width)

    def local(self, ids: Array, width: int) -> Array:
        """Turn global indices into indices into this device's shard. An index outside it becomes `width`."""
        if self.count == 1:
            return ids
        index = ids - self.first(width)
        return jnp.where((index >= 0) & (index < width), index, width)

    def share(self, whole: Array) -> Array:
        """Return this device's shard of the last axis of `whole`."""
        if self.count == 1:
            return whole
        padded = jnp.pad(whole, [(0, 0)] * (whole.ndim - 1) + [(0, -whole.shape[-1] % self.count)])
        width = padded.shape[-1] // self.count
        return jax.lax.dynamic_slice_in_dim(padded, self.first(width), width, whole.ndim - 1)

    def own_rows(self, whole: Array) -> Array:
        """Return this device's shard of the first axis of `whole`."""
        return self.share(whole.T).T

    def whole_rows(self, x: Array) -> Array:
        """Turn a matrix that is split by columns into one that is split by rows, as `own_rows` splits it."""
        if self.count == 1:
            return x
        return jax.lax.all_to_all(jnp.pad(x, ((0, -len(x) % self.count), (0, 0))), AXIS, 0, 1, tiled=True)

    def hide_padding(self, logits: Array, total: int) -> Array:
        """Set to -inf the logits of the padding that follows a vocabulary of `total` tokens."""
        return (
            jnp.where(self.ids(logits.shape[-1]) < total, logits, -jnp.inf) if total % self.count else logits
        )

    def gather(self, x: Array) -> Array:
        """Join the shards of all devices along the last axis (an all-gather)."""
        return jax.lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True) if self.count > 1 else x

    def sum(self, x: Array) -> Array:
        """Add up `x` over the devices (an all-reduce)."""
        return jax.lax.psum(x, AXIS) if self.count > 1 else x


WHOLE = Split()  # For arrays that are not split.


@dataclass(frozen=True)
class Placement:
    """The mesh of devices on which one copy of a model runs, as the host sees it.

    An array that differs between the devices is stored as their own arrays joined along one axis.
    """

    mesh: Mesh | AbstractMesh

    @classmethod
    def on(cls, devices: Sequence[jax.Device]) -> Placement:
        return cls(Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,)))

    @classmethod
    def on_abstract_mesh(cls, count: int, arch: str, platform: str) -> Placement:
        """Return a placement on devices that the machine does not have, for which programs can be lowered."""
        device = AbstractDevice(arch, None, platform)
        return cls(AbstractMesh((count,), (AXIS,), (AxisType.Auto,), abstract_device=device))

    @property
    def split(self) -> Split:
        return Split(self.mesh.size)

    @property
    def devices(self) -> list[jax.Device]:
        return list(self.mesh.devices.flat) if isinstance(self.mesh, Mesh) else []

    def sharding(self, spec: P) -> Any:
        if self.mesh.size > 1:
            return NamedSharding(self.mesh, spec)
        return SingleDeviceSharding(self.devices[0]) if self.devices else None

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wrap `function` in `shard_map`, so that each device runs it on its own shards."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def put(self, make: Callable[[int], Any], differs: bool) -> Any:
        """Build a tree of arrays on the mesh. `make(i)` returns device i's arrays, on the default device.

        If `differs` is false, `make` runs once and every device gets a copy of its result.
        """
        trees = []
        for index, device in enumerate(self.devices if differs else self.devices[:1]):
            with jax.default_device(device):
                trees.append(jax.block_until_ready(make(index)))  # The host then holds one tree at a time.
        if self.mesh.size == 1:
            return trees[0]
        if not differs:
            return jax.device_put(trees[0], self.sharding(P()))

        def join(*arrays: Array) -> Array:
            shape = len(arrays) * len(arrays[0]), *arrays[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, self.sharding(P(AXIS)), list(arrays))

        return jax.tree.map(join, *trees)

    def abstract(self, tree: Any, differs: bool) -> Any:
        """Return the shapes and shardings that `put` would give, if `tree` held the arrays of one device."""

        def describe(array: Any) -> jax.ShapeDtypeStruct:
            shape = (self.mesh.size * array.shape[0], *array.shape[1:]) if differs else array.shape
            return jax.ShapeDtypeStruct(
                shape, array.dtype, sharding=self.sharding(P(AXIS) if differs else P())
            )

        return jax.tree.map(describe, tree)

    def copy(self, tree: Any) -> Any:
        """Copy arrays onto this placement from another that has as many devices."""
        return jax.tree.map(lambda array: jax.device_put(array, self.sharding(spec_of(array))), tree)


def spec_of(array: Any) -> P:
    """Return an array's partition spec. An array without one counts as replicated."""
    return getattr(getattr(array, "sharding", None), "spec", P())
