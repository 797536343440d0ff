"""specjax's ops. Each has one signature, a plain-XLA reference, and a faster kernel where it pays."""

from specjax_kernels.backend import Backend
from specjax_kernels.paging import CAUSAL, PAGE_SIZE, KVPages, Mask, Sequences
from specjax_kernels.platforms import PlatformError, select_backend
from specjax_kernels.reference.rows import Norm
from specjax_kernels.reference.sampling import Filters, TopLogprobs, derive_keys, uniform
from specjax_kernels.weights import Format, Weight, stored_bytes

__all__ = [
    "CAUSAL",
    "PAGE_SIZE",
    "Backend",
    "Filters",
    "Format",
    "KVPages",
    "Mask",
    "Norm",
    "PlatformError",
    "Sequences",
    "TopLogprobs",
    "Weight",
    "derive_keys",
    "select_backend",
    "stored_bytes",
    "uniform",
]
