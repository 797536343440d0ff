"""vLLM, or any release of specjax, as a contender that runs under another Python."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import psutil


def vllm_environment(python: str, server: bool = False) -> dict[str, str]:
    """What keeps vLLM on the loopback interface, and gives its CPU build our cores and Intel's OpenMP.

    By default its scheduler has a process of its own, which spins on the cores that the model needs. Offline
    it can run in one process instead, but does not then set up OpenMP, so we set what it would have.
    """
    openmp = Path(python).parent.parent / "lib" / "libiomp5.so"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    one_process = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
        "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{cores}]",
        "KMP_BLOCKTIME": "5",
        "KMP_TPAUSE": "0",
    }
    return {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": cores,
        **({"LD_PRELOAD": str(openmp)} if openmp.exists() else {}),
        **({} if server else one_process),
    }


class ChildEngine:
    """An `LLM` of `package` in a child process, which is idle between jobs. Use it as a context manager."""

    def __init__(self, python: str, package: str, **settings: Any) -> None:
        read, write = os.pipe()
        script = Path(__file__).with_name("engine_child.py")
        self._answers, self._log = os.fdopen(read), tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-P", script, package, json.dumps(settings), str(write)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=(vllm_environment(python) if package == "vllm" else {}) | dict(os.environ),
            pass_fds=[write],
            text=True,
        )
        os.close(write)
        self._answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.communicate()
        self._answers.close()
        self._log.close()

    def run(self, prompts: list[list[int]], max_tokens: int, counts: bool = False) -> dict[str, Any]:
        """Decode the prompts together, greedily. Return `seconds`, `replies` and, if asked, the `counts`."""
        job = {"prompts": prompts, "max_tokens": max_tokens, "counts": counts}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        answer = self._answer()
        self._wait_until_idle()
        return answer

    def _wait_until_idle(self) -> None:
        """Wait for the child's threads to stop spinning, since they would slow the next contender."""
        family = [child := psutil.Process(self._process.pid), *child.children(recursive=True)]
        for _ in range(50):
            before = sum(sum(process.cpu_times()[:2]) for process in family)
            time.sleep(0.1)
            if sum(sum(process.cpu_times()[:2]) for process in family) - before < 0.015:
                return
        sys.exit(f"This does not become idle, so nothing can be timed beside it: {self._process.args!r}")

    def _answer(self) -> dict[str, Any]:
        if not (line := self._answers.readline()):
            self._log.seek(0)
            sys.exit(
                f"{self._log.read().decode(errors='replace')[-8000:]}\nThis failed: {self._process.args!r}"
            )
        return json.loads(line)
