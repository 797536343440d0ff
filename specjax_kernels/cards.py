"""The GPUs (cards) that specjax knows, with their vendors' peak figures and the kernels' tile sizes.

A program is one instance of a Pallas kernel, which AMD calls a workgroup and NVIDIA a thread block. A tile is
the piece of an array that a program works on at one time.
"""

from __future__ import annotations

from typing import NamedTuple


class MatmulTiles(NamedTuple):
    """The tile sizes and launch settings of the matmul kernel."""

    rows: int
    outputs: int
    depth: int  # The inputs that one step of the loop covers, with 16-bit activations.
    warps: int
    stages: int = 1  # The stages of Triton's software pipeline.
    programs_per_unit: int = 2  # With fewer programs per compute unit, the inputs are split too.


class Tiles(NamedTuple):
    """The tile sizes and launch settings of the kernels on one card.

    The values listed in this file compile without spilling registers, except for DeltaNet on the R9700. A
    card's trial (see `gpu/trials.py`) times them against a few alternatives.
    """

    queries: int  # The elements in a tile of attention's queries.
    keys: int  # The bytes in a tile of attention's keys or values, in the dtype of the queries.
    few_rows: MatmulTiles  # For decoding and verifying.
    many_rows: MatmulTiles  # For prefill, and any other product of more than `matmul.FEW_ROWS` rows.
    warps: int = 4  # The warps in a program of attention or DeltaNet.
    widest_head: int = 512  # The largest head size whose queries stay in registers.
    state_columns: int = 32  # The columns of a DeltaNet state matrix that one program holds.
    programs_per_unit: int = 2  # With fewer programs per compute unit, attention splits the context too.
    span: int = 32  # The most positions in one step of attention's loop. 64 spills registers on AMD's cards.
    stages: int = 1  # The stages of Triton's software pipeline in attention's loop.
    # Up to this many rows, unquantised weights go to the matmul kernel and not to the vendor's GEMM.
    dense_rows: int = 0
    # The fewest rows of a sequence for which latent attention expands its heads. The pass needs four times as
    # many, so that the small passes of decoding launch nothing for it.
    expanded_rows: int = 64
    index_scores: int = 2**28  # The most scores that an indexer holds at a time.


class Card(NamedTuple):
    """A model of GPU: its peak figures, its hardware features and its tile sizes."""

    name: str
    platform: str
    arch: str
    memory: int  # In bytes.
    bandwidth: float  # In bytes a second.
    units: int  # Compute units, which NVIDIA calls SMs.
    wavefront: int  # The threads in a warp.
    lds: int  # The bytes of shared memory (AMD's local data share) that a workgroup may use.
    widens_fp8: bool  # Whether Triton has a hardware instruction to convert from e4m3fn.
    rounds_bfloat16: bool  # Whether the card has an instruction that rounds float32 to bfloat16.
    tiles: Tiles


_KIB, _GIB = 2**10, 2**30
_CDNA3 = Tiles(8192, 8192, MatmulTiles(64, 64, 256, 4), MatmulTiles(128, 256, 64, 4))
_CDNA4 = Tiles(16384, 8192, MatmulTiles(64, 64, 256, 4), MatmulTiles(128, 256, 64, 4))
_RDNA4 = Tiles(8192, 8192, MatmulTiles(64, 64, 256, 4), MatmulTiles(128, 128, 64, 8), 8, 256, 16)
# These tiles were timed on an H100. Its warps are half as wide as CDNA's, so CDNA's prefill tile would spill
# registers.
_HOPPER = Tiles(
    8192, 16384, MatmulTiles(64, 64, 256, 4, 3, 4), MatmulTiles(128, 128, 64, 4, 3), span=64, stages=2
)
CARDS = {
    "mi300x": Card("MI300X", "rocm", "gfx942", 192 * _GIB, 5.3e12, 304, 64, 64 * _KIB, False, False, _CDNA3),
    "mi355x": Card("MI355X", "rocm", "gfx950", 288 * _GIB, 8.0e12, 256, 64, 160 * _KIB, True, True, _CDNA4),
    "r9700": Card("R9700", "rocm", "gfx1201", 32 * _GIB, 0.64e12, 64, 32, 64 * _KIB, False, False, _RDNA4),
    "h100": Card("H100", "cuda", "9.0", 80 * _GIB, 3.35e12, 132, 32, 227 * _KIB, True, True, _HOPPER),
}
# The tests compile the kernels for these cards, one of each AMD architecture above.
AMD_TARGETS = [name for name, card in CARDS.items() if card.platform == "rocm"]
# Each of these cards borrows the tiles of a card above.
CARDS |= {
    "mi325x": CARDS["mi300x"]._replace(name="MI325X", memory=256 * _GIB, bandwidth=6.0e12),
    "mi350x": CARDS["mi355x"]._replace(name="MI350X"),
    "rx7900xtx": CARDS["r9700"]._replace(
        name="RX 7900 XTX", arch="gfx1100", memory=24 * _GIB, bandwidth=0.96e12, units=96
    ),
    "h200": CARDS["h100"]._replace(name="H200", memory=140 * _GIB, bandwidth=4.8e12),
}


def find_card(kind: str, arch: str, units: int | None) -> Card:
    """Return the `Card` for a device that JAX reports as `kind`.

    A card that is not listed borrows the tiles of its architecture, and its memory and bandwidth are 0.
    """
    for card in CARDS.values():
        if f" {card.name} " in f" {kind} " and "PCIe" not in kind and "NVL" not in kind:
            return card
    like = next((card for card in CARDS.values() if arch.startswith(card.arch)), None)
    like = like or CARDS["r9700"]  # The R9700 has the smallest tiles.
    return like._replace(name=kind, arch=arch, units=units or like.units, memory=0, bandwidth=0)
