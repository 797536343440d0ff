"""The weight layout that the CPU kernels read (see src/formats.h).

A tile is 16 rows of the matrix, and a block is 32 of its inputs, or 16 in nvfp4. The data has the axes
`[tile, block, line, row, lane]`: a line holds the tile's 16 rows side by side, each with the few inputs that
fill one lane of a vector. A tile's scales have the axes `[group, row]`, where a group is the blocks that
share a scale. In nvfp4 the scales of the tile's rows follow them.
"""

from __future__ import annotations

import math
import mmap

import numpy as np

from specjax_kernels.weights import (
    BLOCK,
    ENCODINGS,
    NIBBLES,
    Encoded,
    Format,
    Matrix,
    Packed,
    Weight,
    convert_in_chunks,
    encode,
    on_device,
)

TILE_ROWS, STREAMS = 16, 4  # These must equal kTileRows and kStreams in src/kernels.h.


def _tile(rows: Matrix, format: Format) -> Encoded:
    """Encode rows in `format`, and rearrange them into tiles."""
    (data, *scales), encoding = encode(rows, format), ENCODINGS[format]
    tiles = len(rows) // TILE_ROWS
    blocks = encoding.padded(rows.shape[1]) // min(encoding.group or BLOCK, BLOCK)
    if data.dtype == np.int8:
        data = data.view(np.uint8) ^ 128
    elif format in NIBBLES:  # Low nibbles hold a lane's first four inputs, high nibbles the next four.
        codes = np.stack([data & 15, data >> 4], axis=-1).reshape(-1, 2, 4)
        data = codes[:, 0] | codes[:, 1] << 4
    lanes = (
        np.ascontiguousarray(data)
        .reshape(len(rows), -1)
        .view(np.uint16 if format == "float16" else np.uint32)
    )
    by_tile = (part.reshape(tiles, TILE_ROWS, part.shape[1]).swapaxes(1, 2) for part in scales)
    return (
        lanes.reshape(tiles, TILE_ROWS, blocks, -1).transpose(0, 2, 3, 1),
        np.hstack([part.flatten().view(np.uint8).reshape(tiles, part[0].nbytes) for part in by_tile]),
    )


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate page-aligned memory, which JAX adopts without a copy. It uses huge pages where they exist."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count * dtype.itemsize, 1), flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def load_weight(matrix: Matrix, format: Format, groups: int = 1) -> Weight:
    """Convert a matrix to `format` in the tiled layout, and put it on the device.

    The kernel reads a matrix as `STREAMS` equal parts at once, so each of the `groups` matrices is padded
    until every stream has a whole number of tiles.
    """
    padding = -(len(matrix) // groups) % (TILE_ROWS * STREAMS)

    def pad(rows: np.ndarray) -> np.ndarray:
        by_group = rows.reshape(groups, -1, rows.shape[1])
        return (
            np.pad(by_group, ((0, 0), (0, padding), (0, 0))).reshape(-1, rows.shape[1]) if padding else rows
        )

    padded = matrix.with_arrays(*map(pad, matrix.arrays)) if isinstance(matrix, Packed) else pad(matrix)
    tiled = convert_in_chunks(padded, lambda rows: _tile(rows, format), _allocate, TILE_ROWS)
    return on_device(tiled, format, matrix)
