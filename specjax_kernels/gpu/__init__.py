"""Pallas kernels for ROCm and CUDA."""

from specjax_kernels.gpu.backend import ImaginedBackend, PallasBackend

__all__ = ["ImaginedBackend", "PallasBackend"]
