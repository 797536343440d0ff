"""From settings to loaded models. Whatever can fail is checked before the weights are read."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from specjax.checkpoint import Checkpoint, Precision, Tokenizer, load_weights, weight_bytes
from specjax.config import EngineConfig, SamplingParams, SpeculativeConfig
from specjax.decoding.round import Models
from specjax.decoding.state import Layout
from specjax.drafters import Blueprint, Setup, find_method, target_of
from specjax.engine.memory import plan_layout
from specjax.errors import DeviceError, InputError
from specjax.layers.basic import Scope
from specjax.models import build_model
from specjax_kernels import Backend, PlatformError, select_backend

log = logging.getLogger("specjax")

_DEFAULTS = {  # generation_config.json's names, and ours.
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "skip_special_tokens")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class Parts:
    """What an engine is made of. Several engines may share them."""

    config: EngineConfig
    files: Checkpoint  # The target's.
    layout: Layout
    models: Models
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]

    def sampling_params(self, given: Mapping[str, Any]) -> SamplingParams:
        """`given`, over the model's defaults, over an output that may fill the context."""
        return SamplingParams(**{"max_tokens": None, **self.sampling_defaults, **given})

    def without_drafter(self) -> Parts:
        layout = replace(self.layout, caches=self.layout.caches[:1], depth=0, draft_method="coupled")
        return replace(self, layout=layout, models=Models(self.models.target, None))


def load_parts(
    config: EngineConfig, engines: int = 1, prepare_drafter: Callable[[Setup], Blueprint] | None = None
) -> Parts:
    """`prepare_drafter` takes the place of the one that the settings name."""
    checkpoint = Checkpoint.open(config.model, config.revision)
    if target_of(checkpoint):
        config = resolve_target(config)
        checkpoint = Checkpoint.open(config.model)
    speculative = config.speculative_config
    if speculative is not None:
        prepare_drafter = prepare_drafter or find_method(speculative)
    ops = start_backend(config.kernels == "reference")
    if ops.notice:
        log.warning("%s", ops.notice)
    precision = Precision(checkpoint.dtype if config.dtype == "auto" else config.dtype, config.quantization)
    target = build_model(checkpoint, Scope(ops, precision.dtype))
    weights = {"target weights": weight_bytes(target, precision)}

    blueprint = None
    if prepare_drafter is not None:
        speculative = speculative or SpeculativeConfig()
        chooser = speculative if "quantization" in speculative.model_fields_set else config
        blueprint = prepare_drafter(
            Setup(speculative, target, checkpoint, ops, config.dtype, chooser.quantization)
        )
        weights["drafter weights"] = blueprint.weight_bytes
    layout = plan_layout(config, ops, target, blueprint.drafter if blueprint else None, weights, engines)

    tokenizer = Tokenizer.load(checkpoint)
    eos = checkpoint.eos_token_ids | {tokenizer.eos_token_id if tokenizer else None}
    eos_ids = frozenset(token for token in eos if token is not None and 0 <= token < layout.vocab_size)
    defaults = sampling_defaults(
        checkpoint.generation_config, f"the generation_config.json of {checkpoint.name}"
    )
    drafter = blueprint.load() if blueprint else None
    target = load_weights(target, checkpoint.name, checkpoint.tensors, ops, precision, target.spare_tensors)
    return Parts(config, checkpoint, layout, Models(target, drafter), tokenizer, eos_ids, defaults)


def resolve_target(config: EngineConfig) -> EngineConfig:
    """A drafter that is given as the model brings its target, and becomes that target's drafter."""
    if (target := target_of(Checkpoint.open(config.model, config.revision))) is None:
        return config
    given = config.speculative_config.model_dump(exclude_unset=True) if config.speculative_config else {}
    if given.get("model") not in (None, config.model):
        raise InputError(
            f"{config.model} is itself a drafter, so there is no place for {given['model']}. "
            f"Give {target} as the model."
        )
    speculative = SpeculativeConfig.of(**given | {"model": config.model, "revision": config.revision})
    return config.model_copy(update={"model": target, "revision": None, "speculative_config": speculative})


def start_backend(reference: bool) -> Backend:
    try:
        ops = select_backend(reference)
    except PlatformError as error:
        raise DeviceError(str(error)) from error
    _keep_compilations()
    return ops


def _keep_compilations() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(root / "specjax" / "jax"))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def sampling_defaults(generation_config: Mapping[str, Any], source: str) -> dict[str, Any]:
    defaults = {}
    for theirs, ours in _DEFAULTS.items():
        if (value := generation_config.get(theirs)) is None:
            continue
        try:
            SamplingParams(**{ours: value})
            defaults[ours] = value
        except InputError as error:
            log.warning("Ignoring a default in %s: %s", source, error)
    return defaults
