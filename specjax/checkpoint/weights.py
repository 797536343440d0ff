"""Replacing a model's placeholders with weights from a checkpoint.

Only one device's share of one weight is read at a time, so the host never holds the whole model.
"""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoint.cache_scales import fit_cache_scales
from specjax.checkpoint.placeholders import Precision, Stored, placeholders, tensor_shapes, weight_bytes
from specjax.checkpoint.source import Checkpoint
from specjax.checkpoint.tensors import FLOATS, Index, Tensors
from specjax.checkpoint.weight_cache import WeightCache
from specjax.errors import CheckpointError
from specjax.progress import progress_bar
from specjax_kernels import Backend, Format, Matrix, Placement, Weight, abstract_weight, format_for_width

Module = TypeVar("Module")


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _is_empty_bias(tensor: str, found: Tensors) -> bool:
    """Whether a tensor is one of the biases of zeros that AutoGPTQ adds to the layers that it quantises."""
    weight = found.get(tensor.removesuffix("bias") + "weight")
    return bool(weight and weight.format) and not found[tensor].read().any()


def check_tensors(module: object, name: str, found: Tensors, spare: str) -> None:
    """Refuse a checkpoint whose tensors are not exactly those that `module` needs.

    Extra tensors are allowed if their names match the regular expression `spare`.
    """
    wanted = tensor_shapes(module)
    found = fit_cache_scales(name, found, wanted)
    advice = "Check that config.json and the weights come from the same model."
    if missing := [tensor for tensor in wanted if tensor not in found]:
        raise CheckpointError(
            f"{name} lacks tensors that its config calls for: {_first_few(missing)}. {advice}"
        )
    extra = (tensor for tensor in found if tensor not in wanted and not re.fullmatch(spare, tensor))
    if unused := [tensor for tensor in extra if not _is_empty_bias(tensor, found)]:
        raise CheckpointError(
            f"{name} has tensors that its config does not use: {_first_few(unused)}. {advice}"
        )
    for tensor, shape in wanted.items():
        info = found[tensor]
        if info.shape != shape:
            raise CheckpointError(
                f"{tensor} of {name} has shape {info.shape}; its config gives {shape}. {advice}"
            )
        if info.dtype not in FLOATS:
            raise CheckpointError(f"{tensor} of {name} is {info.dtype}, and has no scales. {advice}")


def _column_orders(stored: Stored, found: Tensors, pieces: list[tuple[str, Index]]) -> np.ndarray | None:
    """The `order` of the weight that is joined from these pieces of packed tensors."""
    # This looks at the other devices' experts too, because either all the shares have an order or none does.
    if all(found[name].read_order() is None for name in stored.parts):
        return None
    orders, each = [], len(pieces) // stored.groups
    for name, (_, columns) in pieces:
        order = found[name].read_order()
        orders.append(np.arange(columns.start, columns.stop) if order is None else order[columns])
    for i, (name, _) in enumerate(pieces):
        if not np.array_equal(orders[i], orders[first := i - i % each]):
            raise CheckpointError(
                f"{name} and {pieces[first][0]} run as one matrix, but their g_idx differ. Use a release "
                "that was quantised without desc_act."
            )
    return np.array(orders[::each], np.int32)


def read_share(
    stored: Stored, found: Tensors, format: Format | None, device: int = 0, devices: int = 1
) -> Matrix:
    """Read one device's share of a weight.

    The share stays packed if the checkpoint already has it in `format`. Otherwise it is an array of numbers.
    """

    def join(parts: list[np.ndarray]) -> np.ndarray:
        array = np.concatenate(parts) if len(parts) > 1 else parts[0]
        missing = stored.share_shape[0] - len(array)
        return np.pad(array, ((0, missing), (0, 0))) if missing else array

    slices = stored.slices(device, devices)
    pieces = [(found[name], index) for name, index in slices]
    if stored.can_stay_packed and all(
        info.format and format_for_width(info.format, stored.shape[1]) == format for info, _ in pieces
    ):
        packed = [info.read_packed(info.clip(index)) for info, index in pieces if info.read_packed]
        arrays = (join(list(parts)) for parts in zip(*(x.arrays for x in packed), strict=True))
        return replace(packed[0].with_arrays(*arrays), order=_column_orders(stored, found, slices))
    array = join([info.piece(index) for info, index in pieces])
    array = array.astype(np.float32) if stored.role == "vector" else array
    return np.ascontiguousarray(stored.arrange(array)) if stored.arrange else array


def load_weights(
    module: Module,
    name: str,
    found: Tensors,
    ops: Backend,
    precision: Precision,
    spare: str,
    placement: Placement,
    source: Checkpoint | None = None,
) -> Module:
    """Return `module` with its weights on the devices.

    If `found` are just the tensors of the checkpoint `source`, a CPU keeps the converted matrices on disk.
    """
    found = fit_cache_scales(name, found, tensor_shapes(module))
    check_tensors(module, name, found, spare)
    if any(info.format for info in found.values()):  # Random weights have no format, and follow the config.
        precision = precision._replace(packing=lambda tensor: found[tensor].format)
    size, cache = weight_bytes(module, precision), None
    if source and not source.dummy and ops.tiles_weights and placement.split.count == 1:
        recipe = [(x, precision.format(x)) for x in placeholders(module) if x.role != "vector"]
        settings = source.folder, precision.dtype, precision.quantization, type(module).__name__
        cache = WeightCache(settings, source.local_files(), (recipe, source.overrides), size)
    with jax.default_device(placement.devices[0]):
        kept = cache.load() if cache else None
    matrices, ready = [], iter(kept or ())

    def share(stored: Stored, device: int) -> Any:
        if stored.role == "vector":
            return jax.device_put(read_share(stored, found, None, device, placement.split.count))
        if kept:
            return next(ready)
        format = precision.format(stored)
        weight = ops.load_weight(
            read_share(stored, found, format, device, placement.split.count), format, stored.groups
        )
        matrices.extend([weight] if cache else [])
        return weight

    with progress_bar(f"Loading {name}", size) as advance:

        def load(leaf: object) -> object:
            if not isinstance(leaf, Stored):
                return placement.put(lambda _: jax.device_put(leaf), differs=False)
            advance(precision.bytes(leaf))
            return placement.put(functools.partial(share, leaf), differs=leaf.cut is not None)

        module = jax.tree.map(load, module)
        if cache and not kept:
            cache.save(matrices)
    return module


def abstract_weights(module: Module, precision: Precision, placement: Placement) -> Module:
    """Return `module` with the shapes that its weights would have on a GPU."""

    def abstract(leaf: object) -> object:
        if not isinstance(leaf, Stored):
            return placement.abstract(leaf, differs=False)
        shape: Any = leaf.shape
        vector = jax.ShapeDtypeStruct(shape, jnp.float32)
        return placement.abstract(
            vector if leaf.role == "vector" else abstract_weight(shape, precision.format(leaf)),
            leaf.cut is not None,
        )

    return jax.tree.map(abstract, module)


def with_arrays(module: Module, arrays: dict[str, Any]) -> Module:
    """Return `module` with these arrays, which JAX may be tracing, as weights for the reference ops."""

    def fill(leaf: object) -> object:
        if not isinstance(leaf, Stored):
            return leaf
        whole: Any = jnp.concatenate([arrays[name] for name in leaf.parts])
        whole = leaf.arrange(whole) if leaf.arrange else whole
        return whole if leaf.role == "vector" else Weight(whole, None, whole.dtype.name, whole.shape)

    return jax.tree.map(fill, module)
