"""What a checkpoint is, target or drafter, and which tensors it should have. No weights are read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from specjax.checkpoint import Checkpoint, Precision, Tensors, check_tensors, count_parameters, tensor_shapes
from specjax.checkpoint.placeholders import placeholders
from specjax.checkpoint.tensors import DTYPES
from specjax.drafters import assistant, loading, mtp
from specjax.drafters.formats.reading import (
    declared_target,
    detect_method,
    fit_to_target,
    publisher_of,
    read_config,
    with_default_taps,
)
from specjax.drafters.tapped import Extras
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.models import Target, build_model
from specjax_kernels import Backend, stored_bytes

_SCOPE = Scope(Backend(), "bfloat16")


@dataclass(frozen=True)
class Contents:
    kind: str  # A family or a method, in words.
    method: str | None
    layout: str
    modules: Any  # With placeholders.
    tensors: Tensors  # Under the modules' names.
    spare: str
    needs: dict[str, Any]  # Of its target.
    rename: Callable[[str], str] = lambda name: name  # From the plain layout to those names.


def open_target(name: str) -> Target:
    """From its config alone."""
    return build_model(Checkpoint.open(name, dummy=True), _SCOPE)


def contents_of(checkpoint: Checkpoint, target_name: str | None = None) -> Contents:
    """A drafter is checked against the target that is named, if any."""
    method, target = detect_method(checkpoint), open_target(target_name) if target_name else None
    checkpoint.packing("")  # Refuses a quantisation that cannot be read, before any download.
    if method is None and target is not None:
        raise InputError(f"{checkpoint.name} is no drafter, so it has no use for a target. Remove --target.")
    if method is None:
        return _of_target(checkpoint)
    if checkpoint.config.get("model_type") == assistant.MODEL_TYPE:
        return _of_assistant(checkpoint, target)
    return _of_mtp(checkpoint, target) if method == "mtp" else _of_tapped(checkpoint, target)


def _mtp_layer(checkpoint: Checkpoint, target: Target) -> mtp.Mtp:
    config = mtp.read_config(checkpoint.name, checkpoint.text_config, target)
    return mtp.Mtp(config, replace(_SCOPE, centred_norms=target.centred_norms), Extras(1, 0), target)


def _of_target(checkpoint: Checkpoint) -> Contents:
    target = build_model(checkpoint, _SCOPE)
    names, kind = mtp.Names.of(target), f"a {checkpoint.config['model_type']} target"
    stored = any(name.startswith(names.prefix) for name in checkpoint.tensors)
    has_layer = mtp.suits(target) and (
        checkpoint.text_config.get(names.count_key) if checkpoint.dummy else stored
    )
    modules = [target, _mtp_layer(checkpoint, target)] if has_layer else [target]
    kind += " with an MTP layer" * bool(has_layer)
    return Contents(kind, None, "Hugging Face", modules, checkpoint.tensors, target.spare_tensors, {})


def _of_mtp(checkpoint: Checkpoint, target: Target | None) -> Contents:
    name = str(declared_target(checkpoint.config))
    module = _mtp_layer(checkpoint, target or open_target(name))
    return Contents(
        "an MTP layer", "mtp", "specjax train", module, checkpoint.tensors, loading.SPARE, {"name": name}
    )


def _of_assistant(checkpoint: Checkpoint, target: Target | None) -> Contents:
    config, claims = assistant.read_config(checkpoint), CacheClaims()
    if target is not None:
        assistant.check_fit(checkpoint.name, config, target)
    for index in range(config.text_config.num_hidden_layers):
        claims.claim(config.text_config.pages(_SCOPE, index))
    module = assistant.Assistant(_SCOPE, config, claims, assistant.token_order(checkpoint, config), 1)
    needs = {
        "model_type": "gemma4",
        "hidden_size": config.backbone_hidden_size,
        "vocab_size": config.text_config.vocab_size,
    }
    return Contents(
        "a Gemma 4 assistant", "mtp", "Hugging Face", module, checkpoint.tensors, assistant.SPARE, needs
    )


def _of_tapped(checkpoint: Checkpoint, target: Target | None) -> Contents:
    config, tensors = read_config(checkpoint), loading.drafter_tensors(checkpoint)
    needs = {
        "name": config.target_name,
        "hidden_size": config.tap_width,
        "vocab_size": config.body.vocab_size,
        "num_hidden_layers": config.num_target_layers,
    }
    config = (
        fit_to_target(checkpoint.name, config, target.config)
        if target
        else with_default_taps(config, config.num_target_layers or 0)
    )
    if not checkpoint.dummy:
        loading.reduced_vocabulary(checkpoint.name, config, tensors)
    extras = Extras(1, 0, own_embedding=loading.EMBEDDING in tensors, own_head=loading.HEAD in tensors)
    return Contents(
        f"a drafter for {config.method}",
        config.method,
        publisher_of(checkpoint.config),
        loading.CLASSES[config.method](config, _SCOPE, extras),
        tensors,
        loading.SPARE,
        {key: value for key, value in needs.items() if value},
        loading.speculators_name,
    )


def sizes_by_format(contents: Contents, precision: Precision) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for weight in placeholders(contents.modules):
        if weight.role != "vector":
            sizes[precision.format(weight)] += precision.bytes(weight)
    return dict(sizes.most_common())


def identify(name: str, revision: str | None = None) -> dict[str, Any]:
    """From its headers where its weights are at hand, and else from its config. It downloads no weights."""
    checkpoint = Checkpoint.open(name, revision)
    checkpoint = replace(checkpoint, dummy=not checkpoint.has_weights)
    contents = contents_of(checkpoint)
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
        "method": contents.method,
        "layout": "specjax" if checkpoint.manifest else contents.layout,
        "source_layout": contents.layout,
        "origin": checkpoint.manifest and checkpoint.manifest.origin,
        "parameters": count_parameters(contents.modules)[0],
        "bytes": dict(sizes.most_common()),
        "estimated": checkpoint.dummy,
        "target": contents.needs,
    }
