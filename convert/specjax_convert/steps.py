"""Converting one tensor: it is checked and then copied, cast or quantised, some rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from specjax.checkpoint import TensorInfo
from specjax.checkpoint.tensors import DTYPES, FLOATS, Index
from specjax.errors import CheckpointError
from specjax_kernels import BLOCK, Format, Packed, convert_in_chunks, encode, stored_bytes

_CHUNK = 1 << 24  # About this many of a tensor's elements are in memory at a time.
# The dtype of the codes in each format. It is the one that releases use, so one reader serves both.
_CODES: dict[Format, str] = {"int8": "I8", "int4": "I32", "fp8": "F8_E4M3", "mxfp4": "U8"}


def _is_finite(array: np.ndarray) -> bool:
    """Whether there is no NaN or infinity. For the narrow types, testing the bits is much faster."""
    if array.dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16):
        bits = {"float8_e4m3fn": 0x7F, "float8_e8m0fnu": 0xFF, "bfloat16": 0x7F80}[array.dtype.name]
        return bool((array.view(f"u{array.itemsize}") & bits).max() < bits)
    return bool(np.isfinite(array).all())


def expand(codes: TensorInfo, scales: TensorInfo) -> TensorInfo:
    """The values of a tensor that a `Step` quantised."""
    [format] = [format for format, dtype in _CODES.items() if dtype == codes.dtype]
    shape = *codes.shape[:-1], scales.shape[-1] * BLOCK

    def read(index: Index = (slice(None),)) -> np.ndarray:
        rows = index[0], *[slice(None)] * (len(shape) - 1)
        data, factors = (
            np.ascontiguousarray(x.piece(rows)).reshape(-1, x.shape[-1]) for x in (codes, scales)
        )
        packed = Packed(data if format == "int8" else data.view(np.uint8), factors, format, shape[-1])
        return packed.values().reshape(-1, *shape[1:])[(slice(None), *index[1:])]

    return TensorInfo(shape, "F32", read, read, format, file=codes.file)


class Step(NamedTuple):
    """The conversion of one tensor. With a `format`, the tensor is quantised."""

    name: str
    source: TensorInfo
    dtype: str  # The result's dtype, as safetensors names it.
    format: Format | None = None

    @property
    def size(self) -> int:
        """The size of the result, in bytes."""
        shape = self.source.shape
        if self.format:
            return stored_bytes((math.prod(shape[:-1]), shape[-1]), self.format)
        return math.prod(shape) * DTYPES[self.dtype].itemsize

    def chunks(self) -> Iterator[range]:
        """The ranges of the first axis that are converted at a time. A scalar counts as one row."""
        rows, *rest = self.source.shape or (1,)
        step = max(_CHUNK // max(math.prod(rest), 1), 1)
        return (
            range(start, min(start + step, rows)) for start in range(0, rows if math.prod(rest) else 0, step)
        )

    def run(self, rows: range) -> dict[str, np.ndarray]:
        """Convert some rows, and return them by tensor name. Quantising adds a tensor of scales."""
        info = self.source
        index = slice(rows.start, rows.stop), *[slice(None)] * (len(info.shape) - 1)
        array = info.piece(index) if info.shape else info.read()[None]
        is_exponent = info.dtype == "U8" and "_scale" in self.name
        if not _is_finite(array.view(ml_dtypes.float8_e8m0fnu) if is_exponent else array):
            raise CheckpointError(
                f"{self.name} in {info.file or 'the source'} holds NaN or infinity. Download it again."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            results = self._quantise(array) if self.format else self._cast(array)
        may_overflow = self.format or (self.dtype != info.dtype and info.dtype in FLOATS)
        if may_overflow and not all(map(_is_finite, results.values())):
            narrow = self.format or DTYPES[self.dtype]
            raise CheckpointError(f"{self.name} has values too large for {narrow}. Choose a wider format.")
        return results

    def _cast(self, array: np.ndarray) -> dict[str, np.ndarray]:
        return {self.name: array.astype(DTYPES[self.dtype], copy=False)}

    def _quantise(self, array: np.ndarray) -> dict[str, np.ndarray]:
        assert self.format
        matrix, format = array.reshape(-1, array.shape[-1]), self.format
        encoded = convert_in_chunks(matrix, lambda rows: encode(rows, format), np.empty)
        codes, scales = (part.reshape(*array.shape[:-1], -1) for part in encoded)
        return {self.name: codes.view(DTYPES[_CODES[format]]), f"{self.name}_scale": scales}
