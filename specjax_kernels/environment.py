"""What must be in the environment before JAX starts a GPU. Whatever the user has set there wins."""

from __future__ import annotations

import importlib.metadata
import os

# XLA aborts on a flag that it does not know, so there are few. docs/rocm.md gives the reasons.
ROCM_FLAGS = {
    "xla_gpu_enable_command_buffer": "",
    "xla_gpu_enable_triton_gemm": "false",
    "xla_gpu_enable_nccl_comm_splitting": "false",
}
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses both at once.
_MOST = 0.95  # Collectives and graphs allocate outside JAX's pool.


def has_plugin(platform: str) -> bool:
    entries = importlib.metadata.entry_points(group="jax_plugins")
    return any(
        entry.dist and entry.dist.name.replace("_", "-").startswith(f"jax-{platform}") for entry in entries
    )


def set_defaults(memory_share: float | None) -> None:
    rocm = has_plugin("rocm")
    if memory_share and (rocm or has_plugin("cuda")) and not any(map(os.environ.get, _FRACTIONS)):
        os.environ[_FRACTIONS[0]] = str(min(memory_share, _MOST))
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not rocm or (given and not given.startswith("-")):  # The latter names a file of flags.
        return
    flags = dict(ROCM_FLAGS)
    if os.environ.get("SPECJAX_HIP_GRAPHS", "").strip().lower() in ("1", "true", "yes", "on"):
        del flags["xla_gpu_enable_command_buffer"]
    ours = [f"--{name}={value}" for name, value in flags.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([*ours, given]).strip()


def pool_fraction() -> float:
    """The share of a GPU's memory that JAX takes."""
    return float(next(filter(None, map(os.environ.get, _FRACTIONS)), 0.75))
