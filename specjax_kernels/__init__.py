"""specjax's ops. Each has one signature, a plain-XLA reference, and a faster kernel where it pays."""

from specjax_kernels.backend import Backend
from specjax_kernels.paging import PAGE_SIZE, KVPages, Sequences
from specjax_kernels.platforms import PlatformError, select_backend
from specjax_kernels.reference.rows import Norm
from specjax_kernels.reference.sampling import Filters, TopLogprobs, derive_keys, uniform
from specjax_kernels.weights import Format, Weight, stored_bytes

__all__ = [
    "PAGE_SIZE",
    "Backend",
    "Filters",
    "Format",
    "KVPages",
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
