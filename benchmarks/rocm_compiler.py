"""AMD's build of XLA, on a machine without an AMD GPU.

The wheel `jax-rocm7-pjrt` holds the whole compiler: XLA's GPU passes, its Triton, LLVM and the linker. It
links to ROCm's run-time libraries, which compiling never calls, so empty ones take their place. Nothing is
run or autotuned. This needs Linux on x86-64, pip, a C compiler and binutils.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge
from jax.experimental import topologies

from specjax_kernels import CARDS, environment
from specjax_kernels.cards import AMD_TARGETS

NAMES = AMD_TARGETS
_LIBRARIES = {  # By the prefix of their symbols. The longer prefixes come first.
    "rocprofiler": "librocprofiler-sdk",
    "roctx": "librocprofiler-sdk-roctx",
    "nccl": "librccl",
    "hipblasLt": "libhipblaslt",
    "hipblas": "libhipblas",
    "hipfft": "libhipfft",
    "hipsolver": "libhipsolver",
    "hipsparse": "libhipsparse",
    "miopen": "libMIOpen",
    "rocblas": "librocblas",
    "rsmi": "librocm_smi64",
    "amdsmi": "libamd_smi",
    "hsa_": "libhsa-runtime64",
    "hip": "libamdhip64",
    "__hip": "libamdhip64",
}


def _run(*command: Any) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def _download_plugin(folder: Path) -> Path:
    """It is kept outside the environment, where JAX would try to start it."""
    if not (plugin := folder / "xla_rocm_plugin.so").exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            wanted = f"jax-rocm7-pjrt=={jax.__version__}"
            _run(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch, wanted)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                [member] = (name for name in wheel.namelist() if name.endswith(plugin.name))
                Path(wheel.extract(member, scratch)).replace(plugin)
    return plugin


def _load_empty_libraries(plugin: Path) -> None:
    """Each function returns 100, which is HIP's "no device"."""
    symbols: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for line in _run("nm", "-D", "--undefined-only", plugin).splitlines():
        name, _, version = line.split()[-1].partition("@")
        if owner := next((owner for prefix, owner in _LIBRARIES.items() if name.startswith(prefix)), None):
            symbols[owner][version].append(name)
    for soname in re.findall(
        r"NEEDED.*\[(.*(?:roc|hip|rccl|MIOpen|amd|hsa).*)\]", _run("readelf", "-d", plugin)
    ):
        if not (library := plugin.with_name(soname)).exists():
            versions = symbols[soname.partition(".so")[0]]
            source, script = plugin.with_name("empty.c"), plugin.with_name("empty.map")
            source.write_text(
                "".join(f"long {n}() {{ return 100; }}\n" for x in versions.values() for n in x)
            )
            script.write_text(
                "".join(f"{v} {{ global: {'; '.join(x)}; }};\n" for v, x in versions.items() if v)
            )
            options = [f"-Wl,-soname,{soname}"] + [f"-Wl,--version-script={script}"] * any(versions)
            _run("cc", "-shared", "-fPIC", source, "-o", library, *options)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@functools.cache
def _register() -> None:
    environment.set_rocm_flags()
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    folder = Path(tempfile.gettempdir(), f"specjax-rocm-compiler-{jax.__version__}")
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        plugin = _download_plugin(folder)
        _load_empty_libraries(plugin)
    xla_bridge.register_plugin("rocm", library_path=str(plugin), options={"platform_name": "ROCM"})


def devices(name: str, count: int = 1) -> list[Any]:
    """Devices of a kind in `NAMES`. Programs can be compiled for them, but not run."""
    _register()
    card = CARDS[name]
    with contextlib.suppress(ImportError):  # Newer Pallas asks the default device, here a CPU, what it is.
        from jax._src.pallas.triton import gpu_info  # type: ignore[attr-defined, unused-ignore]

        gpu_info.registry["cpu"] = lambda: gpu_info.GpuInfo(
            gpu_version=None, arch_name=card.arch, compute_capability=0
        )
    description = f"""
        gpu_device_info {{
          rocm_compute_capability {{ gcn_arch_name: "{card.arch}" }}
          core_count: {card.units} fpus_per_core: 128 clock_rate_ghz: 2.1 threads_per_warp: {card.wavefront}
          threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_block_limit: 131072 registers_per_core_limit: 131072
          shared_memory_per_block: {card.lds} shared_memory_per_block_optin: {card.lds}
          shared_memory_per_core: {card.lds}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65536 block_dim_limit_z: 65536
          device_memory_size: {card.memory} memory_bandwidth: {int(card.bandwidth)} l2_cache_size: {4 << 20}
          runtime_version: "7.2.0"
        }}
        platform_name: "ROCM" device_description_str: "{card.arch}"
        dnn_version_info {{}} runtime_version {{ major: 7 minor: 2 }}"""
    return topologies.get_topology_desc(
        platform="rocm", target_config=description, topology=f"1x1x{count}"
    ).devices
