"""Reading checkpoints that were released in quantised form.

A quantised matrix and its scales become one tensor, in a format that the kernels read without decoding it.
The tensors in the files decide that format. The `quantization_config` only serves to refuse an unreadable
checkpoint, and to plan memory, before the weights are downloaded.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoint.layouts import plain_name
from specjax.checkpoint.tensors import Index, TensorInfo, Tensors
from specjax.errors import CheckpointError
from specjax_kernels import BLOCK, Format, Packed

Packing = Callable[[str], Format | None]  # Gives a tensor's quantised format from its name, or None.

_ADVICE = (
    "Use an FP8, MXFP8, MXFP4 or compressed-tensors int4 release, "
    "or the unquantised release with quantization='int8'."
)
_IGNORE_KEYS = "ignore", "exclude", "ignored_layers", "modules_to_not_convert", "exclude_modules"
# These tensors are not needed: activations and the KV cache keep their own precision, and a weight's shape
# follows from its data.
_UNUSED = re.compile(r".*\.((input|output|prob_output|kv|[qkv])_(scale|zero_point)|weight_shape)")
_UNREADABLE = re.compile(r".*\.(weight_zero_point|weight_g_idx|weight_global_scale|weight_scale_2|qweight)")


class _Kind(NamedTuple):
    """How the data and the scales of one quantised format are stored."""

    format: Format
    per_element: int  # The number of weights in one element of the stored data.
    scale_dtype: type


_BYTES = "U8", "F8_E8M0"
_KINDS = {  # The key is the data's dtype, and whether the scales are one-byte exponents.
    ("F8_E4M3", False): _Kind("fp8_scaled", 1, np.float32),
    ("F8_E4M3", True): _Kind("fp8", 1, np.uint8),
    ("U8", True): _Kind("mxfp4", 2, np.uint8),
    ("I8", False): _Kind("int8", 1, np.float16),
    ("I32", False): _Kind("int4", 8, np.float16),
}


def _declared_format(settings: dict[str, Any]) -> tuple[Format | None, str]:
    """The format that a `quantization_config` declares, and a description of it for error messages.

    The format is None if specjax cannot read it.
    """
    method = str(settings.get("quant_method"))
    if settings.get("transform_config") or settings.get("sparsity_config"):
        return None, f"{method} with transforms or sparsity"
    if method == "compressed-tensors":
        schemes = [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]
        for scheme in schemes:
            if not scheme.get("symmetric", True) or scheme.get("actorder") in ("group", "dynamic", True):
                return None, "compressed-tensors with zero points or reordered groups"
        kind, size = f"{schemes[0]['type']}{schemes[0]['num_bits']}", schemes[0].get("group_size") or 0
        known: dict[str, Format] = {
            "int4": "int4",
            "float8": "fp8" if size == BLOCK else "fp8_scaled",
            "float4": "mxfp4",
        }
        format = None if size > 0 and size % BLOCK else known.get(kind)
        return format, f"compressed-tensors {kind} in groups of {size}"
    if method == "quark":
        kind = settings["global_quant_config"]["weight"]["dtype"]
        known = {"fp4": "mxfp4", "fp8_e4m3": "fp8_scaled"}
        return known.get(kind), f"Quark's {kind}"
    known = {"fp8": "fp8_scaled", "mxfp8": "fp8"}
    if method.startswith("modelopt") or "quant_algo" in settings:
        kind = str(settings.get("quantization", settings)["quant_algo"])
        return known.get(kind.lower().partition("_")[0]), f"Model Optimizer's {kind}"
    return known.get(method), method


def declared_packing(name: str, settings: Any) -> Packing:
    """Predict each tensor's format from `settings`, the `quantization_config` of the checkpoint `name`."""
    if not settings:
        return lambda tensor: None
    try:
        format, words = _declared_format(settings)
        levels = settings, settings.get("quantization") or {}
        entries = [str(entry) for level in levels for key in _IGNORE_KEYS for entry in level.get(key) or ()]
        patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
    except (TypeError, LookupError, AttributeError, re.error) as error:
        raise CheckpointError(
            f"The quantization_config of {name} is malformed ({error!r}). {_ADVICE}"
        ) from None
    if format is None:
        raise CheckpointError(f"{name} is quantised with {words}, which specjax cannot read. {_ADVICE}")
    patterns += [re.compile(fnmatch.translate(plain_name(entry))) for entry in entries if "*" in entry]
    modules = {plain_name(entry) for entry in entries}

    @functools.cache
    def of_module(module: str) -> Format | None:
        words = module.split(".")
        runs = {".".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}
        spellings = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
        ignored = runs & modules or any(
            pattern.match(spelling) for pattern in patterns for spelling in spellings
        )
        is_vocabulary = words[-1] in ("embed_tokens", "embed_tokens_per_layer", "lm_head")
        return None if ignored or is_vocabulary else format

    expert = re.compile(r"experts\.\d+")
    return lambda tensor: of_module(expert.sub("experts.0", tensor).removesuffix(".weight"))


def join_scales(name: str, stored: Tensors) -> Tensors:
    """Merge each quantised matrix of the checkpoint `name` with its scales into one tensor."""
    tensors = {tensor: info for tensor, info in stored.items() if not _UNUSED.fullmatch(tensor)}
    for tensor in filter(_UNREADABLE.fullmatch, tensors):
        raise CheckpointError(f"{name} has {tensor}, from a quantisation that specjax cannot read. {_ADVICE}")
    for tensor in [tensor for tensor in tensors if tensor.endswith((".weight_scale", ".weight_scale_inv"))]:
        weight, scales = f"{tensor.rpartition('.')[0]}.weight", tensors.pop(tensor)
        if data := tensors.pop(f"{weight}_packed", None) or tensors.get(weight):
            tensors[weight] = _join(f"{weight} of {name}", data, scales)
    return tensors


def _span(size: int, count: int) -> int | None:
    """How many of `size` rows or columns share each of `count` scales, or None if no number fits.

    The last scale may cover fewer than the others.
    """
    if count < 1:
        return None
    spans = 1 << (-(-size // count) - 1).bit_length(), size // count  # Blocks are powers of two.
    return next((span for span in spans if span and -(-size // span) == count), None)


def _join(name: str, data: TensorInfo, scales: TensorInfo) -> TensorInfo:
    """The tensor made of `data` and `scales`. Reading it packed gives one scale for each block of a row."""
    kind, grid = _KINDS.get((data.dtype, scales.dtype in _BYTES)), (*scales.shape, 1, 1)[:2]
    unreadable = CheckpointError(
        f"{name} is {data.dtype} {data.shape} with {scales.dtype} scales {scales.shape}, "
        f"which specjax cannot read. {_ADVICE}"
    )
    if kind is None or len(data.shape) != 2 or len(scales.shape) > 2:
        raise unreadable
    shape = data.shape[0], data.shape[1] * kind.per_element
    height, width = map(_span, shape, grid)
    if not height or not width or (width % BLOCK and grid[1] > 1):
        raise unreadable
    per_byte = 2 if kind.per_element > 1 else 1

    def read_packed(index: Index) -> Packed:
        rows, columns = index
        byte = np.int8 if kind.format == "int8" else np.uint8
        codes = np.ascontiguousarray(data.piece((rows, slice(None)))).view(byte)
        codes = codes[:, columns.start // per_byte : -(-columns.stop // per_byte)]
        blocks, top = np.arange(columns.start, columns.stop, BLOCK), rows.start // height
        if len(scales.shape) == 2:
            factors = scales.piece((slice(top, -(-rows.stop // height)), slice(None)))
        else:
            factors = scales.read().reshape(grid)[top:]
        factors = (
            factors.view(np.uint8) if scales.dtype in _BYTES else factors.astype(kind.scale_dtype, copy=False)
        )
        factors = factors.repeat(height, axis=0)[rows.start % height :] if height > 1 else factors
        padding = len(blocks) * BLOCK // per_byte - codes.shape[1]
        return Packed(
            np.pad(codes, ((0, 0), (0, padding))) if padding else codes,
            factors[: len(codes)].take(blocks // width, axis=1),
            kind.format,
            columns.stop - columns.start,
        )

    def read(index: Index = (slice(0, shape[0]), slice(0, shape[1]))) -> np.ndarray:
        return read_packed((index[0], slice(0, shape[1]))).values()[:, index[1]]

    return TensorInfo(shape, "F32", read, read, kind.format, read_packed, data.file)
