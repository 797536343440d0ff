"""A quantised matrix as one tensor, whose slices are read in a kernel's format without being decoded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoint.declared import ADVICE
from specjax.checkpoint.tensors import Index, TensorInfo
from specjax.errors import CheckpointError
from specjax_kernels import ENCODINGS, Format, Packed, convert_in_chunks, format_for_width


class Parts(NamedTuple):
    """The functions that read a quantised matrix from its publisher's layout."""

    shape: tuple[int, int]
    format: Format
    group: int  # The inputs that share one of the publisher's scales.
    codes: Callable[[slice], np.ndarray]  # Gives these rows' codes, as the format's data.
    scales: Callable[
        [slice], np.ndarray
    ]  # Gives these rows' scales, as the format's, with one for each group.
    global_scale: Callable[[], np.ndarray] | None = None
    # Each input's group, if the quantiser may have grouped inputs that are not neighbours (`g_idx`).
    groups: TensorInfo | None = None


def span(size: int, count: int, declared: int = 0) -> int | None:
    """How many of `size` rows or columns share each of `count` scales, or None if no number fits.

    The last scale may cover fewer than the others, so several numbers may fit. Then `declared` is preferred.
    """
    if count < 1:
        return None
    spans = declared, 1 << (-(-size // count) - 1).bit_length(), size // count  # Blocks are powers of two.
    return next((span for span in spans if span and -(-size // span) == count), None)


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Return the 4-bit or 8-bit fields of each row of `words` as bytes, from the lowest bits on."""
    fields = np.ascontiguousarray(words).view(np.uint8)
    return fields if bits == 8 else np.stack([fields & 15, fields >> 4], axis=-1).reshape(len(words), -1)


def by_rows(convert: Callable[[Any], np.ndarray], matrix: np.ndarray) -> np.ndarray:
    """Return `convert(matrix)`, computed on several threads in chunks of rows that fit their caches."""
    return convert_in_chunks(matrix, lambda rows: (convert(rows),), np.empty)[0]


def _reordered(order: np.ndarray, bits: int, codes: np.ndarray) -> np.ndarray:
    fields = unpack(codes, bits).take(order, axis=1).view(codes.dtype)
    return fields if bits == 8 else fields[:, 0::2] | fields[:, 1::2] << 4


def _column_order(name: str, parts: Parts) -> np.ndarray | None:
    """The order that puts the inputs of each group side by side, or None if they are already."""
    usual = np.arange(parts.shape[1]) // parts.group
    groups = parts.groups.read() if parts.groups else usual
    # compressed-tensors leaves -1 in an index that it never filled.
    if np.array_equal(groups, usual) or (groups == -1).all():
        return None
    if not np.array_equal(np.sort(groups), usual):
        raise CheckpointError(f"The g_idx of {name} does not make groups of {parts.group} inputs. {ADVICE}")
    return np.argsort(groups, kind="stable").astype(np.int32)


def packed_tensor(name: str, parts: Parts, file: Path | None) -> TensorInfo:
    """The tensor that `parts` make up."""
    (height, width), bits = parts.shape, ENCODINGS[parts.format].bits
    read_order = functools.cache(functools.partial(_column_order, name, parts))

    def read_packed(index: Index) -> Packed:
        (rows, columns), order = index, read_order()
        inputs = columns.stop - columns.start
        format = format_for_width(parts.format, np.gcd(columns.start, inputs))
        encoding, codes = ENCODINGS[format], parts.codes(rows)
        if order is None:
            codes = codes[:, columns.start * bits // 8 : -(-columns.stop * bits // 8)]
        else:
            codes = by_rows(functools.partial(_reordered, order[columns], bits), codes)
        padded = encoding.padded(inputs)
        padding = padded * bits // 8 - codes.shape[1]
        starts = columns.start + np.arange(0, padded, encoding.group or padded)
        return Packed(
            np.pad(codes, ((0, 0), (0, padding))) if padding else codes,
            parts.scales(rows).take(starts // parts.group, axis=1, mode="clip"),
            format,
            inputs,
            np.full((len(codes), 1), parts.global_scale(), np.float32) if parts.global_scale else None,
            None if order is None else order[None, columns],
        )

    def read(index: Index = (slice(0, height), slice(0, width))) -> np.ndarray:
        return read_packed((index[0], slice(0, width))).values()[:, index[1]]

    format = format_for_width(parts.format, width)
    return TensorInfo(parts.shape, "F32", read, read, format, read_packed, file, read_order)
