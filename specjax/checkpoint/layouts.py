"""Translating each publisher's tensor names and shapes into the one layout that specjax's models expect.

In this plain layout, the decoder's tensors are under `model.`, each expert has tensors of its own, and the
gate and up projections are separate. Tensors for images and sound are left out.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import numpy as np

from specjax.checkpoint.tensors import Index, TensorInfo, Tensors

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
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:\.weight)?(_scale_inv|_scale)?")
_FUSED_MLP = re.compile(r"(.*)\.gate_up_proj\.weight")


def plain_name(name: str) -> str:
    """The name that a tensor or a module has in the plain layout."""
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def is_text(name: str) -> bool:
    """Whether a tensor belongs to the language model, and not to a tower for images or sound."""
    return not _NOT_TEXT.match(name)


def in_plain_layout(stored: Tensors, join_scales: Callable[[Tensors], Tensors] = dict) -> Tensors:
    """Rename the tensors, and split stacked experts and fused gate-and-up matrices, without reading data.

    `join_scales` attaches quantisation scales to their matrices. It runs before a fused matrix is halved,
    because a block of rows that share a scale may lie across the middle.
    """
    matrices: Tensors = {}
    for name, info in ((plain_name(name), info) for name, info in stored.items() if is_text(name)):
        if len(info.shape) == 3 and (match := _FUSED_EXPERTS.fullmatch(name)):
            names = (
                f"{match[1]}.{index}.{match[2]}_proj.weight{match[3] or ''}" for index in range(info.shape[0])
            )
            matrices |= {name: _one_of(info, index) for index, name in enumerate(names)}
        else:
            matrices[name] = info
    tensors: Tensors = {}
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


def _one_of(stack: TensorInfo, which: int) -> TensorInfo:
    """One expert's matrix, out of a tensor that stacks those of all experts."""
    return _view(stack, stack.shape[1:], lambda index: stack.piece((slice(which, which + 1), *index))[0])


def _half_of(info: TensorInfo, which: int) -> TensorInfo:
    """The upper (0) or lower (1) half of a matrix's rows."""
    height, packed = info.shape[0] // 2, info.read_packed

    def moved(index: Index) -> Index:
        return slice(which * height + index[0].start, which * height + index[0].stop), index[1]

    half = _view(info, (height, info.shape[1]), lambda index: info.piece(moved(index)))
    return half._replace(read_packed=lambda index: packed(moved(index))) if packed else half
