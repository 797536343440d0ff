"""The CPU's peak arithmetic, as `peak.cc` measures it. On a shared machine it changes by the minute."""

import subprocess
from pathlib import Path

from specjax_kernels.cpu.library import instruction_sets, thread_count

_HERE = Path(__file__).parent


class Peak:
    """Compiles the measuring program into `folder`."""

    def __init__(self, folder: Path) -> None:
        self._program, kernels = folder / "peak", _HERE.parent / "specjax_kernels" / "cpu" / "src"
        flags = "-std=c++17", "-O3", "-march=native", "-pthread", f"-DSPECJAX_{instruction_sets()[0]}"
        subprocess.run(["c++", *flags, f"-I{kernels}", _HERE / "peak.cc", "-o", self._program], check=True)

    def operations_per_second(self, quantised: bool) -> float:
        return float(subprocess.check_output([self._program, str(thread_count())]).split()[quantised]) * 1e9
