"""Setting up JAX's persistent cache of compiled programs, which also keeps autotuning results."""

from __future__ import annotations

import functools
import logging
import os
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from specjax.checkpoint.files import cache_folder

log = logging.getLogger("specjax")

_skips_cache = ContextVar("skips_cache", default=False)


def enable_compile_cache() -> None:
    """Turn the cache on for all programs. A folder or a minimum compile time that the user has set stays."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _wrap_reading()


def compile_afresh(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compile a program even if the cache has it.

    A CPU executable that was read from the cache loses its machine code when it is serialised again, and the
    copy fails only once it runs.
    """
    _wrap_reading()
    token = _skips_cache.set(True)
    try:
        return lowered.compile()
    finally:
        _skips_cache.reset(token)


@functools.cache
def _wrap_reading() -> None:
    """Make JAX delete a cache entry that it fails to read, and read none for `compile_afresh`.

    JAX never overwrites an entry, so the program of an entry that a full disk cut short would be compiled
    again at every start. JAX's warning does not name the entry and there is no public hook, so this wraps the
    private function that reads an entry.
    """
    read = compilation_cache.get_executable_and_time

    def read_or_delete(key: str, *args: Any, **options: Any) -> Any:
        if _skips_cache.get():
            return None, None
        try:
            return read(key, *args, **options)
        except Exception:
            path = Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache")
            if not path.is_file():
                raise
            path.unlink(missing_ok=True)
            log.info("%s was damaged, so its program is compiled again.", path)
            return None, None

    compilation_cache.get_executable_and_time = read_or_delete  # type: ignore[assignment]
