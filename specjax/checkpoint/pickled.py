"""Reading the tensors in a file that `torch.save` wrote, without torch and without running the file's code.

Such a file is a zip archive. It holds raw arrays, which torch calls storages, and one pickle that describes
each tensor as a view of a storage. A pickle can ask for any function to be called, so this module gives it
stand-ins for the few functions that describe tensors, and refuses every other name.
"""

from __future__ import annotations

import functools
import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoint.tensors import DTYPES, TensorInfo, Tensors
from specjax.errors import CheckpointError

_STORAGE_DTYPES = {
    "torch.BFloat16Storage": "BF16",
    "torch.HalfStorage": "F16",
    "torch.FloatStorage": "F32",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.BoolStorage": "BOOL",
}


class _View(NamedTuple):
    """Where a tensor's elements are in a storage. The offset and the strides count elements."""

    storage: tuple[Any, ...]  # The word "storage", then its dtype, file name, device and size.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and gives a `_View` in place of each tensor."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so it gets nothing that it could change for good.
        stand_ins = _STORAGE_DTYPES | {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if (wanted := f"{module}.{name}") not in stand_ins:
            raise pickle.UnpicklingError(f"it would call {wanted!r:.80}")
        return stand_ins[wanted]

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _refuse(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"Cannot read {path} as plain tensors: {error}. Download it again, or convert it: "
        "safetensors.torch.save_file(torch.load(FILE, weights_only=True), 'model.safetensors')."
    )


def _read(path: Path, folder: str, view: _View) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive:
            raw = archive.read(f"{folder}data/{view.storage[2]}")
        dtype = DTYPES[view.storage[1]]
        strides = [stride * dtype.itemsize for stride in view.strides]
        # NumPy checks that the view stays inside the buffer.
        return np.ndarray(view.shape, dtype, raw, view.offset * dtype.itemsize, strides)
    except (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        raise _refuse(path, error) from error


def list_pickled(path: Path) -> Tensors:
    """List the tensors in a file that `torch.save` wrote. A lone tensor, outside a dict, is named ""."""
    try:
        with zipfile.ZipFile(path) as archive:
            [index] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            content = _TensorUnpickler(io.BytesIO(archive.read(index))).load()
        views = {"": content} if isinstance(content, _View) else content
        read = functools.partial(_read, path, index.removesuffix("data.pkl"))
        return {
            name: TensorInfo(view.shape, view.storage[1], functools.partial(read, view), file=path)
            for name, view in views.items()
            if isinstance(view, _View)
        }
    except Exception as error:  # A damaged pickle can raise an error of almost any type.
        raise _refuse(path, error) from error
