"""Finding the machine's device, and choosing the fastest backend for it."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from pathlib import Path

import jax

from specjax_kernels import cpu, environment
from specjax_kernels.backend import Backend
from specjax_kernels.cards import CARDS, find_card
from specjax_kernels.mesh import Placement

# For each GPU platform: its name, its driver's device file, and how to install its JAX plugin.
_GPUS = {
    "rocm": ("ROCm", "/dev/kfd", "install ROCm 7, then run `pip install '.[rocm]'` in the specjax folder"),
    "cuda": ("CUDA", "/dev/nvidiactl", "run `pip install '.[cuda]'` in the specjax folder"),
}


class PlatformError(RuntimeError):
    """The device or the kernels that were asked for are not available."""


def _find_device() -> jax.Device:
    asked = os.environ.get("JAX_PLATFORMS", "")
    try:
        return jax.devices()[0]
    except (RuntimeError, AssertionError) as error:  # JAX asserts when it has skipped every platform.
        wanted = [gpu for key, gpu in _GPUS.items() if key in asked.split(",")]
        if not wanted:
            raise PlatformError(f"JAX could not start its device: {error}") from error
        name, _, remedy = wanted[0]
        raise PlatformError(
            f"JAX_PLATFORMS={asked} asks for {name}, but JAX found no {name} device. "
            f"On a machine with such a GPU, {remedy}. To run on the CPU, unset JAX_PLATFORMS."
        ) from error


def _unused_gpu_notice() -> str | None:
    """Return a warning if specjax runs on the CPU although the machine seems to have a GPU."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    for key, (name, device_file, remedy) in _GPUS.items():
        if environment.has_plugin(key):
            return f"JAX's {name} plugin is installed but found no GPU, so specjax runs on the CPU."
        if Path(device_file).exists():
            return f"This machine has a {name} driver, but specjax runs on the CPU. To use the GPU, {remedy}."
    return None


def select_backend(reference: bool = False, memory_share: float | None = None) -> Backend:
    """Start JAX and return the Pallas backend on a GPU, or the native backend on a CPU.

    The plain-XLA backend is returned on any other device, if the CPU kernels were not built, or if
    `reference` is set. `memory_share` is the fraction of a GPU's memory that JAX's pool should take.
    """
    environment.set_defaults(memory_share)
    device = _find_device()
    on_host = device.platform == "cpu"
    if reference or device.platform not in ("cpu", "gpu"):
        return Backend(on_host=on_host)
    if not on_host:
        from specjax_kernels.gpu import PallasBackend  # Pallas is slow to import.

        arch, units = str(getattr(device, "compute_capability", "")), getattr(device, "core_count", None)
        card = find_card(device.device_kind, arch, units)
        return PallasBackend(f"Pallas ({card.arch})", card=card, graphs=bool(environment.graphs_setting()))
    try:
        description = cpu.library.start()
    except cpu.library.NotBuilt as error:
        return Backend(
            notice=f"The CPU kernels are missing ({error}), so specjax runs on the XLA reference, which can "
            "be several times slower, and on which near-ties may depend on the batch. "
            "Install g++ or clang++, then reinstall specjax with `pip install --force-reinstall --no-deps "
            "--no-cache-dir .`"
        )
    except ValueError as error:
        raise PlatformError(str(error)) from error
    return cpu.CpuBackend(description, skips_padding=True, notice=_unused_gpu_notice())


def simulate_card(name: str, count: int, devices: Sequence[jax.Device] = ()) -> tuple[Backend, Placement]:
    """Return a backend and a placement for `count` GPUs of the kind `CARDS[name]`.

    Memory can then be planned and programs lowered on a machine that has no such GPUs.
    """
    from specjax_kernels.gpu import SimulatedBackend

    card = CARDS[name]
    ops = SimulatedBackend(f"Pallas ({card.arch})", card=card, graphs=bool(environment.graphs_setting()))
    if devices:
        return ops, Placement.on(devices)
    return ops, Placement.on_abstract_mesh(count, card.arch, card.platform)


def describe_devices() -> list[str]:
    """Return the name of the CPU, or the name of each accelerator."""
    if _find_device().platform == "cpu":
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")]
        return [names[0] if names else platform.processor() or platform.machine()]
    return [device.device_kind for device in jax.devices()]


def describe_platform() -> str:
    """Return "cpu", or the name and version of the GPU runtime."""
    device = _find_device()
    return "cpu" if device.platform == "cpu" else " ".join(device.client.platform_version.split())
