"""Weight matrices, their number formats, and the conversions between those formats."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type as bitcast

from specjax_kernels import quantisers

Format = Literal[
    "float32",
    "float16",
    "bfloat16",
    "int8",
    "mxfp4",
    "int4",
    "fp8",
    "fp8_scaled",
    "int8_channel",
    "uint4",
    "uint4_g128",
    "uint8",
    "uint8_g128",
    "nvfp4",
]
FORMATS: tuple[Format, ...] = get_args(Format)
BLOCK = 32  # Rows are padded to a multiple of this many inputs, which in most formats also share a scale.


class Encoding(NamedTuple):
    """The sizes of one format, and the function that rounds weights to it."""

    bits: int
    scale_bytes: int = 0
    quantise: Callable[[np.ndarray], quantisers.Rounded] | None = None
    group: int | None = BLOCK  # The consecutive inputs that share a scale. With None, the whole row does.

    def padded(self, inputs: int) -> int:
        """Return the width of a row of `inputs` weights with its padding."""
        return inputs + -inputs % max(self.group or 0, BLOCK)


ENCODINGS: dict[Format, Encoding] = {
    "float32": Encoding(32),
    "float16": Encoding(16),
    "bfloat16": Encoding(16),
    "int8": Encoding(8, 2, quantisers.to_int8),
    "mxfp4": Encoding(4, 1, quantisers.to_mxfp4),
    "int4": Encoding(4, 2, quantisers.to_int4),
    "fp8": Encoding(8, 1, quantisers.to_fp8),
    "fp8_scaled": Encoding(8, 4, quantisers.to_fp8_scaled),
    "int8_channel": Encoding(8, 4, partial(quantisers.to_int8, scale_dtype=np.float32), None),
    "uint4": Encoding(4, 4, partial(quantisers.to_unsigned, bits=4)),
    "uint4_g128": Encoding(4, 4, partial(quantisers.to_unsigned, bits=4), 128),
    "uint8": Encoding(8, 4, partial(quantisers.to_unsigned, bits=8)),
    "uint8_g128": Encoding(8, 4, partial(quantisers.to_unsigned, bits=8), 128),
    "nvfp4": Encoding(4, 1, quantisers.to_nvfp4, 16),
}
# The 4-bit formats. A byte holds two weights, the low nibble first.
NIBBLES = tuple(format for format, encoding in ENCODINGS.items() if encoding.bits == 4)
_SMALLER_GROUPS: dict[Format, Format] = {"uint4_g128": "uint4", "uint8_g128": "uint8"}
_CHUNK = 1 << 18  # The weights converted at a time, few enough for the temporaries to stay in the L2 cache.

Encoded = tuple[np.ndarray, ...]  # A matrix's data, its scales and, in nvfp4, the scales of its rows.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """An `[outputs, inputs]` matrix on the device, in the layout of the backend that loaded it."""

    data: Array
    scales: Array | None
    format: Format = field(metadata={"static": True})
    shape: tuple[int, int] = field(metadata={"static": True})
    row_scales: Array | None = None
    # If the columns were reordered, `order[m, j]` is the input that column j of stacked matrix m multiplies.
    order: Array | None = None


@dataclass(frozen=True)
class Packed:
    """A quantised matrix on the host, in the layout that `encode` gives. Indexing it selects rows."""

    data: np.ndarray
    scales: np.ndarray
    format: Format
    inputs: int
    row_scales: np.ndarray | None = None
    order: np.ndarray | None = None  # As in `Weight`.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.inputs

    @property
    def arrays(self) -> Encoded:
        return tuple(array for array in (self.data, self.scales, self.row_scales) if array is not None)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | np.ndarray) -> Packed:
        return self.with_arrays(*(array[rows] for array in self.arrays))

    def with_arrays(self, *arrays: np.ndarray) -> Packed:
        """Return a matrix like this one, with other rows."""
        return replace(self, **dict[str, Any](zip(("data", "scales", "row_scales"), arrays, strict=False)))

    def values(self) -> np.ndarray:
        """Return the dequantised matrix, with its columns in the order of the inputs."""
        values = np.asarray(_decode(self.data, self.scales, self.format, self.inputs, self.row_scales))
        return values if self.order is None else values.take(np.argsort(self.order[0]), axis=1)


Matrix = np.ndarray | Packed


def format_for_width(format: Format, width: int) -> Format:
    """Return the format that holds the same values as `format` when rows are cut to `width` inputs.

    Where that cuts a group of 128, each block of 32 gets a copy of its group's scale.
    """
    return _SMALLER_GROUPS.get(format, format) if width % 128 else format


def stored_bytes(shape: tuple[int, ...], format: Format) -> int:
    """Return the bytes that a matrix takes in `format`, including its scales."""
    encoding = ENCODINGS[format]
    width = encoding.padded(shape[1])
    scales = width // (encoding.group or width) * encoding.scale_bytes + 4 * (format == "nvfp4")
    return shape[0] * (width * encoding.bits // 8 + scales)


def encode(rows: Matrix, format: Format) -> Encoded:
    """Convert rows of a matrix to `format`, and return their data and their scales.

    Each row is padded to whole blocks of `BLOCK` inputs. The scales of a float format have width 0.

    - int8 is `data * scales` and int4 is `(nibble - 8) * scales`, both with float16 scales.
    - int8_channel is `data * scales`, with one float32 scale for each row.
    - uint4 and uint8 are `(code - zero_point) * scale`. See `quantisers.with_zero_points` for their scales.
      Their `_g128` forms have groups of 128 inputs.
    - mxfp4 and fp8 are OCP's MX formats: e2m1 or e4m3fn codes, times `2 ** (scales - 127)`.
    - fp8_scaled is e4m3fn codes times float32 scales, to which published FP8 checkpoints are brought.
    - nvfp4 is e2m1 codes, times an e4m3fn scale for every 16 inputs, times a float32 scale for each row. The
      rows' scales are a third result. They let matrices with different global scales be joined.
    """
    if isinstance(rows, Packed):
        return rows.arrays if rows.format == format else encode(replace(rows, order=None).values(), format)
    encoding, extra = ENCODINGS[format], []
    if padding := encoding.padded(rows.shape[1]) - rows.shape[1]:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    if encoding.quantise is None:
        return rows.astype(jnp.dtype(format), copy=False), np.empty((len(rows), 0), np.uint8)
    if format == "nvfp4":
        extra = [np.maximum(np.abs(rows).max(axis=1, keepdims=True).astype(np.float32) / (6 * 448), 1e-30)]
        rows = rows / extra[0]
    # With the groups along the last axis, NumPy's reductions over a group are vectorised.
    groups = rows.reshape(-1, encoding.group or rows.shape[1]).T.astype(np.float32, order="C")
    data, scales = encoding.quantise(groups)
    return np.ascontiguousarray(data.T).reshape(len(rows), -1), scales.reshape(len(rows), -1), *extra


def abstract_weight(shape: tuple[int, int], format: Format) -> Weight:
    """Return a weight in the layout that `encode` gives, with shapes in place of its arrays."""
    row = encode(np.zeros((1, shape[1]), np.float32), format)
    arrays: list[Any] = [jax.ShapeDtypeStruct((shape[0], part.shape[1]), part.dtype) for part in row]
    if format == "mxfp4":  # A GPU adds the rows' scales as it loads the matrix.
        arrays.append(jax.ShapeDtypeStruct((shape[0], 1), np.float32))
    return Weight(arrays[0], arrays[1] if arrays[1].size else None, format, shape, *arrays[2:])


def split_zero_points(words: Array) -> tuple[Array, Array]:
    """Return the float32 scales and the zero points that `quantisers.with_zero_points` joined."""
    return bitcast(words >> 8 << 8, jnp.float32), words & 255


def decode(
    data: Array, scales: Array | None, format: Format, inputs: int, row_scales: Array | None = None
) -> Array:
    """Return the values of rows that `encode` made, without their padding."""
    if scales is None:
        return data[:, :inputs]
    if format in NIBBLES:
        data = jnp.stack([data & 15, data >> 4], axis=-1)
    if format.endswith("fp4"):
        size = (data & 7).astype(jnp.float32)
        size = jnp.where(size <= 4, size / 2, jnp.where(size == 7, 6, size - 2))
        data = jnp.where(data >= 8, -size, size)
    elif format == "int4":
        data = data.astype(jnp.int8) - 8
    elif format.startswith("fp8"):
        data = data.view(jnp.float8_e4m3fn)
    groups = data.reshape(*scales.shape, -1).astype(jnp.float32)
    if format.startswith("uint"):
        scales, zero_points = split_zero_points(scales)
        groups -= zero_points[..., None].astype(jnp.float32)
    elif format == "nvfp4":
        scales = scales.view(jnp.float8_e4m3fn).astype(jnp.float32)
    elif scales.dtype == jnp.uint8:
        scales = bitcast(scales.astype(jnp.uint32) << 23, jnp.float32)
    if row_scales is not None:
        scales *= row_scales
    return (groups * scales[..., None].astype(jnp.float32)).reshape(len(groups), -1)[:, :inputs]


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
    return tuple(results)


def on_device(encoded: Encoded, format: Format, source: Matrix) -> Weight:
    """Put the arrays that were encoded from `source` on the default device. Empty scales become None."""
    data, scales, *row_scales = (jax.device_put(array) if array.size else None for array in encoded)
    order = jax.device_put(source.order) if isinstance(source, Packed) else None
    assert data is not None
    return Weight(data, scales, format, source.shape, next(iter(row_scales), None), order)
