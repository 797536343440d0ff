"""specjax's ops. Each has one signature, a plain-XLA reference, and a faster kernel where it pays."""

from specjax_kernels.backend import Backend
from specjax_kernels.cards import CARDS
from specjax_kernels.mesh import AXIS, WHOLE, Placement, Split, spec_of
from specjax_kernels.paging import CAUSAL, PAGE_SIZE, KVPages, Mask, Sequences
from specjax_kernels.platforms import PlatformError, imagine, select_backend
from specjax_kernels.reference.rows import Norm
from specjax_kernels.reference.sampling import Filters, TopLogprobs, derive_keys, top_k, uniform
from specjax_kernels.weights import Format, Weight, outline, stored_bytes

__all__ = [
    "AXIS",
    "CARDS",
    "CAUSAL",
    "PAGE_SIZE",
    "WHOLE",
    "Backend",
    "Filters",
    "Format",
    "KVPages",
    "Mask",
    "Norm",
    "Placement",
    "PlatformError",
    "Sequences",
    "Split",
    "TopLogprobs",
    "Weight",
    "derive_keys",
    "imagine",
    "outline",
    "select_backend",
    "spec_of",
    "stored_bytes",
    "top_k",
    "uniform",
]
