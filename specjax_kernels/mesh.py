"""The devices that share one copy of a model: as the host sees them, and as each of them sees the rest."""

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
    """For code under `shard_map`. What is split lies in equal runs of its last axis, the last padded."""

    count: int = 1

    def first(self, width: int) -> Array | int:
        """Where this device's run starts, if each has `width`."""
        return jax.lax.axis_index(AXIS) * width if self.count > 1 else 0

    def ids(self, width: int) -> Array:
        return self.first(width) + jnp.arange(width)

    def local(self, ids: Array, width: int) -> Array:
        """Indices into this device's run; `width` for those that lie in another's."""
        if self.count == 1:
            return ids
        index = ids - self.first(width)
        return jnp.where((index >= 0) & (index < width), index, width)

    def share(self, whole: Array) -> Array:
        if self.count == 1:
            return whole
        padded = jnp.pad(whole, [(0, 0)] * (whole.ndim - 1) + [(0, -whole.shape[-1] % self.count)])
        width = padded.shape[-1] // self.count
        return jax.lax.dynamic_slice_in_dim(padded, self.first(width), width, whole.ndim - 1)

    def own_rows(self, whole: Array) -> Array:
        """This device's run of the first axis."""
        return self.share(whole.T).T

    def whole_rows(self, x: Array) -> Array:
        """From a run of every row's columns to all the columns of `own_rows`."""
        if self.count == 1:
            return x
        return jax.lax.all_to_all(jnp.pad(x, ((0, -len(x) % self.count), (0, 0))), AXIS, 0, 1, tiled=True)

    def hide_padding(self, logits: Array, total: int) -> Array:
        return (
            jnp.where(self.ids(logits.shape[-1]) < total, logits, -jnp.inf) if total % self.count else logits
        )

    def gather(self, x: Array) -> Array:
        return jax.lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True) if self.count > 1 else x

    def sum(self, x: Array) -> Array:
        return jax.lax.psum(x, AXIS) if self.count > 1 else x


WHOLE = Split()


@dataclass(frozen=True)
class Placement:
    """An array that differs between the devices is their own arrays joined along one axis."""

    mesh: Mesh | AbstractMesh

    @classmethod
    def on(cls, devices: Sequence[jax.Device]) -> Placement:
        return cls(Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,)))

    @classmethod
    def on_abstract_mesh(cls, count: int, arch: str, platform: str) -> Placement:
        """Devices that are not there. Programs can be lowered for them."""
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
        if self.mesh.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def put(self, make: Callable[[int], Any], differs: bool) -> Any:
        """`make(i)` gives device i's arrays, on the default device. It runs once unless they differ."""
        trees = []
        for index, device in enumerate(self.devices if differs else self.devices[:1]):
            with jax.default_device(device):
                trees.append(jax.block_until_ready(make(index)))  # So that the host holds one at a time.
        if self.mesh.size == 1:
            return trees[0]
        if not differs:
            return jax.device_put(trees[0], self.sharding(P()))

        def join(*arrays: Array) -> Array:
            shape = len(arrays) * len(arrays[0]), *arrays[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, self.sharding(P(AXIS)), list(arrays))

        return jax.tree.map(join, *trees)

    def abstract(self, tree: Any, differs: bool) -> Any:
        """The shapes that `put` would give for one device's `tree`."""

        def describe(array: Any) -> jax.ShapeDtypeStruct:
            shape = (self.mesh.size * array.shape[0], *array.shape[1:]) if differs else array.shape
            return jax.ShapeDtypeStruct(
                shape, array.dtype, sharding=self.sharding(P(AXIS) if differs else P())
            )

        return jax.tree.map(describe, tree)

    def copy(self, tree: Any) -> Any:
        """Arrays from another placement of this size."""
        return jax.tree.map(lambda array: jax.device_put(array, self.sharding(spec_of(array))), tree)


def spec_of(array: Any) -> P:
    return getattr(getattr(array, "sharding", None), "spec", P())
