"""Random weights in place of a checkpoint's, for timing a model without downloading it."""

from __future__ import annotations

import functools
import zlib

import ml_dtypes
import numpy as np

from specjax.checkpoint.tensors import TensorInfo, Tensors

_PERIOD = 1_000_003  # A prime above any vocabulary's size, so that no rows are equal and no logits tie.


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_PERIOD, np.float32)


def _read(name: str, shape: tuple[int, ...], index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
    """Make up a slice of a tensor by cycling through one list of random numbers, which costs only a copy."""
    start = zlib.crc32(name.encode())
    if len(shape) != 2:
        mean = 1 if "norm" in name or "scal" in name else 0
        return (mean + 0.02 * np.resize(np.roll(_noise(), -start), shape))[index]
    rows = range(shape[0])[index[0]]
    noise = np.roll(_noise(), -(start + rows.start * shape[1]))
    values = (noise / shape[1] ** 0.5).astype(ml_dtypes.bfloat16)
    return np.resize(values, (len(rows), shape[1]))[(slice(None), *index[1:])]


def dummy_tensors(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    """Random tensors of these shapes. A tensor's values depend only on its name and shape."""
    readers = {name: functools.partial(_read, name, shape) for name, shape in shapes.items()}
    return {name: TensorInfo(shapes[name], "BF16", read, read) for name, read in readers.items()}
