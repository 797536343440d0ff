"""The C++ kernels outside Python: NEON under emulation, and memory accesses under sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "specjax_kernels" / "cpu" / "src"

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="built for x86-64 hosts")


def compare_with_portable(folder, compiler, name, isa_flags, flags, launcher=()):
    if not all(map(shutil.which, [compiler, *launcher[:1]])):
        pytest.skip(f"needs {' and '.join([compiler, *launcher[:1]])}")

    def build(isa, *args):
        options = [
            "-std=c++17",
            "-ffp-contract=off",
            f"-I{SOURCE}",
            f"-DSPECJAX_ISA={isa}",
            f"-DSPECJAX_{isa}",
        ]
        subprocess.run([compiler, *options, *flags, *args], cwd=folder, check=True)

    build("portable", "-c", SOURCE / "kernels.cc", "-o", "portable.o")
    build(name, *isa_flags, "-c", SOURCE / "kernels.cc", "-o", "other.o")
    build(
        name,
        HERE / "compare_isa.cc",
        SOURCE / "pool.cc",
        "portable.o",
        "other.o",
        "-pthread",
        "-o",
        "compare",
    )
    result = subprocess.run([*launcher, folder / "compare"], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("ok ")) == (0, 75), result.stdout + result.stderr


def test_neon_agrees_with_the_portable_kernels(tmp_path):
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1"]
    neon = ["-march=armv8.2-a+dotprod"]
    compare_with_portable(tmp_path, "aarch64-linux-gnu-g++", "neon", neon, ["-O3", "-static"], emulator)


def test_no_kernel_strays_from_its_buffers(tmp_path):
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists() or " avx2" not in cpuinfo.read_text():
        pytest.skip("needs Linux and AVX2")
    flags = ["-O0", "-fsanitize=address"]
    compare_with_portable(tmp_path, "g++", "avx2", ["-mavx2", "-mfma", "-mf16c"], flags)


def test_no_kernel_for_bfloat16_pairs_strays_from_its_buffers(tmp_path):
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists() or " avx512_bf16" not in cpuinfo.read_text():
        pytest.skip("needs Linux and AVX-512 with bfloat16")
    wide = [f"-mavx512{part}" for part in ("f", "bw", "vl", "dq", "vnni", "bf16")] + ["-mfma", "-mf16c"]
    compare_with_portable(tmp_path, "g++", "avx512bf16", wide, ["-O0", "-fsanitize=address"])
