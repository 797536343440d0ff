"""Translating each publisher's tensor names and shapes into the one layout that specjax's models expect.

In this plain layout, the decoder's tensors are under `model.`, each expert has tensors of its own, and a
matrix has a row for each output. A fused gate-and-up matrix is cut into an upper and a lower half, which are
named `gate_proj` and `up_proj`. Tensors for images and sound are left out.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import numpy as np

from specjax.checkpoint.cache_scales import split_off_cache_scales
from specjax.checkpoint.tensors import FLOATS, Index, TensorInfo, Tensors

_NOT_TEXT = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|mm_projector|multi_modal_projector"
    r"|patch_merge_mlp)\."
)
_RENAMES = [
    (re.compile(pattern), name)
    for pattern, name in {
        r"^model\.language_model\.": "model.",
        r"^language_model\.": "",
        # The rest are MiniMax's names.
        r"\.block_sparse_moe\.e_score": ".mlp.gate.e_score",
        r"\.block_sparse_moe\b": ".mlp",
        r"\.w1\b": ".gate_proj",
        r"\.w3\b": ".up_proj",
        r"\.w2\b": ".down_proj",
        r"\.indexer\.": ".index_",
    }.items()
]
_FUSED_EXPERTS = re.compile(
    r"(.*\.experts)\.(gate_up|down)_proj(?:\.weight)?(_scale_inv|_scales?|_blocks|_bias)?"
)
# For each ending of a stack of experts: its number of axes, and the ending of one expert's tensor.
_STACKS = {
    None: (3, "weight"),
    "_scale": (3, "weight_scale"),
    "_scale_inv": (3, "weight_scale_inv"),
    # The rest are gpt-oss's. Its MXFP4 codes have an axis for the blocks of a row, and one for their bytes.
    "_blocks": (4, "weight"),
    "_scales": (3, "weight_scale"),
    "_bias": (2, "bias"),
}
_FUSED_MLP = re.compile(r"(.*)\.gate_up_proj\.weight")


def plain_name(name: str) -> str:
    """The name that a tensor or a module has in the plain layout."""
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def is_text(name: str) -> bool:
    """Whether a tensor belongs to the language model, and not to a tower for images or sound."""
    return not _NOT_TEXT.match(name)


def transposed_stacks(stored: Tensors) -> Tensors:
    """The transposes of the stacks of experts that transformers stores with a row for each input.

    Those are gpt-oss's unquantised experts. Other families use the same names, but have no biases.
    """
    return {
        name: _transposed(info)
        for name, info in stored.items()
        if f"{name}_bias" in stored and len(info.shape) == 3 and info.dtype in FLOATS
    }


def in_plain_layout(stored: Tensors, join_scales: Callable[[Tensors], Tensors] = dict) -> Tensors:
    """Rename the tensors, and split stacked experts and fused gate-and-up matrices, without reading data.

    `join_scales` attaches quantisation scales to their matrices. It runs before a fused matrix is halved,
    because a block of rows that share a scale may lie across the middle.
    """
    matrices: Tensors = {}
    named = {plain_name(name): info for name, info in stored.items() if is_text(name)}
    for name, info in (named | transposed_stacks(named)).items():
        if (match := _FUSED_EXPERTS.fullmatch(name)) and len(info.shape) == _STACKS[match[3]][0]:
            stack, ending = _with_whole_rows(info) if len(info.shape) == 4 else info, _STACKS[match[3]][1]
            names = (f"{match[1]}.{index}.{match[2]}_proj.{ending}" for index in range(info.shape[0]))
            matrices |= {name: _one_of(stack, index) for index, name in enumerate(names)}
        else:
            matrices[name] = info
    tensors, matrices = split_off_cache_scales(matrices)
    for name, info in join_scales(matrices).items():
        if len(info.shape) == 2 and info.shape[0] % 2 == 0 and (match := _FUSED_MLP.fullmatch(name)):
            tensors |= {
                f"{match[1]}.{kind}_proj.weight": _half_of(info, i) for i, kind in enumerate(("gate", "up"))
            }
        else:
            tensors[name] = info
    return tensors


def _view(info: TensorInfo, shape: tuple[int, ...], read: Callable[[Index], np.ndarray]) -> TensorInfo:
    """A tensor of this shape whose slices come from `read`."""
    whole = functools.partial(read, tuple(slice(0, size) for size in shape))
    return info._replace(shape=shape, read=whole, read_slices=read)


def _transposed(stack: TensorInfo) -> TensorInfo:
    count, height, width = stack.shape
    return _view(stack, (count, width, height), lambda at: stack.piece((at[0], at[2], at[1])).swapaxes(1, 2))


def _with_whole_rows(stack: TensorInfo) -> TensorInfo:
    """A stack of matrices whose rows are cut into blocks, with the blocks of each row joined."""
    count, height, blocks, size = stack.shape

    def read(index: Index) -> np.ndarray:
        rows = stack.piece((*index[:2], slice(None), slice(None)))
        return rows.reshape(*rows.shape[:2], blocks * size)[:, :, index[2]]

    return _view(stack, (count, height, blocks * size), read)


def _one_of(stack: TensorInfo, which: int) -> TensorInfo:
    """One expert's matrix or bias, out of a tensor that stacks those of all experts."""
    return _view(stack, stack.shape[1:], lambda index: stack.piece((slice(which, which + 1), *index))[0])


def _half_of(info: TensorInfo, which: int) -> TensorInfo:
    """The upper (0) or lower (1) half of a matrix's rows."""
    height, packed = info.shape[0] // 2, info.read_packed

    def moved(index: Index) -> Index:
        return slice(which * height + index[0].start, which * height + index[0].stop), index[1]

    half = _view(info, (height, info.shape[1]), lambda index: info.piece(moved(index)))
    return half._replace(read_packed=lambda index: packed(moved(index))) if packed else half
