"""The tensors in a checkpoint's safetensors files."""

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

DTYPES: dict[str, np.dtype[Any]] = {  # By their names in safetensors.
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
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.
    read: Callable[[], np.ndarray]
    read_slices: Callable[[Index], np.ndarray] | None = None  # Where a part can be read alone.
    format: Format | None = None  # Of a quantised matrix, whose values the two above give.
    read_packed: Callable[[Index], Packed] | None = None  # Its columns must start at a whole block.
    file: Path | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> TensorInfo:
        return cls(array.shape, DTYPE_NAMES[array.dtype], lambda: array)

    def clip(self, index: Index) -> Index:
        return tuple(slice(*edge.indices(size)[:2]) for edge, size in zip(index, self.shape, strict=True))

    def piece(self, index: Index) -> np.ndarray:
        index = self.clip(index)
        if tuple(edge.stop - edge.start for edge in index) == self.shape or self.read_slices is None:
            return self.read()[index]
        return self.read_slices(index)


Tensors = dict[str, TensorInfo]


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and what it holds. The library checks all that against the file."""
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
    tensors = {}
    for path in paths:
        start, header = _read_header(path)
        for name in sorted(header.keys() - {"__metadata__"}):
            shape, dtype = tuple(header[name]["shape"]), header[name]["dtype"]
            if dtype not in DTYPES:
                raise CheckpointError(
                    f"{name} in {path} is {dtype}, which specjax cannot read. Use another release."
                )
            read = functools.partial(
                _read, path, start + header[name]["data_offsets"][0], DTYPES[dtype], shape
            )
            tensors[name] = TensorInfo(shape, dtype, read, read, file=path)
    return tensors


def _read(
    path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], index: Index = ()
) -> np.ndarray:
    """Only the rows that are asked for. safetensors' own NumPy reader has no FP8."""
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
