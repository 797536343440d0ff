"""Starting JAX, and giving each data-parallel replica its devices."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from specjax.config import EngineConfig
from specjax.engine.startup.compile_cache import enable_compile_cache
from specjax.errors import DeviceError
from specjax_kernels import Backend, Placement, PlatformError, select_backend

_started_in: int | None = None  # The id of the process that started JAX.


def refuse_forked_process() -> None:
    """Raise `DeviceError` in a process that was forked after JAX had started."""
    if _started_in not in (None, os.getpid()):
        raise DeviceError(
            "This process was forked from one that had loaded a model, and JAX's threads do not survive a "
            'fork. Start it with multiprocessing.get_context("spawn"), and load the model in it.'
        )


def start_backend(reference: bool, memory_share: float | None = None) -> Backend:
    """Start JAX with its compilation cache, and return the backend that `select_backend` chooses."""
    global _started_in
    refuse_forked_process()
    try:
        ops = select_backend(reference, memory_share)
    except PlatformError as error:
        raise DeviceError(str(error)) from error
    _started_in = os.getpid()
    enable_compile_cache()
    return ops


def after_trial(ops: Backend) -> Backend:
    """Return `ops` with the kernels and tile sizes that the GPU's trial chose (see `trial.py`).

    The first call for a card runs the trial. A backend that needs no trial is returned as it is.
    """
    if not ops.wants_trial:
        return ops
    from specjax.engine.startup.trial import tuned  # Pallas is slow to import.

    return tuned(ops)


def place_replicas(config: EngineConfig, ops: Backend, sizes: list[int]) -> list[Placement]:
    """Give each replica `tensor_parallel_size` consecutive devices.

    `sizes` are the tensor-parallel sizes that divide the model, which the error for too few devices lists.
    """
    devices, size, replicas = jax.local_devices(), config.tensor_parallel_size, config.data_parallel_size
    if size * replicas > len(devices):
        pairs = ", ".join(f"{n} x {len(devices) // n}" for n in sizes if n <= len(devices))
        pretend = " JAX_NUM_CPU_DEVICES splits the CPU into several, for trying this out." * ops.on_host
        raise DeviceError(
            f"tensor_parallel_size={size} with data_parallel_size={replicas} needs {size * replicas} "
            f"devices, but this machine has {len(devices)}. The largest tensor x data sizes that work: "
            f"{pairs}.{pretend}"
        )
    return [Placement.on(devices[i * size : (i + 1) * size]) for i in range(replicas)]


@contextmanager
def explain_out_of_memory(doing: str, lower: str) -> Iterator[None]:
    """Turn an out-of-memory error into a `DeviceError` that gives advice.

    `doing` names the activity, and `lower` tells the user which settings to lower.
    """
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise DeviceError(
            f"The device ran out of memory while {doing}. {lower}, and check that no other process uses it."
        ) from error
