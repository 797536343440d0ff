"""Plain int8 decoding against the fastest read of memory that we can make. It needs a C compiler."""

import argparse
import ctypes
import mmap
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from common import LARGE, load, machine, spread

from specjax import SamplingParams
from specjax.bench.measure import run_jobs
from specjax.engine import Engine
from specjax_kernels.cpu.library import thread_count

READER = """
typedef long Line __attribute__((vector_size(64)));
long read_all(const Line* lines, long count, long streams) {
  Line sum = {0};
  for (long i = 0, each = count / streams; i < each; ++i)
    for (long at = i; at < streams * each; at += each) __builtin_prefetch(lines + at + 32), sum ^= lines[at];
  return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "read.so")
        command = ["cc", "-O2", "-march=native", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=READER.encode(), check=True)
        read_all = ctypes.CDLL(library).read_all
    read_all.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_long
    memory = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(memory, np.uint8)
    data[:] = 1
    shares = np.array_split(data.reshape(-1, 64), thread_count())

    def read(streams: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(shares)) as pool:
            list(pool.map(lambda share: read_all(share.ctypes.data, len(share), streams), shares))
        return data.nbytes / (time.perf_counter() - start) / 1e9

    loaded = load(args.model, quantization="int8")
    engine, size = (
        Engine(loaded),
        sum(leaf.nbytes for leaf in jax.tree.leaves(loaded.models.target.read_each_pass)),
    )

    def decode() -> float:
        run = run_jobs(engine, [([1000] * 4, SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))])
        return size / (run.seconds_per_round or 0) / 1e9

    decode()
    turns = [(decode(), max(map(read, (1, 2, 4, 8)))) for _ in range(args.repeats)]
    ours, best = zip(*turns, strict=True)
    print(f"{args.model}; {machine(loaded)}")
    print(f"Weights: {spread(ours)} GB/s. Memory: {spread(best)} GB/s.")
    print(f"Ratio: {spread([a / b for a, b in turns])}")


if __name__ == "__main__":
    main()
