"""Writing files atomically, and finding the folder for specjax's caches."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs.unix import Unix
from safetensors import SafetensorError

from specjax.errors import InputError


@contextmanager
def writing(path: Path, private: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename that file to `path` once it is complete.

    A process that is killed meanwhile never leaves half a file at `path`. Only its owner can read a `private`
    file. A file that is not `durable` does not wait for the disk, so a loss of power may damage it.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(0o600 if private else 0o666)
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private.
        if durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write {path}: {error}. Check the folder and the free space.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def cache_folder() -> Path:
    """The folder for files that only save time, all of which may be deleted.

    It is `specjax` under `XDG_CACHE_HOME` or `~/.cache` on every platform, macOS included.
    """
    return Unix("specjax").user_cache_path
