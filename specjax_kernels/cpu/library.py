"""Loading the compiled CPU kernels, and choosing their instruction set and number of threads."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
from importlib import resources
from pathlib import Path

import jax
import psutil

_CALLS = (
    "linear",
    "grouped_linear",
    "embed",
    "rms_norm",
    "split_heads",
    "allocate",
    "write_cache",
    "attention",
    "delta_net",
    "sample",
    "logprobs",
)


class NotBuilt(Exception):
    """specjax was installed without its CPU kernels, or the kernels' library does not load."""


@functools.cache
def _open() -> ctypes.CDLL:
    """Load the shared library, and register its custom calls with JAX."""
    path = resources.files(__package__) / "libspecjax_cpu.so"
    if not path.is_file():
        raise NotBuilt("specjax was installed without a C++ compiler")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise NotBuilt(str(error)) from error
    library.specjax_instruction_set.restype = ctypes.c_char_p
    for name in _CALLS:
        handler = jax.ffi.pycapsule(getattr(library, f"specjax_{name}"))
        jax.ffi.register_ffi_target(f"specjax_{name}", handler, platform="cpu")
    return library


def instruction_sets() -> list[str]:
    """Return the instruction sets whose kernels this CPU can run, best first."""
    names = map(_open().specjax_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def thread_count() -> int:
    """Return `SPECJAX_NUM_THREADS`, or else the number of physical cores that this process may use."""
    if setting := os.environ.get("SPECJAX_NUM_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= 1024:
            raise ValueError(f"SPECJAX_NUM_THREADS must be a whole number from 1 to 1024, not {setting!r}.")
        return int(setting)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    container = Path("/sys/fs/cgroup/cpu.max")
    quota, period = container.read_text().split() if container.exists() else ("max", "")
    if quota != "max":
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def start() -> str:
    """Make the kernels callable, and return a description of them.

    The best instruction set is used unless `SPECJAX_CPU_ISA` names another.
    """
    available, threads = instruction_sets(), thread_count()
    chosen = os.environ.get("SPECJAX_CPU_ISA", "").strip().lower() or available[0]
    if chosen not in available:
        raise ValueError(f"SPECJAX_CPU_ISA is {chosen!r}, but this CPU can run only {', '.join(available)}.")
    _open().specjax_configure(available.index(chosen), threads)
    return f"native CPU ({chosen}, {threads} thread{'s' * (threads > 1)})"
