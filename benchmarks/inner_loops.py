"""Count the instructions in the inner loops of the matmul and of attention, as AMD's XLA builds them.

    python benchmarks/inner_loops.py [--device CARD] [--rows 8]

It needs no GPU, but an llvm-objdump and llvm-readelf that know the cards (LLVM 22) on the PATH. A format's
budget is what the card's vector units can do for each weight while its memory runs at its peak.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import rocm_compiler
from jax import ShapeDtypeStruct as Shape

from specjax_kernels import (
    CARDS,
    ENCODINGS,
    Format,
    KVPages,
    Sequences,
    abstract_weight,
    simulate_card,
    stored_bytes,
)
from specjax_kernels.gpu.matmul import tiles_for

FORMATS = [format for format, encoding in ENCODINGS.items() if encoding.quantise]
MATRIX = 24576, 4096  # Qwen3-8B's gate and up projections.
_OPERATIONS_A_SECOND = {"mi300x": 41e12, "mi355x": 39e12, "r9700": 12e12}  # 64 lanes a unit, once a cycle.


class Kernel(NamedTuple):
    assembly: str
    spills: int
    registers: int


def matrix_loops(assembly: str) -> list[Counter[str]]:
    """The instructions of each loop that uses the matrix units, shortest first."""
    lines = assembly.splitlines()
    labels = {found[1]: i for i, line in enumerate(lines) if (found := re.search(r"(L\w*\d)>?:", line))}
    loops = [
        Counter(line.split()[0] for line in lines[labels[jump[1]] : i] if line.startswith("\t"))
        for i, line in enumerate(lines)
        if (jump := re.match(r"\s+s_c?branch\w* \.?(L\w*\d)", line))
    ]
    return sorted((loop for loop in loops if matrix_instructions(loop)), key=Counter.total)


def matrix_instructions(loop: Counter[str]) -> int:
    return sum(count for name, count in loop.items() if name.startswith(("v_mfma", "v_wmma")))


def vector_instructions(loop: Counter[str]) -> int:
    """With the matrix ones, and any that the disassembler does not know."""
    return sum(count for name, count in loop.items() if name.startswith(("v_", ".long")))


def operations_a_weight(card: str, rows: int, assembly: str) -> float:
    tiles = tiles_for(CARDS[card], rows)
    lanes = tiles.warps * CARDS[card].wavefront
    return vector_instructions(matrix_loops(assembly)[0]) * lanes / (tiles.outputs * tiles.depth)


def budget(card: str, format: Format) -> float:
    return (
        _OPERATIONS_A_SECOND[card] / CARDS[card].bandwidth * stored_bytes((1, MATRIX[1]), format) / MATRIX[1]
    )


def build(card: str, function: Callable[..., Any], *args: Any) -> Kernel:
    """The one kernel of `function(ops, *args)` that uses the matrix units."""
    ops, placement = simulate_card(card, 1, rocm_compiler.devices(card))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TF_ROCM_KEEP_XLA_TEMPFILES="1", TMPDIR=folder)
        jax.jit(lambda *args: function(ops, *args)).lower(*placement.abstract(args, differs=False)).compile()
        del os.environ["TMPDIR"]
        for file in (file for file in Path(folder).rglob("*.hsaco") if file.stat().st_size):
            assembly = subprocess.check_output(
                ["llvm-objdump", "-d", "--symbolize-operands", file], text=True
            )
            if matrix_loops(assembly):
                notes = subprocess.check_output(["llvm-readelf", "--notes", file], text=True)
                spills, registers = (
                    map(int, re.findall(rf"{x}_count:\s*(\d+)", notes)) for x in ("spill", "vgpr")
                )
                return Kernel(assembly, sum(spills), max(registers))
    raise RuntimeError("No kernel uses the matrix units.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=rocm_compiler.NAMES, action="append")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--verbose", action="store_true", help="List the commonest instructions.")
    args = parser.parse_args()

    def show(name: str, figure: str, kernel: Kernel) -> None:
        print(f"{name:26} {figure}, {kernel.registers} registers, {kernel.spills} spilled", flush=True)
        if args.verbose:
            print(f"    {dict(matrix_loops(kernel.assembly)[0].most_common(16))}")

    for card in args.device or rocm_compiler.NAMES:
        for format in FORMATS:
            x, live = Shape((args.rows, MATRIX[1]), jnp.bfloat16), Shape((), jnp.int32)
            kernel = build(
                card,
                lambda ops, x, w, live: ops.linear(x, w, live=live),
                x,
                abstract_weight(MATRIX, format),
                live,
            )
            each = operations_a_weight(card, args.rows, kernel.assembly)
            show(
                f"{card} {format}",
                f"{each:.2f} operations a weight (budget {budget(card, format):.1f})",
                kernel,
            )
        cache = KVPages(*(Shape(shape, jnp.bfloat16) for shape in KVPages.shapes(36, 10_000, 8, 128)))  # type: ignore[arg-type]
        seqs = Sequences(*(Shape(shape, jnp.int32) for shape in [(256, 2560), *[(256,)] * 3]))  # type: ignore[arg-type]
        q = Shape((4096, 32, 128), jnp.bfloat16)
        kernel = build(card, lambda ops, *args: ops.paged_attention(*args, scale=0.1), q, cache, live, seqs)
        inner, *_, edge = matrix_loops(kernel.assembly)
        counts = f"{vector_instructions(inner)} vector instructions ({vector_instructions(edge)} with masks)"
        show(f"{card} prefill attention", f"{counts} for {matrix_instructions(inner)} matrix ones", kernel)


if __name__ == "__main__":
    main()
