"""Reading the checkpoints that `specjax convert` writes. `docs/checkpoints.md` defines the format.

A converted checkpoint has a JSON manifest that lists its tensors. Each tensor is stored in Orbax's format as
one or more chunks of rows.
"""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import xxhash
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from specjax.checkpoint.tensors import DTYPES, Index, TensorInfo, Tensors
from specjax.config.base import explain
from specjax.errors import CheckpointError

MANIFEST, WEIGHTS, FORMAT_VERSION = "specjax.json", "weights", 1


class Chunk(BaseModel):
    """A run of a tensor's rows that is stored as one array, and its checksum."""

    path: Annotated[str, Field(pattern=r"^\d+/t\d+$")]  # CHECKPOINT/LEAF, within the `WEIGHTS` folder.
    rows: PositiveInt
    xxh3: str


class Entry(BaseModel):
    """One tensor in the manifest."""

    shape: tuple[NonNegativeInt, ...]
    dtype: Literal[tuple(DTYPES)]  # type: ignore[valid-type]
    chunks: list[Chunk]

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if sum(chunk.rows for chunk in self.chunks) != (self.shape or (1,))[0] * all(self.shape):
            raise ValueError("a tensor's chunks do not add up to its rows.")
        return self


class Manifest(BaseModel):
    """The content of `specjax.json`: where the checkpoint came from, and which tensors it has."""

    format_version: Literal[1]
    origin: dict[str, Any]
    quantised: list[str]  # The tensors that specjax quantised. The scales of NAME are in NAME_scale.
    tensors: dict[str, Entry]

    @model_validator(mode="after")
    def _check_quantised(self) -> Self:
        if not all({name, f"{name}_scale"} <= self.tensors.keys() for name in self.quantised):
            raise ValueError("a quantised tensor or its scales are missing.")
        return self

    @classmethod
    def read(cls, path: Path, raw: dict[str, Any]) -> Manifest:
        """Validate `raw`, which is the parsed content of the file at `path`."""
        if isinstance(version := raw.get("format_version"), int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format_version {version}, and this specjax reads up to {FORMAT_VERSION}. "
                "Upgrade it."
            )
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise CheckpointError(f"{path} is damaged: {explain(error)} Convert its source again.") from None


def as_leaf(array: np.ndarray) -> np.ndarray:
    """The array as it is stored. An FP8 array becomes bytes, because Zarr lacks some of the FP8 types."""
    return array.view(np.uint8) if array.dtype.name.startswith("float8") else array


def digest(array: np.ndarray) -> str:
    """The checksum of an array's bytes."""
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).view(np.uint8).data)


def list_converted(folder: Path, manifest: Manifest) -> Tensors:
    """List a converted checkpoint's tensors, without reading their data."""
    tensors = {}
    for name, entry in manifest.tensors.items():
        read = functools.partial(_read, folder / WEIGHTS, name, entry)
        tensors[name] = TensorInfo(entry.shape, entry.dtype, read, read, file=folder / MANIFEST)
    return tensors


def _read(folder: Path, name: str, entry: Entry, index: Index = ()) -> np.ndarray:
    """Read a slice of a tensor, from only the chunks that hold its rows."""
    dtype, (height, *rest) = DTYPES[entry.dtype], entry.shape or (1,)
    rows, pieces = range(height)[index[0] if index else slice(None)], []
    ends = itertools.accumulate(chunk.rows for chunk in entry.chunks)
    for chunk, end in zip(entry.chunks, ends, strict=True):
        if (start := end - chunk.rows) < rows.stop and end > rows.start:
            array = _read_chunk(folder / chunk.path, chunk.xxh3, name, (chunk.rows, *rest), dtype)
            pieces.append(array[max(rows.start - start, 0) : rows.stop - start])
    if not pieces:
        pieces = [np.empty((len(rows), *rest), dtype)]
    whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return whole[(slice(None), *index[1:])] if entry.shape else whole.reshape(())


def _read_chunk(
    path: Path, expected: str, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> np.ndarray:
    """Read one chunk, and check its shape, type and checksum.

    This calls TensorStore, the library that Orbax writes with, because Orbax takes seconds to import.
    """
    import tensorstore

    try:
        store = tensorstore.open(
            {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{path.absolute()}/"}}
        ).result()
        if store.shape != shape or store.dtype.numpy_dtype != as_leaf(np.empty(0, dtype)).dtype:
            raise ValueError("it has another shape or type")
        if digest(array := store.read().result()) != expected:
            raise ValueError("its checksum is wrong")
    except ValueError as error:
        reason = str(error).partition(" [")[0][:200]
        raise CheckpointError(
            f"{path}, which holds {name}, is damaged: {reason}. Copy or convert it again."
        ) from None
    return array.view(dtype)
