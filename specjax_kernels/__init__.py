"""The ops that specjax's models are built from, such as matmul, attention and sampling.

Each op has one signature and a reference, which is its version in plain XLA. Where it helps, an op also has a
faster kernel: Pallas on a GPU, and C++ on a CPU. `select_backend` returns the `Backend` that holds the
fastest ops for the machine.
"""

from specjax_kernels.backend import Backend
from specjax_kernels.cards import CARDS
from specjax_kernels.mesh import AXIS, WHOLE, Placement, Split, spec_of
from specjax_kernels.paging import CAUSAL, PAGE_SIZE, KVPages, Mask, Sequences
from specjax_kernels.platforms import PlatformError, select_backend, simulate_card
from specjax_kernels.quantisers import with_zero_points
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps
from specjax_kernels.reference.latent import Chosen, LatentSizes, locate_rows, rows_within
from specjax_kernels.reference.routing import Sorting
from specjax_kernels.reference.rows import Heads, Norm
from specjax_kernels.reference.sampling import Filters, TopLogprobs, derive_keys, sample_among, top_k, uniform
from specjax_kernels.weights import (
    BLOCK,
    ENCODINGS,
    Format,
    Matrix,
    Packed,
    Weight,
    abstract_weight,
    convert_in_chunks,
    encode,
    format_for_width,
    stored_bytes,
)

__all__ = [
    "AXIS",
    "BLOCK",
    "CARDS",
    "CAUSAL",
    "ENCODINGS",
    "PAGE_SIZE",
    "WHOLE",
    "Backend",
    "Chosen",
    "DeltaParams",
    "DeltaState",
    "Filters",
    "Format",
    "Heads",
    "KVPages",
    "LatentSizes",
    "Mask",
    "Matrix",
    "Norm",
    "Packed",
    "Placement",
    "PlatformError",
    "Sequences",
    "Sorting",
    "Split",
    "Steps",
    "TopLogprobs",
    "Weight",
    "abstract_weight",
    "convert_in_chunks",
    "derive_keys",
    "encode",
    "format_for_width",
    "locate_rows",
    "rows_within",
    "sample_among",
    "select_backend",
    "simulate_card",
    "spec_of",
    "stored_bytes",
    "top_k",
    "uniform",
    "with_zero_points",
]
