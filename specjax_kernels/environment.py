"""The environment variables and XLA options that specjax sets for a GPU.

The variables must be set before JAX starts. A value that the user has set always wins.
"""

from __future__ import annotations

import importlib.metadata
import os
from typing import Any

_GRAPHS = "xla_gpu_enable_command_buffer"
# XLA aborts on a flag that it does not know, so few are set. docs/rocm.md gives the reason for each.
ROCM_FLAGS = {
    _GRAPHS: "",
    "xla_gpu_enable_triton_gemm": "false",
    "xla_gpu_enable_nccl_comm_splitting": "false",
}
_ROUND_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0, "xla_disable_hlo_passes": "rematerialization"}
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL"  # The kinds of launch that a HIP graph may hold.
_added: set[str] = set()  # The flags in XLA_FLAGS that specjax added.
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses both at once.
_MAX_POOL_FRACTION = 0.95  # Collectives and graphs allocate outside JAX's pool.


def has_plugin(platform: str) -> bool:
    """Return whether JAX's plugin for `platform`, "rocm" or "cuda", is installed."""
    entries = importlib.metadata.entry_points(group="jax_plugins")
    return any(
        entry.dist and entry.dist.name.replace("_", "-").startswith(f"jax-{platform}") for entry in entries
    )


def set_defaults(memory_share: float | None) -> None:
    """Set the size of JAX's GPU memory pool and the ROCm flags, for the plugins that are installed."""
    rocm = has_plugin("rocm")
    if memory_share and (rocm or has_plugin("cuda")) and not any(map(os.environ.get, _FRACTIONS)):
        os.environ[_FRACTIONS[0]] = str(min(memory_share, _MAX_POOL_FRACTION))
    if rocm:
        set_rocm_flags()


def set_rocm_flags() -> None:
    """Add to XLA_FLAGS each of `ROCM_FLAGS` that the user has not set."""
    given = os.environ.get("XLA_FLAGS", "").strip()
    if given and not given.startswith("-"):  # The variable names a file of flags.
        return
    ours = {name: value for name, value in ROCM_FLAGS.items() if name not in given}
    if graphs_setting():
        ours.pop(_GRAPHS, None)
    _added.update(ours)
    os.environ["XLA_FLAGS"] = " ".join(
        [*(f"--{name}={value}" for name, value in ours.items()), given]
    ).strip()


def _users_flag(name: str) -> bool:
    return name in os.environ.get("XLA_FLAGS", "") and name not in _added


def switch(name: str) -> bool | None:
    """Read an environment variable as on or off. Return None if it is not set."""
    setting = os.environ.get(name, "").strip().lower()
    return setting in ("1", "true", "yes", "on") if setting else None


def graphs_setting() -> bool | None:
    """Return whether the user has turned HIP graphs on or off, or None if the card's trial is to decide."""
    if _users_flag(_GRAPHS):
        return f"{_GRAPHS}= " not in os.environ["XLA_FLAGS"] + " "
    return switch("SPECJAX_HIP_GRAPHS")


def has_graphs(platform: str) -> bool:
    """Return whether specjax decides on graphs for this platform. CUDA's stay on, as is XLA's default."""
    return platform == "rocm"


def compiler_options(platform: str, graphs: bool) -> dict[str, Any]:
    """Return the XLA options for the calls of a round.

    Unlike flags in XLA_FLAGS, these options take effect even if JAX was started before specjax.
    """
    options = _ROUND_OPTIONS | ({_GRAPHS: _IN_GRAPHS if graphs else ""} if has_graphs(platform) else {})
    return {name: value for name, value in options.items() if not _users_flag(name)}


def pool_fraction() -> float:
    """Return the fraction of a GPU's memory that JAX takes for its pool."""
    return float(next(filter(None, map(os.environ.get, _FRACTIONS)), 0.75))
