"""Pallas kernels for ROCm and CUDA."""

from specjax_kernels.gpu.backend import PallasBackend, SimulatedBackend

__all__ = ["PallasBackend", "SimulatedBackend"]
