"""Weight matrices and their number formats."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Format = Literal["float32", "float16", "bfloat16", "int8", "mxfp4"]
FORMATS: tuple[Format, ...] = get_args(Format)
BLOCK = 32  # Inputs that share a scale.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

_BYTES_PER_BLOCK = {"float32": 128, "float16": 64, "bfloat16": 64, "int8": 34, "mxfp4": 17}
_CHUNK = 1 << 18  # Weights converted at a time: the temporaries stay in the L2 cache.

Encoded = tuple[np.ndarray, np.ndarray]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """An `[outputs, inputs]` matrix, in the layout of the backend that made it."""

    data: Array
    scales: Array | None
    format: Format = field(metadata={"static": True})
    shape: tuple[int, int] = field(metadata={"static": True})


def stored_bytes(shape: tuple[int, ...], format: Format) -> int:
    return shape[0] * -(-shape[1] // BLOCK) * _BYTES_PER_BLOCK[format]


def encode(rows: np.ndarray, format: Format) -> Encoded:
    """Convert rows to `data` and `scales` (of width 0 for floats), padded to whole blocks.

    int8 is `data * scales`, with float16 scales. mxfp4 is the OCP format: two e2m1 codes a byte, low
    nibble first, times `2 ** (scales - 127)`.
    """
    if padding := -rows.shape[1] % BLOCK:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    if format not in ("int8", "mxfp4"):
        return rows.astype(jnp.dtype(format), copy=False), np.empty((len(rows), 0), np.uint8)
    # With the blocks along the last axis, NumPy's reductions over a block are vectorised.
    blocks = rows.reshape(-1, BLOCK).T.astype(np.float32, order="C")
    data, scales = _to_int8(blocks) if format == "int8" else _to_mxfp4(blocks)
    return np.ascontiguousarray(data.T).reshape(len(rows), -1), scales.reshape(len(rows), -1)


def _to_int8(blocks: np.ndarray) -> Encoded:
    scales = (np.abs(blocks).max(axis=0) / 127).astype(np.float16)
    blocks *= 1 / np.maximum(scales.astype(np.float32), 1e-30)
    return np.rint(blocks.clip(-127, 127, out=blocks), out=blocks).astype(np.int8), scales


def _to_mxfp4(blocks: np.ndarray) -> Encoded:
    sizes = np.abs(blocks)
    # The largest weight lands in (3.5, 7]: clipping it to 6 then costs less than a coarser scale.
    exponents = np.ceil(np.log2(np.maximum(sizes.max(axis=0) / 7, 2.0**-120)))
    sizes *= np.exp2(-exponents)
    codes = (blocks < 0).view(np.uint8) << 3
    for midpoint in (E2M1[:7] + E2M1[1:8]) / 2:
        codes += sizes > midpoint
    return codes[0::2] | codes[1::2] << 4, (exponents + 127).astype(np.uint8)


def decode(data: Array, scales: Array | None, format: Format, inputs: int) -> Array:
    """The values of rows that `encode` made."""
    if scales is None:
        return data[:, :inputs]
    if format == "mxfp4":
        codes = jnp.stack([data & 15, data >> 4], axis=-1)
        size = (codes & 7).astype(jnp.float32)
        size = jnp.where(size <= 4, size / 2, jnp.where(size == 7, 6, size - 2))
        data = jnp.where(codes >= 8, -size, size)
        scales = jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    blocks = data.reshape(*scales.shape, BLOCK).astype(jnp.float32) * scales[..., None].astype(jnp.float32)
    return blocks.reshape(len(blocks), -1)[:, :inputs]


def convert_in_chunks(
    matrix: np.ndarray,
    convert: Callable[[np.ndarray], Encoded],
    allocate: Callable[..., np.ndarray],
    step: int = 1,
) -> tuple[Array, Array | None]:
    """Put a converted matrix on the device. `convert` makes one row of each `step` rows of its chunk."""
    rows = max(_CHUNK // matrix.shape[1] // step, 1) * step
    results = [
        allocate((len(matrix) // step, *part.shape[1:]), part.dtype) for part in convert(matrix[:step])
    ]

    def fill(start: int) -> None:
        for result, part in zip(results, convert(matrix[start : start + rows]), strict=True):
            result[start // step : (start + rows) // step] = part

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        list(pool.map(fill, range(0, len(matrix), rows)))
    data, scales = results
    return jax.device_put(data), jax.device_put(scales) if scales.size else None
