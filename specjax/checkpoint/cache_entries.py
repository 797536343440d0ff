"""Naming the entries of specjax's own caches by what they were made from, and bounding their size."""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import xxhash

import specjax_kernels

_OURS = Path(__file__).parents[1], Path(specjax_kernels.__file__).parent
_LIBRARIES = "flax", "jax", "jaxlib", "ml_dtypes", "numpy", "pydantic"
_KNOWN = {*(folder.name for folder in _OURS), *_LIBRARIES, *sys.stdlib_module_names}
# The source is read as it is imported, since the files may change while a server runs.
_SOURCE = xxhash.xxh3_128_hexdigest(
    b"".join(path.read_bytes() for folder in _OURS for path in sorted(folder.rglob("*.py")))
)


class _Describer(pickle.Pickler):
    """Writes equal values as equal bytes in every process. Nothing ever reads them back."""

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in (set, frozenset):
            return sorted(map(repr, value))
        if isinstance(value, type | FunctionType) and value.__module__.partition(".")[0] not in _KNOWN:
            raise pickle.PicklingError(f"{value} may change without notice.")
        if dataclasses.is_dataclass(kind):  # This leaves out cached properties, locks and the like.
            return [kind, *(getattr(value, field.name) for field in dataclasses.fields(kind) if field.repr)]
        return (value.platform, value.id, value.device_kind) if kind is jax.Device else None


def key_of(*facts: object) -> str | None:
    """Return a digest of `facts`, of specjax's source and of its libraries' versions.

    The result is None if the facts include a closure or another package's code, which no digest would cover.
    """
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    describer = _Describer(buffer := io.BytesIO())
    describer.fast = True  # Otherwise the bytes would depend on which equal values are one object.
    try:
        describer.dump((_SOURCE, versions, facts))
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return xxhash.xxh3_128_hexdigest(buffer.getvalue())


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(entry)


def trim(folder: Path, limit: float) -> None:
    """Delete the least recently used files of `folder`, until the others take at most `limit` bytes."""
    with suppress(OSError):  # Another process may be doing the same.
        entries = sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda x: -x[0].st_mtime_ns)
        for status, path in entries:
            if (limit := limit - status.st_size) < 0:
                path.unlink()
