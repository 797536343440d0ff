"""Reading checkpoints that were released in quantised form.

A quantised matrix and its scales become one tensor, in a format that the kernels read without decoding it.
The tensors in the files decide that format. This module reads the layout that most tools share, in which
`weight_scale` stands beside the codes, and `gptq.py` reads that of GPTQ and AWQ.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import numpy as np

from specjax.checkpoint.declared import ADVICE, Scheme, unsigned_format
from specjax.checkpoint.gptq import gptq_parts
from specjax.checkpoint.packed import Parts, packed_tensor, span, unpack
from specjax.checkpoint.tensors import FLOATS, TensorInfo, Tensors
from specjax.errors import CheckpointError
from specjax_kernels import BLOCK, ENCODINGS, Format, with_zero_points

# These tensors are not needed: activations and the KV cache keep their own precision, and a weight's shape
# follows from its data.
_UNUSED = re.compile(
    r".*\.((input|input_global|output|prob_output|kv|[qkv])_(scale|zero_point)|weight_shape)"
)
# The tensors that make up one quantised weight, in the shared layout and in that of GPTQ and AWQ.
_SCALES = "weight_scale", "weight_scale_inv"
_GLOBAL_SCALES = "weight_scale_2", "weight_global_scale"  # Model Optimizer's, and compressed-tensors'.
_SHARED = "weight", "weight_packed", "weight_zero_point", "weight_g_idx", *_SCALES, *_GLOBAL_SCALES
_GPTQ = "qweight", "scales", "qzeros", "g_idx"
_UNREADABLE = re.compile(
    r".*\.(weight_zero_point|weight_g_idx|weight_global_scale|weight_scale_2|qweight|pre_quant_scale)"
)

_BYTES = "U8", "F8_E8M0"  # The dtypes of scales that are one-byte exponents.
_ALL = slice(None)


def join_scales(name: str, scheme_of: Callable[[str], Scheme | None], stored: Tensors) -> Tensors:
    """Merge each quantised matrix of the checkpoint `name` with its scales into one tensor.

    `scheme_of` gives what the config says of a module.
    """
    tensors = {tensor: info for tensor, info in stored.items() if not _UNUSED.fullmatch(tensor)}
    for module, _, last in (tensor.rpartition(".") for tensor in list(tensors)):
        is_gptq = last == "scales" and f"{module}.qweight" in tensors
        if not is_gptq and last not in _SCALES:
            continue
        kinds = _GPTQ if is_gptq else _SHARED
        own = {kind: tensors.pop(f"{module}.{kind}") for kind in kinds if f"{module}.{kind}" in tensors}
        if data := own.get("qweight") or own.get("weight_packed") or own.get("weight"):
            weight = f"{module}.weight of {name}"
            tensors[f"{module}.weight"] = packed_tensor(
                weight, _parts(weight, own, data, scheme_of(module)), data.file
            )
    for tensor in filter(_UNREADABLE.fullmatch, tensors):
        raise CheckpointError(f"{name} has {tensor}, from a quantisation that specjax cannot read. {ADVICE}")
    return tensors


def _parts(name: str, own: Tensors, data: TensorInfo, scheme: Scheme | None) -> Parts:
    if "qweight" not in own:
        parts = _shared_parts(own, data, scheme or Scheme("int4"))
    elif scheme and scheme.zero_offset is not None:
        parts = gptq_parts(own, scheme)
    else:  # The tensors do not show how their zero points are stored.
        raise CheckpointError(
            f"{name} is quantised with GPTQ or AWQ, but the quantization_config does not say so. Check that "
            "config.json and the weights come from the same release."
        )
    if parts is None:
        scales = next(own[kind] for kind in (*_SCALES, "scales") if kind in own)
        others = "".join(
            f" and {kind} {x.dtype} {x.shape}" for kind, x in own.items() if x not in (data, scales)
        )
        raise CheckpointError(
            f"{name} is {data.dtype} {data.shape} with {scales.dtype} scales {scales.shape}{others}, "
            f"which specjax cannot read. {ADVICE}"
        )
    return parts


def _format(own: Tensors, data: TensorInfo, scales: TensorInfo, bits: int, group: int) -> Format | None:
    """The format that holds a weight's values. `group` is 0 if a row has one scale."""
    has_zero_points, global_scales = "weight_zero_point" in own, [own[x] for x in _GLOBAL_SCALES if x in own]
    if (data.dtype, scales.dtype) == ("U8", "F8_E4M3"):
        is_whole = [math.prod(x.shape) for x in global_scales] == [1] and not has_zero_points
        return "nvfp4" if is_whole and group % 16 == 0 else None
    if global_scales or group % BLOCK:
        return None
    if data.dtype not in ("I8", "I32"):
        floats: dict[tuple[str, bool], Format] = {
            ("F8_E4M3", False): "fp8_scaled",
            ("F8_E4M3", True): "fp8",
            ("U8", True): "mxfp4",
        }
        return None if has_zero_points else floats.get((data.dtype, scales.dtype in _BYTES))
    if scales.dtype not in FLOATS:
        return None
    if has_zero_points:
        return unsigned_format(bits, group)
    if bits == 4:
        return "int4"
    if (data.dtype, scales.dtype, group or data.shape[1]) == ("I8", "F16", BLOCK):
        return "int8"  # `specjax convert` writes this.
    return unsigned_format(8, group) if group else "int8_channel"


def _shared_parts(own: Tensors, data: TensorInfo, scheme: Scheme) -> Parts | None:
    """The parts of the module that has the tensors `own`, or None if they do not fit each other."""
    scales, zeros = next(own[kind] for kind in _SCALES if kind in own), own.get("weight_zero_point")
    if len(data.shape) != 2 or len(scales.shape) > 2:
        return None
    # Only the config says how many codes compressed-tensors has packed into a word.
    packed_bits = ENCODINGS[scheme.format].bits if "weight_packed" in own else 4
    bits, per_element = {"I32": (packed_bits, 32 // packed_bits), "U8": (4, 2)}.get(data.dtype, (8, 1))
    shape, grid = (data.shape[0], data.shape[1] * per_element), (*scales.shape, 1, 1)[:2]
    height, group = span(shape[0], grid[0]), span(shape[1], grid[1], scheme.group)
    if not height or not group or not (format := _format(own, data, scales, bits, group * (grid[1] > 1))):
        return None
    packed_zeros = "I32", (-(-grid[0] * bits // 32), grid[1])
    if zeros and (zeros.dtype, zeros.shape) not in (packed_zeros, ("I8", scales.shape)):
        return None

    def read_codes(rows: slice) -> np.ndarray:
        codes = np.ascontiguousarray(data.piece((rows, _ALL))).view(np.uint8)
        is_signed = format.startswith("int8")
        # Packed integers are stored with half their range added, and I8 ones as they are.
        codes = codes ^ np.uint8(128) if is_signed != (data.dtype == "I8") else codes
        return codes.view(np.int8) if is_signed else codes

    def read_zero_points() -> np.ndarray:
        if zeros and zeros.dtype == "I32":  # These are packed along the outputs.
            return unpack(zeros.read().T, bits).T[: grid[0]]
        signed = zeros.read().reshape(grid) if zeros else np.zeros(grid, np.int8)
        return signed.view(np.uint8) + np.uint8(2 ** (bits - 1))

    def read_scales(rows: slice) -> np.ndarray:
        tops = slice(rows.start // height, -(-rows.stop // height))
        values = scales.piece((tops, _ALL)) if len(scales.shape) == 2 else scales.read().reshape(grid)[tops]
        if format.startswith("uint"):
            values = with_zero_points(values, read_zero_points()[tops])
        elif (size := ENCODINGS[format].scale_bytes) == 1:
            values = values.view(np.uint8)
        else:
            values = values.astype(f"f{size}", copy=False)
        return values[np.arange(rows.start, rows.stop) // height - tops.start] if height > 1 else values

    def read_global_scale() -> np.ndarray:
        [(kind, value)] = [(x, own[x].read().astype(np.float32)) for x in _GLOBAL_SCALES if x in own]
        return 1 / value if kind == "weight_global_scale" else value

    global_scale = read_global_scale if format == "nvfp4" else None
    return Parts(shape, format, group, read_codes, read_scales, global_scale, own.get("weight_g_idx"))
