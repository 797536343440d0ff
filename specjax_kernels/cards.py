"""The GPUs that specjax knows: their vendors' peak figures, and the tile sizes for each."""

from __future__ import annotations

from typing import NamedTuple


class MatmulTiles(NamedTuple):
    rows: int
    outputs: int
    depth: int  # Inputs in one step of the loop, for 16-bit activations.
    warps: int
    stages: int = 1  # Of Triton's software pipeline.
    programs_per_unit: int = 2  # Short of these, programs share out the inputs too.


class Tiles(NamedTuple):
    """The listed ones compile without spilling registers. A card's trial times them against others."""

    queries: int  # Elements in a tile of attention's queries.
    keys: int  # Bytes in a tile of its keys or values, once widened.
    few_rows: MatmulTiles
    many_rows: MatmulTiles
    warps: int = 4  # Of attention and DeltaNet.
    widest_head: int = 512  # Whose queries stay in registers.
    state_columns: int = 32  # Of a DeltaNet matrix, in one program.
    programs_per_unit: int = 2  # Short of these, attention's programs share out the context too.
    span: int = 32  # The most positions in one step of attention's loop. On AMD's cards 64 spill registers.
    stages: int = 1  # Of Triton's software pipeline, in that loop.
    dense_rows: int = 0  # Up to these, unquantised weights go to the matmul kernel, not to the vendor's GEMM.


class Card(NamedTuple):
    name: str
    platform: str
    arch: str
    memory: int  # Bytes.
    bandwidth: float  # Bytes a second.
    units: int  # Compute units, or SMs.
    wavefront: int
    lds: int  # Bytes of shared memory for a workgroup.
    widens_fp8: bool  # Whether Triton converts e4m3fn in its hardware.
    rounds_bfloat16: bool  # Whether an instruction rounds float32 to it.
    tiles: Tiles


_KIB, _GIB = 2**10, 2**30
_CDNA3 = Tiles(8192, 8192, MatmulTiles(64, 64, 256, 4), MatmulTiles(128, 256, 64, 4))
_CDNA4 = Tiles(16384, 8192, MatmulTiles(64, 64, 256, 4), MatmulTiles(128, 256, 64, 4))
_RDNA4 = Tiles(8192, 8192, MatmulTiles(64, 64, 256, 4), MatmulTiles(128, 128, 64, 8), 8, 256, 16)
# Timed on an H100. Its warps are half as wide as CDNA's, so CDNA's prefill tile would spill registers.
_HOPPER = Tiles(
    8192, 16384, MatmulTiles(64, 64, 256, 4, 3, 4), MatmulTiles(128, 128, 64, 4, 3), span=64, stages=2
)
CARDS = {
    "mi300x": Card("MI300X", "rocm", "gfx942", 192 * _GIB, 5.3e12, 304, 64, 64 * _KIB, False, False, _CDNA3),
    "mi355x": Card("MI355X", "rocm", "gfx950", 288 * _GIB, 8.0e12, 256, 64, 160 * _KIB, True, True, _CDNA4),
    "r9700": Card("R9700", "rocm", "gfx1201", 32 * _GIB, 0.64e12, 64, 32, 64 * _KIB, False, False, _RDNA4),
    "h100": Card("H100", "cuda", "9.0", 80 * _GIB, 3.35e12, 132, 32, 227 * _KIB, True, True, _HOPPER),
}
# One card of each architecture that the kernels are compiled for in the tests.
AMD_TARGETS = [name for name, card in CARDS.items() if card.platform == "rocm"]
# These take the tiles of one above.
CARDS |= {
    "mi325x": CARDS["mi300x"]._replace(name="MI325X", memory=256 * _GIB, bandwidth=6.0e12),
    "mi350x": CARDS["mi355x"]._replace(name="MI350X"),
    "rx7900xtx": CARDS["r9700"]._replace(
        name="RX 7900 XTX", arch="gfx1100", memory=24 * _GIB, bandwidth=0.96e12, units=96
    ),
    "h200": CARDS["h100"]._replace(name="H200", memory=140 * _GIB, bandwidth=4.8e12),
}


def find_card(kind: str, arch: str, units: int | None) -> Card:
    """For a device. One that is not listed borrows the tiles of its architecture, and has no peak figures."""
    for card in CARDS.values():
        if f" {card.name} " in f" {kind} " and "PCIe" not in kind and "NVL" not in kind:
            return card
    like = next((card for card in CARDS.values() if arch.startswith(card.arch)), None)
    like = like or CARDS["r9700"]  # The smallest tiles.
    return like._replace(name=kind, arch=arch, units=units or like.units, memory=0, bandwidth=0)
