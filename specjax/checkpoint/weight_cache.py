"""Keeping weights as the CPU kernels read them, so that a later start maps them and converts nothing.

An entry is one file: its arrays, each at an aligned offset, then a JSON index, and then the index's offset.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
import xxhash

from specjax.checkpoint.cache_entries import key_of, mark_used, trim
from specjax.checkpoint.files import cache_folder, writing
from specjax.errors import InputError
from specjax_kernels import Weight

_VARIABLE, _DEFAULT_GB = "SPECJAX_WEIGHT_CACHE_GB", "20"
_LEAST_BYTES = 64 << 20  # Fewer are converted in no time.
_ALIGNMENT = 64  # JAX adopts memory that is aligned like this without copying it.
_ARRAYS = "data", "scales", "row_scales", "order"


def _limit() -> float:
    setting = os.environ.get(_VARIABLE, "").strip() or _DEFAULT_GB
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting) * 1e9
    raise InputError(f"{_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {setting!r}.")


class WeightCache:
    """The entry for the matrices that are made from `files` in the way that `recipe` describes.

    `name` tells entries apart. One whose files, recipe or source have changed is replaced.
    """

    def __init__(self, name: object, files: Iterable[Path], recipe: object, size: int) -> None:
        self._limit, self._size, self._key = _limit(), size, None
        self._path = cache_folder() / "weights" / xxhash.xxh3_128_hexdigest(repr(name).encode())
        if _LEAST_BYTES <= size <= self._limit:
            stamps = [(str(path), (s := path.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for path in files]
            self._key = key_of(stamps, recipe)

    def load(self) -> list[Weight] | None:
        """Map the entry's matrices onto the default device. Return None if it is absent, stale or damaged."""
        if self._key is None:
            return None
        try:
            with self._path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            index = json.loads(memory[int.from_bytes(memory[-8:]) : -8])
            if index["key"] != self._key:
                return None
            with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every build.
                memory.madvise(mmap.MADV_HUGEPAGE)
            weights = [_mapped(memory, **entry) for entry in index["weights"]]
        except (OSError, ValueError, KeyError, TypeError):
            return None
        mark_used(self._path)
        return weights

    def save(self, weights: list[Weight]) -> None:
        """Write the entry, unless that would take more than half of the disk's free space."""
        if self._key is None:
            return
        with suppress(InputError, OSError):
            self._path.unlink(missing_ok=True)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            trim(self._path.parent, self._limit - self._size)
            if shutil.disk_usage(self._path.parent).free < 2 * self._size:
                return
            with writing(self._path, private=True) as partial, partial.open("wb") as file:
                index = {"key": self._key, "weights": [_write(file, weight) for weight in weights]}
                file.write(json.dumps(index).encode() + file.tell().to_bytes(8))


def _write(file: BinaryIO, weight: Weight) -> dict[str, Any]:
    arrays = {}
    for name in _ARRAYS:
        if (array := getattr(weight, name)) is not None:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            arrays[name] = file.tell(), array.dtype.name, array.shape
            file.write(np.asarray(array).data)
    return {"format": weight.format, "shape": weight.shape, "arrays": arrays}


def _mapped(memory: mmap.mmap, format: Any, shape: list[int], arrays: dict[str, Any]) -> Weight:
    found: dict[str, Any] = dict.fromkeys(_ARRAYS)
    for name, (offset, dtype, sizes) in arrays.items():
        found[name] = jax.device_put(np.frombuffer(memory, dtype, math.prod(sizes), offset).reshape(sizes))
    return Weight(format=format, shape=(shape[0], shape[1]), **found)
