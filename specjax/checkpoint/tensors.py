"""The tensors in a checkpoint's safetensors files."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.errors import CheckpointError


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.
    read: Callable[[], np.ndarray]
    read_slices: Callable[[tuple[slice, ...]], np.ndarray] | None = None  # Where a part can be read alone.

    def piece(self, index: tuple[slice, ...]) -> np.ndarray:
        index = tuple(slice(*edge.indices(size)[:2]) for edge, size in zip(index, self.shape, strict=True))
        shape = tuple(edge.stop - edge.start for edge in index)
        if shape == self.shape or 0 in shape or self.read_slices is None:
            return self.read()[index]
        return self.read_slices(index)


Tensors = dict[str, TensorInfo]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "np")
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
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118  It is no dict.
                view = file.get_slice(name)
                read = functools.partial(_read, path, name)
                tensors[name] = TensorInfo(tuple(view.get_shape()), view.get_dtype(), read, read)
    return tensors


def _read(path: Path, name: str, index: tuple[slice, ...] | None = None) -> np.ndarray:
    # Opened afresh each time, or the mapped file would add the whole checkpoint to the resident memory.
    with _open(path) as file:
        return file.get_tensor(name) if index is None else file.get_slice(name)[index]
