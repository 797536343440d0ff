"""Weight matrices, their number formats, and the conversions between those formats."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Format = Literal["float32", "float16", "bfloat16", "int8", "mxfp4", "int4", "fp8", "fp8_scaled"]
FORMATS: tuple[Format, ...] = get_args(Format)
NIBBLES = "mxfp4", "int4"  # The 4-bit formats. A byte holds two weights, the low nibble first.
BLOCK = 32  # The number of consecutive inputs that share a quantisation scale.
# The value of each of MXFP4's 16 codes.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

_BYTES_PER_BLOCK = {
    "float32": 128,
    "float16": 64,
    "bfloat16": 64,
    "int8": 34,
    "mxfp4": 17,
    "int4": 18,
    "fp8": 33,
    "fp8_scaled": 36,
}
_CHUNK = 1 << 18  # The weights converted at a time, few enough for the temporaries to stay in the L2 cache.

Encoded = tuple[np.ndarray, np.ndarray]  # A matrix's data and its scales.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """An `[outputs, inputs]` matrix on the device, in the layout of the backend that loaded it."""

    data: Array
    scales: Array | None
    format: Format = field(metadata={"static": True})
    shape: tuple[int, int] = field(metadata={"static": True})


@dataclass(frozen=True)
class Packed:
    """A quantised matrix on the host, in the layout that `encode` gives. Indexing it selects rows."""

    data: np.ndarray
    scales: np.ndarray
    format: Format
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.inputs

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | np.ndarray) -> Packed:
        return replace(self, data=self.data[rows], scales=self.scales[rows])

    def values(self) -> np.ndarray:
        """Return the dequantised matrix."""
        return np.asarray(_decode(self.data, self.scales, self.format, self.inputs))


Matrix = np.ndarray | Packed


def stored_bytes(shape: tuple[int, ...], format: Format) -> int:
    """Return the bytes that a matrix takes in `format`, including its scales."""
    return shape[0] * -(-shape[1] // BLOCK) * _BYTES_PER_BLOCK[format]


def encode(rows: Matrix, format: Format) -> Encoded:
    """Convert rows of a matrix to `format`, and return their data and their scales.

    Each row is padded to whole blocks of `BLOCK` inputs. The scales of a float format have width 0.

    An int8 weight is `data * scales` and an int4 weight is `(nibble - 8) * scales`, both with float16 scales.
    mxfp4 and fp8 are OCP's MX formats: e2m1 or e4m3fn codes, times `2 ** (scales - 127)`. fp8_scaled is
    e4m3fn codes times float32 scales, which is the form to which published FP8 checkpoints are brought.
    """
    if isinstance(rows, Packed):
        return (rows.data, rows.scales) if rows.format == format else encode(rows.values(), format)
    if padding := -rows.shape[1] % BLOCK:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    if format not in _QUANTISERS:
        return rows.astype(jnp.dtype(format), copy=False), np.empty((len(rows), 0), np.uint8)
    # With the blocks along the last axis, NumPy's reductions over a block are vectorised.
    blocks = rows.reshape(-1, BLOCK).T.astype(np.float32, order="C")
    data, scales = _QUANTISERS[format](blocks)
    return np.ascontiguousarray(data.T).reshape(len(rows), -1), scales.reshape(len(rows), -1)


def _to_int8(blocks: np.ndarray) -> Encoded:
    scales = (np.abs(blocks).max(axis=0) / 127).astype(np.float16)
    blocks *= 1 / np.maximum(scales.astype(np.float32), 1e-30)
    return np.rint(blocks.clip(-127, 127, out=blocks), out=blocks).astype(np.int8), scales


def _to_mxfp4(blocks: np.ndarray) -> Encoded:
    sizes = np.abs(blocks)
    # The largest weight is scaled into (3.5, 7]. Clipping it to 6 loses less than a coarser scale would.
    exponents = np.ceil(np.log2(np.maximum(sizes.max(axis=0) / 7, 2.0**-120)))
    sizes *= np.exp2(-exponents)
    codes = (blocks < 0).view(np.uint8) << 3
    for midpoint in (E2M1[:7] + E2M1[1:8]) / 2:
        codes += sizes > midpoint
    return codes[0::2] | codes[1::2] << 4, (exponents + 127).astype(np.uint8)


def _to_int4(blocks: np.ndarray) -> Encoded:
    low, high = blocks.min(axis=0), blocks.max(axis=0)
    # The weight of the largest magnitude gets the code -8.
    scales = (np.where(high > -low, high, low) / -8).astype(np.float16)
    blocks /= np.where(scales == 0, 1, scales).astype(np.float32)
    codes = (np.rint(blocks.clip(-8, 7, out=blocks), out=blocks) + 8).astype(np.uint8)
    return codes[0::2] | codes[1::2] << 4, scales


def _to_fp8(blocks: np.ndarray) -> Encoded:
    exponents = np.ceil(np.log2(np.maximum(np.abs(blocks).max(axis=0) / 448, 2.0**-120)))
    blocks *= np.exp2(-exponents)
    return blocks.astype(jnp.float8_e4m3fn).view(np.uint8), (exponents + 127).astype(np.uint8)


def _to_fp8_scaled(blocks: np.ndarray) -> Encoded:
    scales = np.maximum(np.abs(blocks).max(axis=0) / 448, np.float32(1e-30))
    return (blocks / scales).clip(-448, 448).astype(jnp.float8_e4m3fn).view(np.uint8), scales


_QUANTISERS = {
    "int8": _to_int8,
    "mxfp4": _to_mxfp4,
    "int4": _to_int4,
    "fp8": _to_fp8,
    "fp8_scaled": _to_fp8_scaled,
}


def abstract_weight(shape: tuple[int, int], format: Format) -> Weight:
    """Return a weight in the layout that `encode` gives, with shapes in place of its arrays."""
    row = encode(np.zeros((1, shape[1]), np.float32), format)
    data, scales = (jax.ShapeDtypeStruct((shape[0], part.shape[1]), part.dtype) for part in row)
    return Weight(cast(Array, data), cast(Array, scales) if scales.size else None, format, shape)


def decode(data: Array, scales: Array | None, format: Format, inputs: int) -> Array:
    """Return the values of rows that `encode` made, without their padding."""
    if scales is None:
        return data[:, :inputs]
    if format in NIBBLES:
        data = jnp.stack([data & 15, data >> 4], axis=-1)
    if format == "mxfp4":
        size = (data & 7).astype(jnp.float32)
        size = jnp.where(size <= 4, size / 2, jnp.where(size == 7, 6, size - 2))
        data = jnp.where(data >= 8, -size, size)
    elif format == "int4":
        data = data.astype(jnp.int8) - 8
    elif format.startswith("fp8"):
        data = data.view(jnp.float8_e4m3fn)
    if scales.dtype == jnp.uint8:
        scales = jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    blocks = data.reshape(*scales.shape, BLOCK).astype(jnp.float32) * scales[..., None].astype(jnp.float32)
    return blocks.reshape(len(blocks), -1)[:, :inputs]


_decode = jax.jit(decode, static_argnums=(2, 3))


def convert_in_chunks(
    matrix: Matrix, convert: Callable[[Matrix], Encoded], allocate: Callable[..., np.ndarray], step: int = 1
) -> Encoded:
    """Apply `convert` to a matrix in chunks of rows on several threads, and join the results.

    `convert` returns one row for every `step` rows of its chunk. `allocate(shape, dtype)` provides the arrays
    for the joined results.
    """
    rows = max(_CHUNK // matrix.shape[1] // step, 1) * step
    results = [
        allocate((len(matrix) // step, *part.shape[1:]), part.dtype) for part in convert(matrix[:step])
    ]

    def fill(start: int) -> None:
        for result, part in zip(results, convert(matrix[start : start + rows]), strict=True):
            result[start // step : (start + rows) // step] = part

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        list(pool.map(fill, range(0, len(matrix), rows)))
    return results[0], results[1]


def on_device(encoded: Encoded) -> tuple[Array, Array | None]:
    """Put data and scales on the default device. Empty scales become None."""
    data, scales = encoded
    return jax.device_put(data), jax.device_put(scales) if scales.size else None
