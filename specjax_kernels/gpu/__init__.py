"""Pallas kernels, on the Triton backend: the one that serves both ROCm and CUDA."""

from specjax_kernels.backend import Backend
from specjax_kernels.gpu import attention


class PallasBackend(Backend):
    paged_attention = staticmethod(attention.paged_attention)
