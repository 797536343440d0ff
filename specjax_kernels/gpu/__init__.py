"""The Pallas kernels for ROCm and CUDA. `cards.py` defines the terms program and tile."""

from specjax_kernels.gpu.backend import PallasBackend, SimulatedBackend

__all__ = ["PallasBackend", "SimulatedBackend"]
