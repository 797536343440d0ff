"""One layout for every publisher's: the decoder at `model.`, and a tensor for each expert."""

from __future__ import annotations

import functools
import re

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
        # MiniMax's.
        r"\.block_sparse_moe\.e_score": ".mlp.gate.e_score",
        r"\.block_sparse_moe\b": ".mlp",
        r"\.w1\b": ".gate_proj",
        r"\.w3\b": ".up_proj",
        r"\.w2\b": ".down_proj",
        r"\.indexer\.": ".index_",
    }.items()
]
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:\.weight)?(_scale_inv|_scale)?")
_FUSED_MLP = re.compile(r"(.*)\.gate_up_proj\.(.*)")


def plain_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def is_text(name: str) -> bool:
    """Whether a tensor belongs to the language model, and not to a tower for images or sound."""
    return not _NOT_TEXT.match(name)


def in_plain_layout(stored: Tensors) -> Tensors:
    tensors: Tensors = {}
    for name, info in ((plain_name(name), info) for name, info in stored.items() if is_text(name)):
        if len(info.shape) == 3 and (match := _FUSED_EXPERTS.fullmatch(name)):
            for expert in range(info.shape[0]):
                parts = (
                    _halves(info, expert) if match[2] == "gate_up" else {"down": _rows(info, expert, 0, 1)}
                )
                tensors |= {
                    f"{match[1]}.{expert}.{kind}_proj.weight{match[3] or ''}": x for kind, x in parts.items()
                }
        elif len(info.shape) == 2 and (match := _FUSED_MLP.fullmatch(name)):
            tensors |= {f"{match[1]}.{kind}_proj.{match[2]}": x for kind, x in _halves(info, None).items()}
        else:
            tensors[name] = info
    return tensors


def _halves(info: TensorInfo, expert: int | None) -> Tensors:
    return {"gate": _rows(info, expert, 0, 2), "up": _rows(info, expert, 1, 2)}


def _rows(info: TensorInfo, expert: int | None, piece: int, pieces: int) -> TensorInfo:
    """One of the equal runs of a matrix's rows. The matrix may be one of a stack."""
    height, width = info.shape[-2] // pieces, info.shape[-1]

    def read(index: Index) -> np.ndarray:
        within = slice(piece * height + index[0].start, piece * height + index[0].stop), index[1]
        return info.piece(within) if expert is None else info.piece((slice(expert, expert + 1), *within))[0]

    return TensorInfo(
        (height, width), info.dtype, functools.partial(read, (slice(0, height), slice(0, width))), read
    )
