"""Finding out what a checkpoint is, target or drafter, and which tensors it should have."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from specjax.checkpoint import Checkpoint, Precision, check_tensors, count_parameters, tensor_shapes
from specjax.checkpoint.placeholders import placeholders
from specjax.checkpoint.tensors import DTYPES
from specjax.drafters import detect_method, mtp
from specjax.drafters.formats.reading import SHAPES_ONLY, open_target
from specjax.drafters.method import Contents
from specjax.errors import InputError
from specjax.models import build_model, family_of
from specjax_kernels import stored_bytes


def contents_of(checkpoint: Checkpoint, target_name: str | None = None) -> Contents:
    """What the checkpoint holds. A drafter is also checked against the target that is named, if any."""
    method, target = detect_method(checkpoint), open_target(target_name) if target_name else None
    if method is None:
        family_of(checkpoint)  # If the family is unknown, its quantisation is beside the point.
    checkpoint.packing("")  # This refuses a quantisation that specjax cannot read, before any download.
    if method and method.contents:
        return method.contents(checkpoint, target)
    if target is not None:
        raise InputError(f"{checkpoint.name} is no drafter, so it has no use for a target. Remove --target.")
    target, kind = build_model(checkpoint, SHAPES_ONLY), f"a {checkpoint.config['model_type']} target"
    if layer := mtp.layer_in(checkpoint, target):
        kind += " with an MTP layer"
    return Contents(kind, "Hugging Face", [target, layer], checkpoint.tensors, target.spare_tensors, {})


def sizes_by_format(contents: Contents, precision: Precision) -> dict[str, int]:
    """The bytes that the matrices take in each format when they are loaded at `precision`."""
    sizes: Counter[str] = Counter()
    for weight in placeholders(contents.modules):
        if weight.role != "vector":
            sizes[precision.format(weight)] += precision.bytes(weight)
    return dict(sizes.most_common())


def identify(name: str, revision: str | None = None, overrides: Any = None) -> dict[str, Any]:
    """Describe a checkpoint for `specjax inspect`, without downloading its weights.

    The sizes come from the files' headers if the weights are on this machine, and otherwise from the config.
    `overrides` is the setting `hf_overrides`, which applies only to a target.
    """
    checkpoint = Checkpoint.open(name, revision)
    if detect_method(checkpoint) is None:
        checkpoint = checkpoint.with_overrides(overrides)
    checkpoint = replace(checkpoint, dummy=not checkpoint.has_weights)
    contents, method = contents_of(checkpoint), detect_method(checkpoint)
    sizes: Counter[str] = Counter()
    if checkpoint.dummy:
        sizes.update(sizes_by_format(contents, Precision(checkpoint.dtype, None, checkpoint.packing)))
    else:
        check_tensors(contents.modules, name, contents.tensors, contents.spare)
        for info in (contents.tensors[tensor] for tensor in tensor_shapes(contents.modules)):
            plain = math.prod(info.shape) * DTYPES[info.dtype].itemsize
            sizes[info.format or DTYPES[info.dtype].name] += (
                stored_bytes(info.shape, info.format) if info.format else plain
            )
    return {
        "name": name,
        "kind": contents.kind,
        "method": method and method.name,
        "layout": "specjax" if checkpoint.manifest else contents.layout,
        "source_layout": contents.layout,
        "origin": checkpoint.manifest and checkpoint.manifest.origin,
        "parameters": count_parameters(contents.modules)[0],
        "bytes": dict(sizes.most_common()),
        "estimated": checkpoint.dummy,
        "target": contents.needs,
    }
