"""The tensors in a file that `torch.save` wrote, found without running it.

The file is a zip of raw storages and a pickle. The pickle's opcodes are read as data: a call in it is
only noted down, and nothing that it names is imported.
"""

from __future__ import annotations

import functools
import pickletools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from specjax.checkpoint.tensors import TensorInfo, Tensors
from specjax.errors import CheckpointError

_STORAGES: dict[str, tuple[str, Any]] = {
    "torch BFloat16Storage": ("BF16", ml_dtypes.bfloat16),
    "torch HalfStorage": ("F16", np.float16),
    "torch FloatStorage": ("F32", np.float32),
    "torch LongStorage": ("I64", np.int64),
    "torch IntStorage": ("I32", np.int32),
    "torch BoolStorage": ("BOOL", np.bool_),
}
_LITERALS = {"BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE", "GLOBAL"}
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile)


class _View(NamedTuple):
    storage: tuple[Any, ...]  # "storage", its class, its file, its device and its size.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _note_call(name: str, arguments: tuple[Any, ...]) -> Any:
    if name == "collections OrderedDict":
        return {}
    if name == "torch._utils _rebuild_tensor_v2":
        return _View(*arguments[:4])
    if name == "torch._utils _rebuild_parameter":
        return arguments[0]
    raise ValueError(f"it would call {name!r:.80}")


def _parse(pickled: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int | None = None) -> tuple[Any, ...]:
        """The top `count` items, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = tuple(stack[start:]), []
        return items

    for opcode, argument, _ in pickletools.genops(pickled):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "EMPTY_DICT":
                stack.append({})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(take())
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(take(len(opcode.stack_before)))
            case "SETITEM" | "SETITEMS":
                items = take(2 if opcode.name == "SETITEM" else None)
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "REDUCE":
                stack.append(_note_call(*take(2)))
            case "BUILD":  # A state dict's metadata.
                stack.pop()
            case "PROTO" | "BINPERSID" | "STOP":
                pass
            case name:
                raise ValueError(f"it holds more than tensors (opcode {name})")
    return stack[-1]


def _refuse(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"Cannot read {path} as plain tensors: {error}. Download it again, or convert it: "
        "safetensors.torch.save_file(torch.load(FILE, weights_only=True), 'model.safetensors')."
    )


def _read(path: Path, folder: str, view: _View) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive:
            raw = archive.read(f"{folder}data/{view.storage[2]}")
        dtype = np.dtype(_STORAGES[view.storage[1]][1])
        strides = [stride * dtype.itemsize for stride in view.strides]
        # NumPy checks that the view stays inside the buffer.
        return np.ndarray(view.shape, dtype, raw, view.offset * dtype.itemsize, strides)
    except _DAMAGE as error:
        raise _refuse(path, error) from error


def list_pickled(path: Path) -> Tensors:
    """A file that holds one bare tensor gives it the name ""."""
    try:
        with zipfile.ZipFile(path) as archive:
            [index] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            content = _parse(archive.read(index))
        views = {"": content} if isinstance(content, _View) else content
        folder = index.removesuffix("data.pkl")
        return {
            name: TensorInfo(
                view.shape,
                _STORAGES[view.storage[1]][0],
                functools.partial(_read, path, folder, view),
                file=path,
            )
            for name, view in views.items()
            if isinstance(view, _View)
        }
    except _DAMAGE as error:
        raise _refuse(path, error) from error
