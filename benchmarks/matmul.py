"""Time the CPU matmul on the matrices of a whole model, which no cache can hold.

Usage: python benchmarks/matmul.py [FORMAT ...]
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from specjax_kernels import Weight, select_backend
from specjax_kernels.weights import FORMATS

LAYERS, SHAPES = 32, [(1600, 960), (960, 960), (5120, 960), (960, 2560)]  # SmolLM2-360M.
ROWS = [1, 4, 8, 16, 256]


def main() -> None:
    ops = select_backend()
    rng = np.random.default_rng(0)
    matrices = [rng.normal(size=shape).astype(np.float32) for shape in SHAPES]
    inputs = {width: jnp.asarray(rng.normal(size=(max(ROWS), width))) for _, width in SHAPES}

    @jax.jit
    def run(weights: list[Weight], inputs: dict[int, jax.Array], live: jax.Array) -> jax.Array:
        last: dict[int, jax.Array] = {}  # Each product waits for the one before it, as in a model.
        for weight in weights:
            outputs, width = weight.shape
            y = last[outputs] = ops.linear(inputs[width], weight, live=live, residual=last.get(outputs))
            live = live + (y[0, 0] == jnp.inf)
        return live

    print(ops.description)
    for format in (name for name in FORMATS if name in (sys.argv[1:] or ["bfloat16", "int8", "mxfp4"])):
        weights = [ops.load_weight(matrix, format) for _ in range(LAYERS) for matrix in matrices]
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
        times: dict[int, list[float]] = {rows: [] for rows in ROWS}
        for _ in range(9):
            for rows in ROWS:
                start = time.perf_counter()
                run(weights, inputs, jnp.int32(rows)).block_until_ready()
                times[rows].append(time.perf_counter() - start)
        for rows in ROWS:
            seconds = statistics.median(times[rows])
            products = rows * LAYERS * sum(matrix.size for matrix in matrices)
            print(
                f"{format:9}{rows:4} rows {seconds * 1e3:8.1f} ms {size / seconds / 1e9:6.1f} GB/s "
                f"{2 * products / seconds / 1e9:7.0f} GFLOP/s"
            )


if __name__ == "__main__":
    main()
