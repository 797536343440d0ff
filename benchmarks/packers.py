"""Quantising one matrix with the library that defines each format, and dequantising it with that library.

    pip install --no-deps autoawq==0.2.9 auto_gptq==0.7.1 nvidia-modelopt==0.49.0
    pip install omegaconf pulp

Each function returns the tensors of a module, by the last part of their names, and the values that its
library reads from them.
"""

import importlib
import importlib.util
import sys
import types
from typing import Any
from unittest import mock

import torch
from compressed_tensors.compressors.base import BaseCompressor  # type: ignore[import-untyped]
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam  # type: ignore[import-untyped]

Packed = tuple[dict[str, Any], Any]


def _module(name: str) -> Any:
    """Import a module without running its packages' `__init__`, which need CUDA or an old transformers."""
    words = name.split(".")
    for package in (".".join(words[:end]) for end in range(1, len(words))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                sys.exit(f"{package} is missing. See benchmarks/packers.py for how to install it.")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def _linear(weight: Any) -> Any:
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.data = weight.clone()
    return layer


def awq(weight: Any, group_size: int) -> Packed:
    """AutoAWQ's rounding and GEMM layout. Its search for scales, which changes no layout, is left out."""
    gemm = _module("awq.modules.linear.gemm")
    with mock.patch.dict(
        sys.modules, dict.fromkeys(["awq.quantize.scale", "awq.utils.calib_data"], mock.Mock())
    ):
        linears = sys.modules["awq.modules.linear"].__dict__
        linears |= dict.fromkeys(f"WQLinear_{kind}" for kind in ("GEMM", "GEMV", "Marlin", "GEMVFast"))
        quantiser = _module("awq.quantize.quantizer").AwqQuantizer
    settings = types.SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
    rounded, scales, zeros = quantiser.pseudo_quantize_tensor(settings, weight)
    layer = gemm.WQLinear_GEMM.from_linear(_linear(rounded), 4, group_size, False, scales.T, zeros.T)
    values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size)
    return dict(layer.state_dict()), values.T


def gptq(weight: Any, inputs: Any, bits: int, group_size: int, sym: bool, desc_act: bool) -> Packed:
    """AutoGPTQ's whole algorithm, calibrated on the rows of `inputs`."""
    solver = _module("auto_gptq.quantization.gptq").GPTQ(source := _linear(weight))
    solver.quantizer.configure(bits, perchannel=True, sym=sym)
    solver.add_batch(inputs, None)
    with mock.patch.object(torch.cuda, "synchronize"):
        scales, zeros, g_idx = solver.fasterquant(group_size=group_size, actorder=desc_act)
    kind = _module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    layer = kind(bits, group_size, *weight.shape[::-1], bias=False)
    layer.pack(source.half(), scales, zeros, g_idx)
    tensors = dict(layer.state_dict())
    return tensors, layer.float()(torch.eye(weight.shape[1])).T


def modelopt(weight: Any) -> Packed:
    """Model Optimizer's NVFP4, under the names that its export gives the tensors."""
    kind = importlib.import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scales, overall = kind.quantize(weight, 16)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}, values


def compressed(weight: Any, scheme: Any) -> Packed:
    """compressed-tensors' rounding to the range of each group, for a `QuantizationScheme` with a format."""
    groups = weight.reshape(len(weight), -1, scheme.weights.group_size or weight.shape[1])
    low, high, tensors = groups.amin(2), groups.amax(2), {"weight": weight}
    if scheme.weights.strategy == "tensor_group":
        tensors["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scales, zero_points = calculate_qparams(low, high, scheme.weights, tensors.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    tensors = compressor.compress(
        tensors | {"weight_scale": scales, "weight_zero_point": zero_points}, scheme
    )
    wide = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return tensors, compressor.decompress(wide, scheme)["weight"].float()
