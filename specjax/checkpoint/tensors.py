"""Describing a checkpoint's tensors, and reading them from safetensors files on demand."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.errors import CheckpointError
from specjax_kernels import Format, Packed

Index = tuple[slice, ...]

DTYPES: dict[str, np.dtype[Any]] = {  # The keys are safetensors' names for the types.
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = "BF16", "F16", "F32"


class TensorInfo(NamedTuple):
    """A tensor's shape and type, with functions that read its data. The data itself is not held."""

    shape: tuple[int, ...]
    dtype: str  # A key of `DTYPES`.
    read: Callable[[], np.ndarray]
    read_slices: Callable[[Index], np.ndarray] | None = None  # None if it can only be read whole.
    # A quantised matrix has a format. `read` and `read_slices` then give its decoded values, and
    # `read_packed` gives a slice as it is stored. That slice's columns must start at the edge of a block.
    format: Format | None = None
    read_packed: Callable[[Index], Packed] | None = None
    file: Path | None = None
    # Gives the input that each packed column multiplies, or None if the columns are in their usual order.
    read_order: Callable[[], np.ndarray | None] = lambda: None

    @classmethod
    def of(cls, array: np.ndarray) -> TensorInfo:
        return cls(array.shape, DTYPE_NAMES[array.dtype], lambda: array)

    def clip(self, index: Index) -> Index:
        """Give each slice an explicit start and stop that lie within the tensor."""
        return tuple(slice(*edge.indices(size)[:2]) for edge, size in zip(index, self.shape, strict=True))

    def piece(self, index: Index) -> np.ndarray:
        """Read a slice of the tensor, without reading the rest if that is possible."""
        index = self.clip(index)
        if tuple(edge.stop - edge.start for edge in index) == self.shape or self.read_slices is None:
            return self.read()[index]
        return self.read_slices(index)


Tensors = dict[str, TensorInfo]


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """The offset at which a safetensors file's data starts, and the file's header.

    `safe_open` is called only to check the header against the file.
    """
    try:
        with safe_open(path, "np"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return 8 + size, json.loads(file.read(size))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`."
                ) from error
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}). Delete it and download it again."
        ) from error


def list_tensors(paths: list[Path]) -> Tensors:
    """List the tensors in these safetensors files, without reading their data."""
    tensors = {}
    for path in paths:
        start, header = _read_header(path)
        for name in sorted(header.keys() - {"__metadata__"}):
            shape, dtype = tuple(header[name]["shape"]), header[name]["dtype"]
            if dtype not in DTYPES:
                raise CheckpointError(
                    f"{name} in {path} is {dtype}, which specjax cannot read. Use another release."
                )
            offset = start + header[name]["data_offsets"][0]
            read = functools.partial(_read, path, offset, DTYPES[dtype], shape)
            tensors[name] = TensorInfo(shape, dtype, read, read, file=path)
    return tensors


def _read(
    path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], index: Index = ()
) -> np.ndarray:
    """Read a slice of a tensor, touching only its rows. safetensors' own NumPy reader lacks FP8."""
    if index:
        rows = range(shape[0])[index[0]]
        offset += rows.start * math.prod(shape[1:]) * dtype.itemsize
        shape, index = (len(rows), *shape[1:]), (slice(None), *index[1:])
    try:
        data = np.fromfile(path, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset)
        array = data.view(dtype).reshape(shape)
        return array[index] if index else array
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Check that nothing is changing it.") from error
