"""`specjax doctor`."""

from __future__ import annotations

import json
import platform
from collections import Counter
from importlib.metadata import version

from specjax.cli.options import Json


def doctor(as_json: Json = False) -> None:
    """Show the backend, the devices and the kernels in use, and what to install for better ones."""
    import jax

    from specjax.engine.loading import start_backend
    from specjax_kernels.platforms import describe_devices, describe_platform

    ops = start_backend(reference=False)
    devices = describe_devices()
    report = {
        "specjax": version("specjax"),
        "python": platform.python_version(),
        "jax": version("jax"),
        "backend": describe_platform(),
        "devices": devices,
        "free_memory_gib": round(ops.free_memory() / 2**30, 1),
        "kernels": ops.description,
        "compile_cache": jax.config.values["jax_compilation_cache_dir"],
        "advice": ops.notice,
    }
    if as_json:
        print(json.dumps(report, indent=2))
        return
    report["devices"] = ", ".join(f"{count} x {name}" for name, count in Counter(devices).items())
    report["advice"] = ops.notice or "Nothing to install: these are the fastest kernels for this device."
    for name, value in report.items():
        print(f"{name.replace('_', ' '):17}{value}")
